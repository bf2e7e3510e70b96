"""The hit rate of the stock cache and of each manager, for each kind of model."""

from typing import NamedTuple

from benchmarks.engines.inside_vllm.engine import (
    ADVISOR,
    LEASES,
    LONGEST,
    STOCK,
    Engine,
    conditions,
    hash_prompts_once,
    missed,
)
from benchmarks.harness.report import LiveTable
from radixlib.replay import Trace

BLOCK = 512  # as in the trace, which says nothing of shorter prefixes
ANSWER_DIVISOR = 16  # shorter answers save steps, and leave the prompts as they are
BY_ARRIVAL = {"order": "fcfs"}  # or the plug-in would also gain by taking cached prompts first


class Setting(NamedTuple):
    layout: str
    capacity: int
    most_running: int
    least_gain: float
    retentions: tuple = (0,)  # stock's values of --prefix-cache-retention-interval that are worth trying


SETTINGS = [
    Setting("Dense", 10**6, 8, 1.7),
    Setting("Dense", 10**6, 32, 0),
    Setting("Window", 10**6, 8, 1.25, (0, 2048, None)),
    Setting("Recurrent", 10**6, 8, 1.25, (0, None)),
    Setting("Recurrent", 10**7, 8, 0, (0, None)),
]


def hit_rates(trace: Trace, setting: Setting) -> list[float]:
    """Stock's under each retention, then the advisor's and, for a dense model, that of leases."""
    sides = [(STOCK, retention) for retention in setting.retentions] + [(ADVISOR | BY_ARRIVAL, 0)]
    sides += [(LEASES | BY_ARRIVAL, 0)] * (setting.layout == "Dense")
    options = {"layout": setting.layout, "max_num_seqs": setting.most_running, "max_num_batched_tokens": LONGEST}
    engines = [Engine.start(side, setting.capacity, BLOCK, retention=retention, **options) for side, retention in sides]
    hash_prompts_once(engines)
    for index, answer_len in enumerate(trace.output_lengths.tolist()):
        prompt = trace.tokens(index).tolist()
        for engine in engines:
            engine.feed(index, prompt, -(-answer_len // ANSWER_DIVISOR))
    for engine in engines:
        engine.drain()
    return [engine.hit_tokens / trace.input_lengths.sum() for engine in engines]


def hits(trace: Trace) -> bool:
    table = LiveTable(["Model", "Pool, tokens", "`--max-num-seqs`", "Stock's best", "`advisor`", "`leases`"])
    good = True
    for setting in SETTINGS:
        rates = hit_rates(trace, setting)
        stock, ours = max(rates[: len(setting.retentions)]), rates[len(setting.retentions) :]
        gains = [f"{rate:.1%} ({rate / stock:.2f}x){missed(rate >= setting.least_gain * stock)}" for rate in ours]
        pool = f"{setting.capacity // 10**6}M"
        table.add([setting.layout, pool, str(setting.most_running), f"{stock:.1%}", *[*gains, ""][:2]])
        good &= min(ours) >= setting.least_gain * stock
    table.save("vllm_hits", conditions())
    return good
