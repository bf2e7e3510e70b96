"""What every layer of the server speaks of: whole replies, and what can go wrong. No HTTP library's types."""

import errno
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import msgspec

Headers: TypeAlias = Sequence[tuple[str, str]]

ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}
JSON = ("Content-Type", "application/json")
EVENT_STREAM = "text/event-stream"
# These say that this machine has run out of something, and nothing of the other end.
OWN_LIMITS = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM, errno.EADDRNOTAVAIL)


class Reply(NamedTuple):
    status: int
    headers: Headers
    body: bytes


def json_reply(document: object) -> Reply:
    return Reply(200, [JSON], msgspec.json.encode(document))


def header(headers: Headers, lower_name: str) -> str:
    """The first of that name, or ""."""
    for name, value in headers:
        if name.lower() == lower_name:
            return value
    return ""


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

    def event(self) -> bytes:
        """The same, for a stream that has begun."""
        return b"event: error\ndata: %b\n\n" % self.body()

    def reply(self) -> Reply:
        return Reply(self.status, [JSON, ("Retry-After", "1")] if self.status in (429, 503) else [JSON], self.body())


class WorkerConnectionError(Exception):
    """A connection to a worker could not be made, or broke. Its text is safe to log."""

    def __init__(self, cause: BaseException, *, is_refusal: bool = False) -> None:
        super().__init__(type(cause).__name__)
        self.is_refusal = is_refusal
        self.is_timeout = isinstance(cause, TimeoutError)
        self.is_own_fault = getattr(cause, "errno", None) in OWN_LIMITS
