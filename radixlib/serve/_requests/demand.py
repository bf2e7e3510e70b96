"""The one gauge to scale a fleet on."""

import math
import threading
from collections.abc import Callable, Iterable, Iterator

from prometheus_client import Metric
from prometheus_client.registry import Collector

from radixlib import Role, Router, Worker, WorkerStats

MEMORY_SECONDS = 30
HELP = "How many workers the traffic keeps fully busy, in prefill, KV memory or max_load; at least 1 while any waits."


class Demand(Collector):
    """`roles` are shown even while they have no worker."""

    def __init__(self, router: Router, roles: Iterable[Role], count_waiting: Callable[[], int]) -> None:
        self._router, self._roles, self._count_waiting = router, list(roles), count_waiting
        self._lock = threading.Lock()
        self._read_at = router.now()
        self._prefills: dict[Worker, tuple[int, float]] = {}  # the tokens computed so far, and the recent share of time

    def collect(self) -> Iterator[Metric]:
        with self._lock:
            now, workers = self._router.now(), self._router.worker_stats()
            if (seconds := now - self._read_at) > 0:
                self._prefills = {stats.worker: self._prefill_of(stats, seconds) for stats in workers}
                self._read_at = now
            prefills = self._prefills
        busy = dict.fromkeys(self._roles or ([] if workers else ["regular"]), 0.0)
        for stats in workers:
            worker = stats.worker
            shares = prefills.get(worker, (0, 0))[1], worker.kv_usage or 0, stats.load / (worker.max_load or math.inf)
            busy[worker.role] = busy.get(worker.role, 0) + max(shares)
        metric = Metric("radixlib_serve_busy_workers", HELP, "gauge")
        for role, count in busy.items():
            metric.add_sample(metric.name, {"role": role}, max(count, min(self._count_waiting(), 1)))
        yield metric

    def _prefill_of(self, stats: WorkerStats, seconds: float) -> tuple[int, float]:
        tokens_before, share = self._prefills.get(stats.worker, (0, 0))
        tokens = stats.input_tokens - stats.matched_tokens
        work = (tokens - tokens_before) / stats.speed if stats.speed and stats.worker.role != "decode" else 0
        return tokens, share + (work / seconds - share) * -math.expm1(-seconds / MEMORY_SECONDS)
