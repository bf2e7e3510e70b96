"""Who sent a request."""

import hmac
from collections.abc import Mapping, Sequence

from radixlib.serve._messages import HttpError

KEY_HEADERS = ("authorization", "x-api-key")  # Anthropic's clients use the second


class Keys:
    def __init__(self, keys: Sequence[str]) -> None:
        self._keys = [key.encode() for key in keys]

    def check(self, headers: Mapping[str, str]) -> None:
        """Raises `HttpError` unless the request has one of the keys, or there are none."""
        if not self._keys:
            return
        scheme, _, token = headers.get("Authorization", "").partition(" ")
        offered = [token.strip() if scheme.lower() == "bearer" else "", headers.get("X-Api-Key", "")]
        pairs = [(one.encode(errors="surrogateescape"), key) for one in offered for key in self._keys]
        if not sum(hmac.compare_digest(*pair) for pair in pairs):
            raise HttpError(401, "the API key is missing or wrong")
