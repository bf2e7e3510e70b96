"""radixlib inside SGLang: hit rates under its real scheduler, and the CPU time of its calls to the cache."""

import argparse
import fnmatch
import itertools
import sys
from array import array
from collections.abc import Iterator
from functools import cache, partial

import numpy as np

from benchmarks.harness import report, workloads
from benchmarks.harness.measure import machine, now
from benchmarks.harness.rows import Faster, Row, Sample, compare
from radixlib.replay import Trace, generate_trace, read_trace
from tests.support.sglang.calls import Caller
from tests.support.sglang.engine import Engine, Request
from tests.support.sglang.flags import ADAPTIVE

POOL = 1_000_000
ROUNDS = 3
# The most requests that run at once in each row, and the gain in hit rate that it must show.
HIT_ROWS = {"hits": (8, Faster(1.7)), "hits-crowded": (48, Faster())}
# Without a model, the scheduler's steps take all the time. So prompts are not chunked, and answers are cut.
FEW_STEPS = "--chunked-prefill-size -1 --disable-overlap-schedule"
ANSWER_DIVISOR = 16


@cache
def conversations() -> Trace:
    return read_trace(workloads.CONVERSATION_TRACE) if workloads.CONVERSATION_TRACE.is_file() else generate_trace()


def requests(answer_divisor: int = 1) -> Iterator[Request]:
    trace = conversations()
    for index, length in enumerate(trace.output_lengths):
        prompt = array("q", trace.tokens(index).astype(np.int64).tobytes())
        yield Request(prompt, max(1, round(length / answer_divisor)))


def hit_rate(flags: str, running: int) -> float:
    """The percentage of prompt tokens that SGLang reports as cached, when `running` requests are always open."""
    engine = Engine(f"--max-total-tokens {POOL} --page-size 16 --max-running-requests {running} {FEW_STEPS} {flags}")
    replies = engine.run(requests(ANSWER_DIVISOR), at_once=running)
    assert not any(reply.aborted for reply in replies)
    return 100 * sum(reply.cached_tokens for reply in replies) / conversations().input_lengths.sum()


def time_calls(flags: str, page_size: int, count: int, step_by_step: bool = False, **params: bool) -> Sample:
    """Microseconds for each of `count` requests, once those before them have filled the pool."""
    caller, coming, costs, hits = Caller(flags, POOL, page_size, clock=now, **params), requests(), [], 0
    assert flags or type(caller.cache.tree_core).__name__ == "RustUnifiedTreeCore"
    for request in itertools.islice(coming, 100):
        caller.serve(request.prompt, request.answer_len)
        caller.cache.take_events()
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
    speed_row("calls", "A request, pages of 16", Faster(2, 5), 16, 300),
    speed_row("calls-page-1", "A request, pages of 1", Faster(), 1, 300),
    speed_row("calls-decode", "The same, decoding step by step", Faster(1.2, 2), 1, 100, step_by_step=True),
    speed_row("calls-events", "A request with KV events, pages of 16", Faster(), 16, 100, enable_kv_cache_events=True),
]


def speed_table(rows: list[Row]) -> list[str]:
    """Prints the rows, saves them if they are all there, and returns their verdicts."""
    table = report.LiveTable(("SGLang's calls to the cache for", "Its Rust cache", "radixlib", "Result"))
    verdicts = []
    for row in rows:
        result = compare(row, ROUNDS)
        costs = (f"{report.figure(side.mean)} µs" for side in (result.other, result.ours))
        table.add([row.label, *costs, row.goal.describe(result.score)])
        verdicts.append(row.goal.verdict(result.score))
    if rows == SPEED_ROWS:
        table.save("sglang_speed", f"{machine()}; median of {ROUNDS} alternating rounds.")
    return verdicts


def hit_table(names: list[str]) -> list[str]:
    """As `speed_table`. Nothing is saved or judged on generated chats."""
    table, verdicts = report.LiveTable(("Requests running", "Stock cache", "`adaptive`", "Gain")), []
    for running, goal in map(HIT_ROWS.get, names):
        stock, ours = hit_rate("", running), hit_rate(ADAPTIVE, running)
        table.add([str(running), f"{stock:.2f}%", f"{ours:.2f}%", f"{ours / stock:.2f}x"])
        verdicts.append(goal.verdict(ours / stock))
    if not workloads.CONVERSATION_TRACE.is_file():
        return [""] * len(names)
    if names == list(HIT_ROWS):
        table.save("sglang_hits", f"The share of prompt tokens found in the cache, in a pool of {POOL:,} tokens.")
    return verdicts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", metavar="ROW", default=["*"], help="run only these rows")
    names = [*(row.name for row in SPEED_ROWS), *HIT_ROWS]
    chosen = {name for pattern in parser.parse_args().patterns for name in fnmatch.filter(names, pattern)}
    if not chosen:
        parser.error(f"the rows are {', '.join(names)}")
    print(f"{machine()}. {conversations()!r}, in a pool of {POOL:,} tokens.\n")

    verdicts = speed_table(rows) if (rows := [row for row in SPEED_ROWS if row.name in chosen]) else []
    if hit_rows := [name for name in HIT_ROWS if name in chosen]:
        print()
        verdicts += hit_table(hit_rows)
    ran = [name for name in names if name in chosen]
    if missed := [name for name, verdict in zip(ran, verdicts, strict=True) if verdict == "MISSED"]:
        print(f"\nMissed the must: {', '.join(missed)}", file=sys.stderr)
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
