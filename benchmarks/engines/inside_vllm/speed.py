"""The CPU time of vLLM's whole scheduler, with the stock cache and with each manager."""

import gc
import itertools
from functools import partial
from typing import NamedTuple

import numpy as np

from benchmarks.engines.inside_vllm.engine import ADVISOR, LAYOUTS, LEASES, STOCK, Engine, conditions, missed
from benchmarks.harness.report import LiveTable, figure
from benchmarks.harness.turns import Pause, in_turns
from radixlib.replay import Trace

ROUNDS = 3
BATCH = 256
TURN = 40  # requests or steps; enough for the processor's caches to be warm for most of it


class Size(NamedTuple):
    capacity: int
    requests: int
    decode_steps: int


FULL, SMALL = Size(4 * 10**6, 700, 160), Size(10**6, 140, 64)


def busy_engine(size: Size, options, hashing: bool, layout: str = "Dense") -> Engine:
    scheduling = {"max_num_seqs": BATCH, "max_num_batched_tokens": 8192, "async_scheduling": True}
    block = 512 if layout == "Recurrent" else 16  # vLLM makes a block as large as a state
    engine = Engine.start(options, size.capacity, block, layout=layout, hashing=hashing, **scheduling)
    gc.collect()
    gc.freeze()  # as vLLM does once it has started
    return engine


def ms_per_request(
    trace: Trace, size: Size, options, hashing: bool, pause: Pause, layout: str = "Dense", waiting: int = 16
) -> float:
    engine = busy_engine(size, options, hashing, layout)
    for index in range(size.requests):
        if index % TURN == 0:
            pause()
        engine.feed(index, trace.tokens(index).tolist(), int(trace.output_lengths[index]), waiting)
    for step in itertools.count():
        if step % TURN == 0:
            pause()
        if not engine.scheduler.has_unfinished_requests():
            return 1e3 * engine.seconds / size.requests
        engine.step()


def ms_per_decode_step(trace: Trace, size: Size, options, hashing: bool, pause: Pause) -> float:
    engine = busy_engine(size, options, hashing)
    for index in range(BATCH):
        engine.add(index, trace.tokens(index)[:2000].tolist(), 1000)
    while engine.step()[0].total_num_scheduled_tokens > BATCH:
        pass
    engine.seconds = 0
    for step in range(size.decode_steps):
        if step % TURN == 0:
            pause()
        assert engine.step()[0].total_num_scheduled_tokens == BATCH
    return 1e3 * engine.seconds / size.decode_steps


# For each measure: a label, the options, whether vLLM hashes the blocks, and the least speed that passes.
COMPARISONS = {
    ms_per_request: [
        ("A request, `leases`", LEASES, False, 2.5),
        ("A request, `leases` with hashing left on", LEASES, True, 1.4),
        ("A request, `advisor`", ADVISOR, True, 0.8),
    ],
    **{
        partial(ms_per_request, layout=layout, waiting=500): [
            (f"The same with 500 waiting, {layout.lower()} model", ADVISOR, True, 0.8)
        ]
        for layout in LAYOUTS
    },
    ms_per_decode_step: [
        (f"A decode step of {BATCH} requests, `leases`", LEASES, False, 1.5),
        (f"A decode step of {BATCH} requests, `advisor`", ADVISOR, True, 0.8),
    ],
}


def speed(trace: Trace, size: Size = FULL) -> bool:
    """Each row is the median of rounds in which the stock scheduler and the plug-in take turns."""
    table = LiveTable(["Scheduler's CPU time for", "Stock, ms", "radixlib, ms", "Speed"])
    good = True
    for measure, rows in COMPARISONS.items():
        sides = [(STOCK, True), *((options, hashing) for _, options, hashing, _ in rows)]
        jobs = [partial(measure, trace, size, *side) for side in sides]
        stock, *ours = np.array([in_turns(jobs) for _ in range(ROUNDS)]).T
        for (label, _, _, must), costs in zip(rows, ours, strict=True):
            ratio = np.median(stock / costs)
            medians = [figure(np.median(side)) for side in (stock, costs)]
            table.add([label, *medians, f"{ratio:.2f}x{missed(ratio >= must)}"])
            good &= ratio >= must
    workload = f"A pool of {size.capacity // 10**6}M tokens, and the trace's first {size.requests} requests."
    table.save("vllm_speed", f"{workload} {conditions()}")
    return good


def quick_speed(trace: Trace) -> bool:
    return speed(trace, SMALL)
