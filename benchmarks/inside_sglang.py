"""radixlib inside SGLang: hit rates under its real scheduler, and the CPU time of its calls to the cache."""

import argparse
import fnmatch
import itertools
import sys
import time
from array import array
from collections.abc import Iterator
from functools import cache, partial

import numpy as np

from benchmarks import report, workloads
from benchmarks.measure import machine, now
from benchmarks.peers.harness import Faster, Row, Sample, compare
from radixlib.replay import Trace, generate_trace, read_trace
from tests.integrations.sglang.calls import Caller
from tests.integrations.sglang.engine import Engine, Request
from tests.integrations.sglang.flags import ADAPTIVE

POOL = 1_000_000
# Each name's number of running requests, and the least that adaptive's hit rate must be over the stock cache's.
HIT_ROWS = {"hits": (8, 1.7), "hits-crowded": (48, None)}
# A decode step takes the scheduler a millisecond, so whole answers would take a quarter of an hour for each row.
ANSWER_SHARE = 1 / 16


@cache
def conversations() -> Trace:
    return read_trace(workloads.CONVERSATION_TRACE) if workloads.CONVERSATION_TRACE.is_file() else generate_trace()


def requests(answer_share: float = 1) -> Iterator[Request]:
    trace = conversations()
    for index, length in enumerate(trace.output_lengths):
        yield Request(array("q", trace.tokens(index).astype(np.int64).tobytes()), max(1, round(length * answer_share)))


def replay(flags: str, running: int, answer_share: float) -> tuple[float, float]:
    """The hit rate in percent, and the whole process's CPU milliseconds for a request."""
    engine = Engine(f"--max-total-tokens {POOL} --page-size 16 --max-running-requests {running} {flags}")
    started = time.process_time()
    replies = engine.run(requests(answer_share), at_once=running)
    cost = (time.process_time() - started) / len(replies) * 1e3
    return 100 * sum(reply.cached_tokens for reply in replies) / conversations().input_lengths.sum(), cost


def time_calls(flags: str, page_size: int, count: int, step_by_step: bool = False, **params: bool) -> Sample:
    """Microseconds for each of `count` requests, once those before them have filled the pool."""
    caller, coming, costs, hits = Caller(flags, POOL, page_size, clock=now, **params), requests(), [], 0
    for request in itertools.islice(coming, 100):
        caller.serve(request.prompt, request.answer_len)
    for request in itertools.islice(coming, count):
        caller.spent = 0
        hits += caller.serve(request.prompt, request.answer_len, step_by_step=step_by_step)
        started = now()
        caller.cache.take_events()
        costs.append((caller.spent + now() - started) / 1e3)
    return Sample(costs, hits / count)


def speed_row(name: str, label: str, goal: Faster, page_size: int, count: int, **options: bool) -> Row:
    ours, stock = (partial(time_calls, flags, page_size, count, **options) for flags in (ADAPTIVE, ""))
    return Row(name, label, "Its Rust cache", ours, stock, goal, tolerance=None)


SPEED_ROWS = [
    speed_row("calls", "A request, pages of 16", Faster(2, 5), 16, 500),
    speed_row("calls-page-1", "A request, pages of 1", Faster(), 1, 500),
    speed_row("calls-decode", "The same, decoding step by step", Faster(1.2, 2), 1, 150, step_by_step=True),
    speed_row("calls-events", "A request with KV events, pages of 16", Faster(), 16, 200, enable_kv_cache_events=True),
]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", metavar="ROW", default=["*"], help="run only these rows")
    parser.add_argument("--answer-share", type=float, default=ANSWER_SHARE, help="of each answer, in the rows of hits")
    options = parser.parse_args()
    names = [*(row.name for row in SPEED_ROWS), *HIT_ROWS]
    chosen = {name for pattern in options.patterns for name in fnmatch.filter(names, pattern)}
    if not chosen:
        parser.error(f"the rows are {', '.join(names)}")
    print(f"{machine()}. {conversations()!r}, in a pool of {POOL:,} tokens.\n")
    verdicts = []

    if rows := [row for row in SPEED_ROWS if row.name in chosen]:
        table = report.LiveTable(("SGLang's calls for", "Its Rust cache", "radixlib", "Result", "Meets"))
        for row in rows:
            result = compare(row, rounds=5)
            verdicts.append(row.goal.verdict(result.score))
            costs = (f"{report.figure(side.mean)} µs" for side in (result.other, result.ours))
            table.add([row.label, *costs, row.goal.describe(result.score), verdicts[-1]])
        print()

    if hit_rows := [HIT_ROWS[name] for name in HIT_ROWS if name in chosen]:
        table = report.LiveTable(("Running", "Stock hits", "adaptive", "Result", "CPU: stock, adaptive", "Meets"))
        for running, must in hit_rows:
            stock, ours = (replay(flags, running, options.answer_share) for flags in ("", ADAPTIVE))
            gain = ours[0] / stock[0]
            # The bound is for the public trace, not for generated chats.
            verdicts.append(Faster(must).verdict(gain) if workloads.CONVERSATION_TRACE.is_file() else "")
            costs = f"{stock[1]:.1f}, {ours[1]:.1f} ms"
            table.add([str(running), f"{stock[0]:.2f}%", f"{ours[0]:.2f}%", f"{gain:.2f}x", costs, verdicts[-1]])
    return int("MISSED" in verdicts)


if __name__ == "__main__":
    sys.exit(main())
