"""Which web pages may call the server from a browser."""

from collections.abc import Sequence

from radixlib.serve._messages import Headers, HttpError, Reply
from radixlib.serve._requests.wire import Client

PREFLIGHT_SECONDS = 3600


class Cors:
    def __init__(self, origins: Sequence[str]) -> None:
        self._origins = frozenset(origin.rstrip("/") for origin in origins)

    def headers_for(self, client: Client) -> Headers:
        """They let the page that sent the request read its answer, if it may."""
        if not self._origins:
            return ()
        if not self._is_allowed(client):
            return [("Vary", "Origin")]
        allowed = ("Access-Control-Allow-Origin", client.headers["Origin"])
        return [("Vary", "Origin"), allowed, ("Access-Control-Expose-Headers", "*")]

    def preflight(self, client: Client) -> Reply:
        if not self._is_allowed(client):
            raise HttpError(403, "that origin is not among the server's --cors-allowed-origins")
        headers = [
            ("Access-Control-Allow-Methods", "GET, POST, DELETE"),
            ("Access-Control-Allow-Headers", client.headers.get("Access-Control-Request-Headers", "")),
            ("Access-Control-Max-Age", str(PREFLIGHT_SECONDS)),
        ]
        return Reply(204, headers, b"")

    def _is_allowed(self, client: Client) -> bool:
        origin = client.headers.get("Origin")
        return origin is not None and (origin in self._origins or "*" in self._origins)
