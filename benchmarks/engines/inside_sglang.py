"""radixlib inside SGLang: hit rates under its real scheduler, and the CPU time of its calls to the cache."""

import argparse
import fnmatch
import itertools
import sys
from array import array
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
import pytest

from benchmarks.harness import report, workloads
from benchmarks.harness.measure import machine, now
from benchmarks.harness.rows import Faster
from radixlib.replay import Trace, generate_trace, read_trace
from tests.support.sglang.calls import Caller
from tests.support.sglang.engine import Engine, Request, as_on_a_gpu
from tests.support.sglang.flags import ADAPTIVE, ADVISOR, HOST_TIER, RADIXLIB
from tests.support.sglang.models import DENSE, GPT_OSS, QWEN3_5, Model

POOL = 1_000_000
ROUNDS = 5
HYBRID_REQUESTS = 4000
STOCK_POLICIES = ("lru", "slru")  # of which the best counts; `state_cost` joins them for a model with states


class HitRow(NamedTuple):
    label: str
    goal: Faster  # the gain over stock's default, `lru`
    model: Model = DENSE
    flags: str = ""
    running: int = 8
    requests: int | None = HYBRID_REQUESTS


HIT_ROWS = {
    "hits": HitRow("Dense", Faster(1.7), requests=None),
    "hits-crowded": HitRow("Dense, 48 running", Faster(), running=48),
    "hits-window": HitRow("Window", Faster(1.2), GPT_OSS),
    "hits-states": HitRow("Recurrent, 290 states", Faster(1.2), QWEN3_5, "--max-mamba-cache-size 290"),
    "hits-few-states": HitRow("Recurrent, 80 states", Faster(1.2), QWEN3_5, "--max-mamba-cache-size 80"),
    "hits-host": HitRow("Dense, host tier of 2M", Faster(1.2), flags=HOST_TIER),
    "hits-large-host": HitRow("Dense, host tier of 10M", Faster(), flags=f"{HOST_TIER} --hicache-ratio 10"),
}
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


