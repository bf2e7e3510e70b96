"""The router workload's timed loop."""

from collections import deque
from collections.abc import Iterable, Iterator

from benchmarks.harness.measure import now
from benchmarks.harness.rows import Sample
from benchmarks.harness.workloads import OPEN_ROUTES_PER_WORKER, ROUTER_WORKERS, WORKER_CAPACITY
from radixlib import Route, Router


def make_router(workers: int = ROUTER_WORKERS, replica: str | None = None) -> Router:
    router = Router(seed=0, replica=replica)
    for number in range(workers):
        router.add_worker(f"http://worker-{number}:8000", capacity=WORKER_CAPACITY)
    return router


def timed_routes(router: Router, prompts: Iterable, open_routes: int) -> Iterator[tuple[Route, float]]:
    """Each prompt's route, and the µs that it took to get it and to release the one that it displaces."""
    held: deque[Route] = deque()
    for prompt in prompts:
        start = now()
        if len(held) == open_routes:
            held.popleft().release()
        route = router.route(prompt)
        cost = now() - start
        held.append(route)
        yield route, cost / 1e3
    for route in held:
        route.release()


def route_cycles(prompts: Iterable, workers: int = ROUTER_WORKERS) -> Sample:
    routes = timed_routes(make_router(workers), prompts, workers * OPEN_ROUTES_PER_WORKER)
    return Sample([cost for _, cost in routes])
