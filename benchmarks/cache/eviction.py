"""Hit rates of `adaptive` beside LRU's: with and without hints, after a change of traffic, and in hybrid caches.

Nothing is timed, so the figures are the same on every machine.
"""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from benchmarks.harness import report, traffic
from benchmarks.harness.workloads import TRACES
from radixlib import CacheManager
from radixlib.replay import Trace, read_trace
from radixlib.replay.trace import OUTCOMES

BLOCK = 512
MILLION = 1_000_000


class Request(NamedTuple):
    namespace: str
    blocks: np.ndarray  # with one more for the partial block, which never hits
    num_tokens: int
    hints: dict[str, Any]


class Case(NamedTuple):
    name: str
    requests: list[Request]
    capacity: int
    skipped: int = 0


def requests_of(trace: Trace) -> Iterator[Request]:
    step = BLOCK // trace.block_size
    for index in range(len(trace)):
        key = trace._key(index)
        blocks = np.append(key[step - 1 : -1 : step], key[-1])
        hints = {"outcome": OUTCOMES[trace._outcomes[index]], "answer_len": int(trace.output_lengths[index])}
        yield Request(trace.name, blocks, int(trace.input_lengths[index]), hints)


def crowded_agents() -> Trace:
    """Each run's gaps vary at random, so that copies of one session do not repeat a rhythm that could be learnt."""
    trace, random = traffic.agents(1), np.random.default_rng(0)
    times = trace.times.copy()
    for session in np.unique(trace._sessions):
        first, *later = rows = np.flatnonzero(trace._sessions == session)
        gaps = np.diff(times[rows]) * random.lognormal(0, 0.3, len(later))
        times[later] = times[first] + np.minimum(gaps, traffic.AGENT_PAUSE).cumsum()
    return replace(trace, times=times)._take(np.argsort(times, kind="stable"))


def hits_of(case: Case, eviction: str, with_hints: bool, **pools: Any) -> Iterator[int]:
    manager = CacheManager(case.capacity // BLOCK + 1, eviction=eviction, **pools)
    recurrent = "recurrent" in pools
    for request in case.requests:
        blocks = request.blocks[: min(manager.capacity, pools.get("window_capacity", manager.capacity))]
        with manager.acquire(blocks, namespace=request.namespace) as lease:
            yield BLOCK * lease.cached_len
            for end in [lease.branch_len] * recurrent + [len(blocks) - 1]:
                if lease.committed < end:
                    lease.commit(end, checkpoint=recurrent)
            lease.release(**request.hints if with_hints else {})


def hit_rate(case: Case, eviction: str = "adaptive", with_hints: bool = False, **pools: Any) -> float:
    hits = sum(islice(hits_of(case, eviction, with_hints, **pools), case.skipped, None))
    return 100 * hits / sum(request.num_tokens for request in case.requests[case.skipped :])


def scarce_pools(case: Case) -> list[dict[str, Any]]:
    """States and window KV that run out well before the full KV does."""
    blocks = case.capacity // BLOCK
    return [{"recurrent": True, "state_capacity": blocks // 48}, {"window": 8, "window_capacity": blocks // 4}]


def cases() -> Iterable[Case]:
    chat = list(requests_of(read_trace(TRACES / "mooncake" / "conversation_trace.jsonl")))
    synthetic, agents = list(requests_of(traffic.synthetic())), list(requests_of(crowded_agents()))
    for name, requests, sizes in [
        ("Conversation trace", chat, (1, 3, 10)),
        ("Synthetic trace", synthetic, (1, 3, 10)),
        ("Crowded agents", agents, (0.5, 1, 2)),
        ("Generated RAG", list(requests_of(traffic.rag())), (0.3, 1)),
    ]:
        yield from (Case(name, requests, round(size * MILLION)) for size in sizes)
    yield Case("Agents after the conversation trace", list(chain(chat, agents)), 3 * MILLION, len(chat))


def main() -> int:
    hybrids = ["Few states: `lru` / `adaptive`", "Small window pool"]
    table = report.LiveTable(["Hit rate, %", "Cache", "`lru`", "`adaptive`", "`adaptive` with hints", *hybrids])
    missed = []
    for case in cases():
        lru, plain, hinted = hit_rate(case, "lru"), hit_rate(case), hit_rate(case, with_hints=True)
        pairs = [(hit_rate(case, "lru", **pools), hit_rate(case, **pools)) for pools in scarce_pools(case)]
        cells = [*(f"{rate:.1f}" for rate in (lru, plain, hinted)), *(f"{old:.1f} / {new:.1f}" for old, new in pairs)]
        table.add([case.name, f"{case.capacity / MILLION:g}M", *cells])
        if min(plain, hinted) < lru - (1 if case.skipped else 0.5) or any(new < old - 1 for old, new in pairs):
            missed.append(f"{case.name}: too far below LRU")
        if (case.name, case.capacity) == ("Crowded agents", MILLION) and hinted < 46:
            missed.append(f"{case.name}: under 46% with hints")
    table.save("eviction", "From `make bench-eviction`.")
    print(*missed, sep="\n", file=sys.stderr)
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
