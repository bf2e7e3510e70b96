"""Prometheus collectors over a router or a cache. Needs `prometheus-client`, which the `serve` extra has."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

from radixlib import CacheManager, RadixCache, Router, WorkerStats
from radixlib._core.arguments import brief, check_int
from radixlib._extras import needs_extra

with needs_extra("serve"):
    from prometheus_client import Metric
    from prometheus_client.registry import Collector

__all__ = ["CacheCollector", "RouterCollector"]

# Each row: the metric's name after its prefix, the field that holds its value, and its help.
_ROUTER = [
    ("routes_total", "routes", "Routes opened, retries included."),
    ("failures_total", "failures", "Routes that were blamed on a worker."),
    ("input_tokens_total", "input_tokens", "Prompt tokens routed; an estimate for text."),
    ("matched_tokens_total", "matched_tokens", "Prompt tokens that were expected to be cached."),
    ("load", "load", "Open routes."),
    ("pending_tokens", "pending_tokens", "Uncached tokens of the routes that have had no first token."),
]
_WORKER = [
    *_ROUTER,
    ("refusals_total", "refusals", "Times that the worker said it was busy."),
    ("reported_input_tokens_total", "reported_input_tokens", "Prompt tokens of the routes whose hits were reported."),
    ("reported_matched_tokens_total", "reported_matched_tokens", "Of the reported tokens, the predicted hits."),
    ("cached_tokens_total", "cached_tokens", "Of the reported tokens, the actual hits."),
    ("mispredicted_tokens_total", "mispredicted_tokens", "The predictions' errors, either way."),
    ("linked_routes_total", "linked_routes", "Texts that KV events were linked to."),
    ("prefill_tokens_per_second", "speed", "The worker's learnt speed."),
    ("expected_wait_seconds", "expected_wait", "The prefill that a new request would wait behind."),
]
_CACHE = [
    ("requests_total", "requests", "Matches that counted, and leases."),
    ("input_tokens_total", "input_tokens", "Tokens that were looked up."),
    ("hit_tokens_total", "hit_tokens", "Tokens that were found on the device."),
    ("evicted_tokens_total", "evicted_tokens", "Tokens that left the device."),
    ("evictable_tokens", "evictable_size", "Cached tokens that nothing locks."),
    ("protected_tokens", "protected_size", "Cached tokens that are locked."),
    ("window_tokens", "window_size", "Tokens whose window KV is cached."),
    ("states", "state_count", "Recurrent states that are cached."),
    ("host_tokens", "host_size", "Tokens in the host tier."),
    ("nodes", "node_count", "Nodes of the tree."),
    ("tree_bytes", "bytes_used", "Memory of the tree, without the KV; an estimate."),
]
_MANAGER = [
    ("capacity_tokens", "capacity", "The size of the pool."),
    ("free_tokens", "free_size", "Slots that are neither cached nor leased."),
]
_PASSWORD = re.compile(r"(?<=://)[^/]*@(?!\d+$)")  # a final `@2` is a rank


class RouterCollector(Collector):
    """A router's totals and its workers' figures, read at each scrape. Every metric's name starts with `prefix`.

    Only the first `max_workers` workers get series of their own; the totals cover all. No label comes from a request.
    """

    def __init__(self, router: Router, *, prefix: str = "radixlib", max_workers: int = 1024) -> None:
        if not isinstance(router, Router):
            raise TypeError(f"router must be a Router, not {brief(router)}")
        self._router, self._prefix = router, _check_prefix(prefix)
        self._max_workers = check_int(max_workers, "max_workers")

    def collect(self) -> Iterator[Metric]:
        """The metrics as they are now. A registry calls this."""
        prefix, totals, workers = self._prefix, self._router.stats(), self._router.worker_stats()
        index = ("index_size", "index_size", "Tokens or characters in the prefix index.")
        yield from _metrics(f"{prefix}_router", [*_ROUTER, index], [({}, totals)])
        states = Metric(f"{prefix}_router_workers", "Workers in each role and state.", "gauge")
        for (role, state), count in Counter((stats.worker.role, stats.state) for stats in workers).items():
            states.add_sample(states.name, {"role": role, "state": state}, count)
        yield states

        shown: dict[str, WorkerStats] = {}
        for stats in islice(workers, self._max_workers):  # a draining worker may have a successor at its URL
            shown.setdefault(without_password(stats.worker.url), stats)
        yield from _metrics(f"{prefix}_worker", _WORKER, [({"worker": url}, stats) for url, stats in shown.items()])
        info = Metric(f"{prefix}_worker_info", "Always 1; the labels give the worker's role, model and state.", "gauge")
        for url, stats in shown.items():
            labels = {"worker": url, "role": stats.worker.role, "model": stats.worker.model or "", "state": stats.state}
            info.add_sample(info.name, labels, 1)
        yield info


class CacheCollector(Collector):
    """A cache's counters and sizes, read at each scrape. Every metric's name starts with `prefix`. It has no labels."""

    def __init__(self, cache: RadixCache | CacheManager, *, prefix: str = "radixlib") -> None:
        if not isinstance(cache, RadixCache | CacheManager):
            raise TypeError(f"cache must be a RadixCache or a CacheManager, not {brief(cache)}")
        self._cache, self._prefix = cache, _check_prefix(prefix)

    def collect(self) -> Iterator[Metric]:
        """The metrics as they are now. A registry calls this."""
        cache, prefix = self._cache, f"{self._prefix}_cache"
        if isinstance(cache, CacheManager):
            yield from _metrics(prefix, _MANAGER, [({}, cache)])
        stats = cache.cache.stats() if isinstance(cache, CacheManager) else cache.stats()
        yield from _metrics(prefix, _CACHE, [({}, stats)])


def without_password(url: str) -> str:
    return _PASSWORD.sub("", url)


def _check_prefix(prefix: object) -> str:
    if not isinstance(prefix, str):
        raise TypeError(f"prefix must be a str, not {brief(prefix)}")
    if not (prefix.isascii() and prefix.isidentifier()):
        raise ValueError(f"prefix must be letters, digits and underscores, not {brief(prefix)}")
    return prefix


def _metrics(
    prefix: str, rows: Sequence[tuple[str, str, str]], sources: Sequence[tuple[Mapping[str, str], object]]
) -> Iterator[Metric]:
    for name, field, text in rows:
        metric = Metric(f"{prefix}_{name.removesuffix('_total')}", text, "counter" if "_total" in name else "gauge")
        for labels, source in sources:
            metric.add_sample(f"{prefix}_{name}", dict(labels), getattr(source, field))
        yield metric
