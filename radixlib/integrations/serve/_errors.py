"""The errors that the server itself gives to clients."""

import msgspec
from aiohttp import web

ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}


class HttpError(Exception):
    """Ends a request with this status. The message goes to the client, and never to the log."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    def body(self) -> bytes:
        """OpenAI's shape. With the outer `type` it is Anthropic's too."""
        kind = ERROR_TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "api_error")
        error = {"message": str(self), "type": kind, "param": None, "code": self.status}
        return msgspec.json.encode({"type": "error", "error": error})

    def response(self) -> web.Response:
        headers = {"Retry-After": "1"} if self.status in (429, 503) else None
        return web.Response(status=self.status, body=self.body(), content_type="application/json", headers=headers)
