"""Our whole route beside the bare indexes of Dynamo's and Ray's routers."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from types import ModuleType

from benchmarks.harness.rows import Faster, Row, Sample, Within
from benchmarks.harness.workloads import OPEN_ROUTES_PER_WORKER, ROUTER_WORKERS, router_workload
from benchmarks.router import peer_dynamo, peer_ray
from benchmarks.router.routes import make_router, route_cycles, timed_routes

# In points of hit rate. The indexes round to blocks and trim in their own ways.
HIT_RATE_TOLERANCE = 0.5


@cache
def rehearsal(form: str) -> tuple[list[int], float]:
    """The worker that our router picks for each prompt, and the hit rate of the best match on any worker.

    The peers are indexes with no policy, so they are given these picks. It is a run apart from the timed ones,
    because asking for the matches first would warm the processor's cache for the route.
    """
    router, workload, best_matches = make_router(), router_workload(), []

    def explained() -> Iterator:
        for prompt in workload.prompts(form):
            best_matches.append(max(candidate.matched for candidate in router.explain(prompt)))
            yield prompt

    numbers: dict[str, int] = {}
    routes = timed_routes(router, explained(), ROUTER_WORKERS * OPEN_ROUTES_PER_WORKER)
    picks = [numbers.setdefault(route.worker.url, len(numbers)) for route, _ in routes]
    return picks, workload.percent(sum(best_matches))


def ours(form: str) -> Sample:
    return replace(route_cycles(router_workload().prompts(form)), work=rehearsal(form)[1])


def route_row(name: str, label: str, form: str, peer: ModuleType, goal: Faster, /, **peer_options: object) -> Row:
    return Row(
        name,
        f"Route, {label}",
        {peer_dynamo: "Dynamo's `RadixTree`, from Python", peer_ray: "Ray's `PrefixTree`, pure Python"}[peer],
        lambda: ours(form),
        lambda: peer.match_and_insert(rehearsal(form)[0], **peer_options),
        goal,
        tolerance=HIT_RATE_TOLERANCE,
    )


TITLE = "The router"
ROWS = [
    route_row("route-numpy", "int32 tokens against its list", "int32", peer_dynamo, Faster(15, 30)),
    route_row("route-int64", "int64 tokens against its list", "int64", peer_dynamo, Faster()),
    route_row("route-list", "lists on both sides", "list", peer_dynamo, Faster(5, 10)),
    route_row("route-both-arrays", "int32 arrays on both sides", "int32", peer_dynamo, Faster(), form="int32"),
    route_row(
        "route-prehashed", "int32 tokens against its ready hashes", "int32", peer_dynamo, Faster(), time_hashing=False
    ),
    route_row("route-text", "text on both sides", "text", peer_ray, Faster(50, 150)),
    Row(
        "route-1024",
        "Route with 1,024 workers",
        "Our own with 8",
        lambda: route_cycles(router_workload().arrays(), 1_024),
        lambda: route_cycles(router_workload().arrays(), 8),
        Within(2, 1.3),
    ),
]
UNPUBLISHED = {"route-int64", "route-both-arrays"}