def whole_blocks(request: Request) -> Request:
    """The trace hides a prompt's partial last block, so no later turn could resume at its end."""
    block = conversations().block_size
    return Request(request.prompt[: (len(request.prompt) - 1) // block * block + 1], request.answer_len)


def hit_rate(row: HitRow, flags: str) -> float:
    """The percentage of prompt tokens that SGLang reports as cached, when `row.running` requests are always open."""
    pools = f"--max-total-tokens {POOL} --page-size 16 --max-running-requests {row.running} {row.flags}"
    coming = itertools.islice(requests(ANSWER_DIVISOR), row.requests)
    with pytest.MonkeyPatch.context() as patch:
        as_on_a_gpu(patch)
        engine = Engine(f"{pools} {FEW_STEPS} {flags}", row.model)
        replies = engine.run(coming if row.model is DENSE else map(whole_blocks, coming), at_once=row.running)
    assert not any(reply.aborted for reply in replies)
    return 100 * sum(reply.cached_tokens for reply in replies) / conversations().input_lengths[: row.requests].sum()


def short_prompts() -> Iterator[Request]:
    """The pool holds about 2,000 of them."""
    for number in itertools.count():
        yield Request(array("q", np.random.default_rng(number).integers(1, 30_000, 512).tobytes()), 1)


class SpeedRow(NamedTuple):
    label: str
    goal: Faster
    flags: str = ADAPTIVE
    page_size: int = 16
    count: int = 300
    step_by_step: bool = False
    events: bool = False
    short: bool = False


SPEED_ROWS = {
    "calls": SpeedRow("A request, pages of 16", Faster(2, 5)),
    "calls-page-1": SpeedRow("A request, pages of 1", Faster(), page_size=1),
    "calls-decode": SpeedRow(
        "The same, decoding step by step", Faster(1.2, 2), page_size=1, count=100, step_by_step=True
    ),
    "calls-events": SpeedRow("A request with KV events, pages of 16", Faster(), count=100, events=True),
    "calls-advisor": SpeedRow("A request under the advisor, pages of 16", Faster(0.6, 1), ADVISOR),
    "calls-leaves": SpeedRow("The same among 2,000 short leaves", Faster(0.6, 1), ADVISOR, short=True),
}


def time_calls(row: SpeedRow) -> list[float]:
    """Stock's and our microseconds for a request, once the pool is full.

    Both get each request in turn. So they meet the same noise, and neither keeps the processor's caches to itself,
    as it would not in an engine.
    """
    options = {"clock": now, "enable_kv_cache_events": row.events}
    callers = [Caller(flags, POOL, row.page_size, **options) for flags in ("", row.flags)]
    assert type(callers[0].cache.tree_core).__name__ == "RustUnifiedTreeCore"
    coming, filling = (short_prompts(), 2100) if row.short else (requests(), 100)
    for number, request in enumerate(itertools.islice(coming, filling + row.count)):
        for caller in callers[:: 1 if number % 2 else -1]:
            if number == filling:
                caller.spent = 0
            caller.serve(request.prompt, request.answer_len, step_by_step=row.step_by_step and number >= filling)
            started = now()
            caller.cache.take_events()
            caller.spent += now() - started
    return [caller.spent / 1e3 / row.count for caller in callers]


def speed_table(names: list[str]) -> list[str]:
    """Prints the rows, saves them if they are all there, and returns their verdicts."""
    table = report.LiveTable(("SGLang's calls to the cache for", "Its Rust cache", "radixlib", "Result"))
    verdicts = []
    for row in map(SPEED_ROWS.get, names):
        stock, ours = np.array([time_calls(row) for _ in range(ROUNDS)]).T
        score = np.median(stock / ours)
        table.add(
            [row.label, *(f"{report.figure(np.median(side))} µs" for side in (stock, ours)), row.goal.describe(score)]
        )
        verdicts.append(row.goal.verdict(score))
    if names == list(SPEED_ROWS):
        table.save("sglang_speed", f"{machine()}; median of {ROUNDS} rounds.")
    return verdicts


def hit_table(names: list[str]) -> list[str]:
    """As `speed_table`. Nothing is saved or judged on generated chats."""
    table, verdicts = (
        report.LiveTable(("Hit rate", "Stock's `lru`", "Stock's best", "radixlib", "Gain on the best")),
        [],
    )
    for row in map(HIT_ROWS.get, names):
        policies = STOCK_POLICIES + ("state_cost",) * (row.model is QWEN3_5)
        stock = {policy: hit_rate(row, f"--radix-eviction-policy {policy}") for policy in policies}
        best, ours = max(stock, key=stock.get), hit_rate(row, RADIXLIB)
        rates = f"{stock['lru']:.2f}%", f"{stock[best]:.2f}% (`{best}`)", f"{ours:.2f}%"
        table.add([row.label, *rates, f"{ours / stock[best]:.2f}x"])
        verdicts.append(row.goal.verdict(ours / stock["lru"]))
    if not workloads.CONVERSATION_TRACE.is_file():
        return [""] * len(names)
    if names == list(HIT_ROWS):
        table.save(
            "sglang_hits", f"A pool of {POOL:,} tokens. All rows but the first have {HYBRID_REQUESTS:,} requests."
        )
    return verdicts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", metavar="ROW", default=["*"], help="run only these rows")
    names = [*SPEED_ROWS, *HIT_ROWS]
    chosen = {name for pattern in parser.parse_args().patterns for name in fnmatch.filter(names, pattern)}
    if not chosen:
        parser.error(f"the rows are {', '.join(names)}")
    print(f"{machine()}. {conversations()!r}, in a pool of {POOL:,} tokens.\n")

    verdicts = speed_table(rows) if (rows := [name for name in SPEED_ROWS if name in chosen]) else []
    if hit_rows := [name for name in HIT_ROWS if name in chosen]:
        print()
        verdicts += hit_table(hit_rows)
    ran = [name for name in names if name in chosen]
    if missed := [name for name, verdict in zip(ran, verdicts, strict=True) if verdict == "MISSED"]:
        print(f"\nMissed the must: {', '.join(missed)}", file=sys.stderr)
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
