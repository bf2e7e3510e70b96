"""Two threads beside one, on objects of their own and on a shared one. Meant for free-threaded CPython."""

import sys
import sysconfig
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

from benchmarks.harness.rows import Faster, Row, Sample, main
from benchmarks.harness.workloads import CACHE_CAPACITY, router_workload
from benchmarks.router.routes import make_router
from radixlib import CacheManager, Router

PASSES = 10


@cache
def _halves() -> tuple[list, list]:
    prompts = list(router_workload().arrays())
    return prompts[: len(prompts) // 2], prompts[len(prompts) // 2 :]


def make_manager() -> CacheManager:
    return CacheManager(capacity=CACHE_CAPACITY, page_size=16)


def lease_all(manager: CacheManager, prompts: list) -> None:
    for prompt in prompts:
        with manager.acquire(prompt) as lease:
            lease.commit(len(prompt))


def route_all(router: Router, prompts: list) -> None:
    for prompt in prompts:
        router.route(prompt).release()


def run(make: Callable[[], object], serve: Callable, *, shared: bool, threads: int) -> Sample:
    """Wall-clock µs a request, while `threads` threads serve the two halves of the workload."""
    targets = [make()] * 2 if shared else [make(), make()]
    jobs = [prompts * PASSES for prompts in _halves()]
    requests = sum(map(len, jobs))
    with ThreadPoolExecutor(threads) as pool:
        start = time.perf_counter_ns()
        list(pool.map(serve, targets, jobs))
        return Sample([(time.perf_counter_ns() - start) / requests / 1e3])


def _row(name: str, label: str, make: Callable[[], object], serve: Callable, *, shared: bool) -> Row:
    side = partial(run, make, serve, shared=shared)
    return Row(name, label, "One thread", partial(side, threads=2), partial(side, threads=1), Faster())


TITLE = "Threads"
ROWS = [
    _row("lease-separate", "Two threads lease from a manager each", make_manager, lease_all, shared=False),
    _row("lease-shared", "Two threads lease from one manager", make_manager, lease_all, shared=True),
    _row("route-separate", "Two threads route on a router each", make_router, route_all, shared=False),
    _row("route-shared", "Two threads route on one router", make_router, route_all, shared=True),
]

if __name__ == "__main__":
    if not sysconfig.get_config_var("Py_GIL_DISABLED"):
        sys.exit("This needs free-threaded CPython: make bench-threads FREE_THREADED_PYTHON=/path/to/python3.14t")
    if sys._is_gil_enabled():
        sys.exit("The GIL is on: either PYTHON_GIL=1 is set or an extension does not declare itself safe without it.")
    sys.exit(main(["benchmarks.limits.threads"]))
