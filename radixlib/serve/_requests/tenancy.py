"""What keeps one tenant's KV, media and stored responses from another's."""

import hmac
import json
import secrets
from collections.abc import Mapping
from typing import Any

from msgspec import UNSET

from radixlib.serve._workers.engines.vllm_handover import TICKET

MARK_LENGTH = 16


class Tenancy:
    """Every name that a client gives is replaced by a digest of it and the tenant, so none can be another's.

    Replicas, and a server that restarts, make the same digests as long as the workers' key is the same.
    """

    def __init__(self, tenant: str, worker_key: str | None) -> None:
        self._tenant, self._secret = tenant, (worker_key or "").encode(errors="surrogateescape")

    def salt_for(self, body: Mapping[str, Any]) -> str | list[str]:
        """A client's own salts still keep its requests apart. SGLang takes one for each prompt of a batch."""
        own = body.get("cache_salt")
        return [self._digest("salt", one) for one in own] if isinstance(own, list) else self._digest("salt", own)

    def fields_for(self, path: str, body: Mapping[str, Any]) -> dict[str, Any]:
        """What to set in a body that runs the model, besides the salt."""
        fields: dict[str, Any] = {TICKET: UNSET}
        if path.endswith("/responses"):  # the id of the response, which a client could otherwise choose
            fields["request_id"] = f"resp_{secrets.token_hex(16)}{self._mark()}"
        for name in "messages", "input":
            if isinstance(items := body.get(name), list) and (own := self._with_own_media(items)) is not items:
                fields[name] = own
        return fields

    def scoped(self, name: str) -> str:
        return f"{self._tenant}:{name}"

    def has_made(self, response_id: str) -> bool:
        """Known from the id alone, where the engine took the one that it was given."""
        return response_id.endswith(self._mark())

    def _mark(self) -> str:
        """It need not be secret, and must outlast a change of the workers' key."""
        return hmac.digest(b"response", self._tenant.encode(), "sha256").hex()[:MARK_LENGTH]

    def _with_own_media(self, items: list[Any], depth: int = 4) -> list[Any]:
        """vLLM caches an image under the `uuid` that a client gives it, whatever the salt. Unchanged lists are kept."""
        changed = {}
        for place, item in enumerate(items if depth and items and not isinstance(items[0], int) else ()):
            own = item
            if isinstance(item, list):
                own = self._with_own_media(item, depth - 1)
            elif isinstance(item, dict):
                for name in "content", "output":
                    parts = item.get(name)
                    if isinstance(parts, list) and (inner := self._with_own_media(parts, depth - 1)) is not parts:
                        own = own | {name: inner}
                if item.get("uuid") is not None:
                    own = own | {"uuid": self._digest("media", item["uuid"])}
            if own is not item:
                changed[place] = own
        return [changed.get(place, item) for place, item in enumerate(items)] if changed else items

    def _digest(self, kind: str, name: object) -> str:
        return hmac.digest(self._secret, json.dumps([kind, self._tenant, name]).encode(), "sha256").hex()[:32]
