"""What sharing routes costs in bytes and CPU. It needs redis-server."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import process_time

from benchmarks.harness import report
from benchmarks.harness.measure import machine
from benchmarks.harness.report import figure
from benchmarks.harness.workloads import router_workload
from radixlib import Router
from radixlib.integrations.redis_sync import _client
from radixlib.integrations.redis_sync._store import Store
from radixlib.integrations.redis_sync._stream import Reader, Sender
from tests.support.redis_server import RedisServer

WORKERS, CAPACITY = 8, 1_000_000
PROMPTS = [("least_delay", "int32"), ("least_delay", "text"), ("cache_aware", "text"), ("least_load", "text")]
LOADS = [(2, 200), (8, 200), (8, 2_000), (8, 10_000), (32, 2_000), (32, 10_000), (128, 2_000), (128, 10_000)]
TICKS_A_SECOND = 200  # `RedisSync` sends and reads once in each
TICKS = 100


class Meter:
    def __init__(self, clock: Callable[[], float] = process_time) -> None:
        self.seconds, self._clock = 0.0, clock

    @contextmanager
    def running(self) -> Iterator[None]:
        start = self._clock()
        yield
        self.seconds += self._clock() - start


def new_router(policy: str = "least_delay", replica: str | None = None) -> Router:
    router = Router(policy, seed=0, replica=replica)
    for number in range(WORKERS):
        router.add_worker(f"http://worker-{number}:8000", capacity=CAPACITY)
    return router


def serve(router: Router, prompt: object) -> None:
    with router.route(prompt) as route:
        route.first_token()


def library_costs(policy: str, form: str) -> list[str]:
    """Ten requests go into each batch."""
    alone, sender, peer, restarted = (new_router(policy, name) for name in (None, "a", "b", "c"))
    routing, recording, applying, saving, restoring = (Meter() for _ in range(5))
    prompts, count, size = router_workload().prompts(form), len(router_workload()), 0
    for turn in range(count // 10):
        batch = list(itertools.islice(prompts, 10))
        # Whoever goes second finds the prompts in the processor's cache.
        for router, meter in ((alone, routing), (sender, recording))[:: 1 if turn % 2 else -1]:
            with meter.running():
                for prompt in batch:
                    serve(router, prompt)
                updates = router.take_updates()
            with applying.running():
                peer.apply_updates(updates)
            size += len(updates)
    with saving.running():
        snapshot = peer.snapshot()
    with restoring.running():
        restarted.apply_updates(snapshot)
    return [
        f"`{policy}`, {'text' if form == 'text' else 'tokens'}",
        f"{size / count:,.0f}",
        *(figure(1e6 * meter.seconds / count) for meter in (routing, recording, applying)),
        f"{len(snapshot) / 1e6:.1f} MB, {figure(1e3 * saving.seconds)} ms, {figure(1e3 * restoring.seconds)} ms",
    ]


def stream_costs(server: RedisServer, routers: int, rate: int) -> list[str]:
    """The steps of `RedisSync` are run tick by tick, for every sender and one reader, so that none waits for a core."""

    def redis_seconds() -> float:
        used = server.client.info("cpu")
        return used["used_cpu_sys"] + used["used_cpu_user"]

    server.client.flushall()
    client, fleet = _client(server.url), [new_router(replica=str(number)) for number in range(routers)]
    store = Store(client, "key")
    senders, reader = [Sender(router, store) for router in fleet], Reader(fleet[0], store)
    sending, reading = Meter(), Meter()
    storing, serving, asking = (Meter(redis_seconds) for _ in range(3))
    prompts, turns = itertools.cycle(router_workload().arrays()), itertools.cycle(fleet)
    for _ in range(TICKS):
        # A request's start, first token and end fall into three ticks, so up to three routers speak for each.
        for _ in range(rate // TICKS_A_SECOND):
            serve(next(turns), next(prompts))
            for _ in range(2):
                next(turns).remember("", "http://worker-0:8000")
        with storing.running(), sending.running():
            for sender in senders:
                sender.step()
        with serving.running(), reading.running():
            reader.step()
        with asking.running():  # asking Redis for its CPU time takes some of it
            pass
    seconds = TICKS / TICKS_A_SECOND
    redis_total = storing.seconds - asking.seconds + routers * (serving.seconds - asking.seconds)
    return [
        str(routers),
        f"{rate:,}",
        f"{(sending.seconds / routers + reading.seconds) / seconds:.0%}",
        f"{redis_total / seconds:.0%}",
        figure(routers * sum(sender.sent_bytes for sender in senders) / seconds / 1e6),
    ]


def main() -> None:
    conditions = f"{router_workload()}, on {WORKERS} workers of {CAPACITY:,} tokens. CPU time on {machine()}."
    heads = "Policy and prompt", "Bytes", "µs to route alone", "µs to route as a replica", "µs at each peer"
    table = report.LiveTable((*heads, "Snapshot: size, time to take, time to apply"))
    for policy, form in PROMPTS:
        table.add(library_costs(policy, form))
    table.save("replica_costs", conditions)

    heads = "Routers", "Requests a second, in all", "Share of a core, each router", "Share of a core, Redis"
    table = report.LiveTable((*heads, "MB a second out of Redis"))
    with RedisServer() as server:
        for routers, rate in LOADS:
            table.add(stream_costs(server, routers, rate))
        version = server.client.info()["redis_version"]
    table.save("stream_costs", f"`least_delay` with token prompts, and Redis {version} on loopback. {conditions}")


if __name__ == "__main__":
    main()
