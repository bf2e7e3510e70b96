"""What `/metrics` shows."""

import asyncio
from collections.abc import Callable

from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)

from radixlib import Router
from radixlib.integrations.prometheus import RouterCollector
from radixlib.serve._messages import Reply

PREFIX = "radixlib_serve_"
FIRST_TOKEN_BUCKETS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics:
    def __init__(self, router: Router) -> None:
        self._registry = registry = CollectorRegistry()
        registry.register(RouterCollector(router))
        ProcessCollector(registry=registry)
        self.requests = Counter(f"{PREFIX}requests", "Requests that have ended.", ["path", "status"], registry=registry)
        self.first_token = Histogram(
            f"{PREFIX}first_token_seconds",
            "From a request's arrival to its stream's first token, with any queueing and retries.",
            buckets=FIRST_TOKEN_BUCKETS,
            registry=registry,
        )

    def add_gauge(self, name: str, text: str, read: Callable[[], float]) -> None:
        Gauge(PREFIX + name, text, registry=self._registry).set_function(read)

    async def page(self) -> Reply:
        """In a thread, since that takes half a second for a thousand workers."""
        return Reply(
            200, [("Content-Type", CONTENT_TYPE_LATEST)], await asyncio.to_thread(generate_latest, self._registry)
        )
