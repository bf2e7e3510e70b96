"""Follows the KV events of the workers whose metadata say where they publish them."""

import logging
from collections.abc import Iterable
from typing import TYPE_CHECKING

from radixlib import RadixError, Router
from radixlib.serve._workers.discovery.listed import Entry

if TYPE_CHECKING:
    from radixlib.integrations.subscriber import EventSubscriber

logger = logging.getLogger("radixlib.serve")


class Subscriptions:
    def __init__(self, router: Router) -> None:
        self._router = router
        self._subscriber: EventSubscriber | None = None

    def prepare_for(self, entries: Iterable[Entry]) -> None:
        """Raises `ModuleNotFoundError` if one has events, and their extra is not installed."""
        if self._subscriber is None and any("kv_events" in entry.metadata for entry in entries):
            from radixlib.integrations.subscriber import EventSubscriber

            self._subscriber = EventSubscriber(self._router)

    def follow(self, entry: Entry) -> None:
        if self._subscriber is None or "kv_events" not in entry.metadata:
            return
        try:
            self._subscriber.subscribe(
                entry.url,
                entry.metadata["kv_events"],
                replay_endpoint=entry.metadata.get("kv_replay"),
                topic=entry.metadata.get("kv_topic", ""),
                bind=entry.metadata.get("kv_bind", False),
                ranks=len(entry.workers) if len(entry.workers) > 1 else None,
            )
        except (RadixError, TypeError, ValueError) as error:
            logger.error("cannot follow the KV events of %s: %s", entry.url, error)

    def drop(self, entry: Entry) -> None:
        if self._subscriber is not None:
            self._subscriber.unsubscribe(entry.url)

    def close(self) -> None:
        if self._subscriber is not None:
            self._subscriber.close()
