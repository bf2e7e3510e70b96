"""The CPU time and memory of `radixlib serve`, beside the real gateways and nginx.

A stream gets its next chunk only once the last has come through, so no proxy can pass on two at once. Everything shares
one core and nothing is pre-empted, so a proxy that wakes finds as many chunks as were sent. The proxies take turns.
"""

import argparse
import os
import random
import resource
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from statistics import median

from benchmarks.harness import report
from benchmarks.harness.measure import machine
from benchmarks.serve.lockstep import Workers, chat_request, finish, next_tokens
from benchmarks.serve.proxies import NAMES, WITH_EVENTS, WITH_LOG, Proxy, started
from benchmarks.serve.publishing import PublishingWorkers
from tests.support.serve.routers import OURS, SGLANG_ROUTER

WORKERS, CLIENTS, STREAMS = 8, 16, 200
STARTS, ROUNDS = 3, 5  # of every proxy, and of every measure of time after each start
BATCHES, BURSTS = 8, 10  # in a round: of a request from each client, and of a chunk on each stream
TURNS, TURN_CHARS = 13, 4000  # 13,000 tokens
WORDS = ["the", "quick", "brown", "fox,", "and", "why", "it", "jumps;", "café\n"]
PROSE = " ".join(random.Random(0).choices(WORDS, k=TURN_CHARS))[:TURN_CHARS]

BUSY_CHUNK, LONE_CHUNK = f"A chunk among {STREAMS}, µs", "A chunk alone, µs"
LONG, TINY, MEMORY = "A 13,000-token request, µs", "A tiny request, µs", "An open long stream, kB"
# The most that passes, as a share of sglang-router's cost, or for memory as it is.
BOUNDS = {BUSY_CHUNK: 0.7, LONG: 0.7, TINY: 1.4, MEMORY: 40}
LOGGING, LOGGING_BOUND = "A long request with the log, over one without", 1.1


def long_chat(number: int) -> bytes:
    """A turn of one of 50 conversations, with a new last message."""
    return chat_request([f"{number % 50} {PROSE}"] * (TURNS - 1) + [f"{number} {PROSE}"])


def tiny_chat(number: int) -> bytes:
    return chat_request([f"hi {number}"])


class Streams:
    """They are opened one at a time, which shows which socket of a worker feeds which client."""

    def __init__(self, proxy: Proxy, requests: Sequence[bytes]) -> None:
        self.proxy, self.clients, self.answers = proxy, [proxy.connect() for _ in requests], []
        for client, request in zip(self.clients, requests, strict=True):
            self.answers += proxy.workers.begin([client], [request])

    def chunk_cost(self, at_once: int, bursts: int) -> float:
        before = self.proxy.cpu_seconds()
        for first in [*range(0, STREAMS, at_once)] * bursts:
            next_tokens(self.clients[first : first + at_once], self.answers[first : first + at_once])
        return 1e6 * (self.proxy.cpu_seconds() - before) / (STREAMS * bursts)

    def close(self) -> None:
        finish(self.clients, self.answers)
        for client in self.clients:
            client.close()


def request_cost(proxy: Proxy, chat: Callable[[int], bytes], round_number: int) -> float:
    """An answer is two writes: up to its first token, and its end. The first batch only opens connections."""
    numbers, times = iter(range(round_number * (BATCHES + 1) * CLIENTS, 2**31)), []
    with ExitStack() as stack:
        clients = [stack.enter_context(proxy.connect()) for _ in range(CLIENTS)]
        for requests in [[chat(next(numbers)) for _ in clients] for _ in range(BATCHES + 1)]:
            finish(clients, proxy.workers.begin(clients, requests))
            times.append(proxy.cpu_seconds())
    return 1e6 * (times[-1] - times[0]) / (BATCHES * CLIENTS)


def stream_memory(proxy: Proxy) -> float:
    """Of a new process, which has no freed memory to draw on. The first streams fill its index and its buffers."""
    first = Streams(proxy, [*map(long_chat, range(STREAMS))])
    before = proxy.resident_bytes()
    more = Streams(proxy, [*map(long_chat, range(STREAMS, 4 * STREAMS))])
    grown = proxy.resident_bytes() - before
    first.close()
    more.close()
    return grown / (3 * STREAMS) / 1e3


def measure(names: Sequence[str], costs: dict[str, dict[str, list[float]]]) -> None:
    with ExitStack() as stack:
        workers = stack.enter_context(Workers(WORKERS))
        publishing = stack.enter_context(PublishingWorkers(WORKERS))
        proxies = [stack.enter_context(started(name, publishing if name == WITH_EVENTS else workers)) for name in names]
        for proxy in proxies:
            costs[MEMORY][proxy.name].append(stream_memory(proxy))
        for number in range(ROUNDS):
            for label, chat in (LONG, long_chat), (TINY, tiny_chat):
                for proxy in proxies[:: 1 if number % 2 else -1]:
                    costs[label][proxy.name].append(request_cost(proxy, chat, number + 10))
        if any(proxy.name == WITH_EVENTS and proxy.linked_routes() < 4 * STREAMS for proxy in proxies):
            raise RuntimeError("the events were not linked to the chats")
        streams = [Streams(proxy, [*map(tiny_chat, range(STREAMS))]) for proxy in proxies]
        for number in range(ROUNDS):
            for label, at_once, bursts in (BUSY_CHUNK, STREAMS, BURSTS), (LONE_CHUNK, 1, 2):
                for each in streams[:: 1 if number % 2 else -1]:
                    costs[label][each.proxy.name].append(each.chunk_cost(at_once, bursts))
        for each in streams:
            each.close()


def median_ratio(ours: Sequence[float], theirs: Sequence[float]) -> float:
    return median(one / other for one, other in zip(ours, theirs, strict=True))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--proxies", nargs="+", choices=NAMES, default=NAMES)
    names = list(dict.fromkeys([OURS, *parser.parse_args(argv).proxies, SGLANG_ROUTER]))
    resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # the proxies inherit both
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    costs = {label: defaultdict(list) for label in (BUSY_CHUNK, LONE_CHUNK, LONG, TINY, MEMORY)}
    for _ in range(STARTS):
        measure(names, costs)

    rows = [
        [name, f"{round(1e6 / median(costs[BUSY_CHUNK][name]), -3):,.0f}"]
        + [report.figure(median(cost[name])) for cost in costs.values()]
        for name in names
    ]
    shares = {label: median_ratio(cost[OURS], cost[SGLANG_ROUTER]) for label, cost in costs.items()}
    rows.append(["Our share of sglang-router's", "", *(f"{share:.2f}" for share in shares.values())])
    text = f"{report.table(['Proxy', 'Tokens a second for a core', *costs], rows)}\n\n{machine()}."
    print(text)
    judged, bounds = shares | {MEMORY: median(costs[MEMORY][OURS])}, dict(BOUNDS)
    if WITH_LOG in names:
        judged[LOGGING], bounds[LOGGING] = median_ratio(costs[LONG][WITH_LOG], costs[LONG][OURS]), LOGGING_BOUND
        print(f"{LOGGING}: {judged[LOGGING]:.2f}")
    for label in (missed := [label for label, bound in bounds.items() if judged[label] > bound]):
        print(f"MISSED: {label}: {judged[label]:.2f} is over {bounds[label]}")
    if names == NAMES:
        report.save("serve_cpu.md", text)
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
