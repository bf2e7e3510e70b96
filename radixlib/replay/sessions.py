"""More or fewer conversations than a trace has, at a pace of one's own."""

from dataclasses import replace

import numpy as np

from radixlib._core.arguments import check_int, check_number
from radixlib.replay import limits
from radixlib.replay._common.turns import turns_of
from radixlib.replay.trace import Trace, check_trace, offsets_of, positions_in_rows


def draw_sessions(trace: Trace, sessions: int, rate: float, *, seed: int = 0) -> Trace:
    """`sessions` conversations drawn from `trace`, which start at random (Poisson) times, `rate` a second on average.

    Every conversation is drawn once before any is drawn again. Each such round has fresh block ids, so conversations
    share what they share in the trace, and a copy never hits on its original.
    """
    check_trace(trace)
    sessions = check_int(sessions, "sessions", 1, limits.MAX_BLOCKS)
    rate = check_number(rate, "the session rate", 1e-6, 1e9)
    generator = np.random.default_rng(check_int(seed, "seed"))
    conversations = turns_of(trace).conversations
    firsts, sizes = np.unique(conversations, return_counts=True)
    rounds, ids_in_round = -(-sessions // len(firsts)), int(trace._ids.max()) + 1
    if rounds * max(len(trace._ids), ids_in_round) > limits.MAX_BLOCKS:
        raise ValueError(f"{sessions:,} sessions of this trace pass the limit of {limits.MAX_BLOCKS:,} blocks")

    drawn = generator.permuted(np.tile(np.arange(len(firsts)), (rounds, 1)), axis=1).ravel()[:sessions]
    starts = generator.exponential(1 / rate, sessions).cumsum()
    numbers = np.repeat(np.arange(sessions), sizes[drawn])
    by_conversation = np.argsort(conversations, kind="stable")
    rows = by_conversation[offsets_of(sizes)[drawn][numbers] + positions_in_rows(sizes[drawn])]
    times = starts[numbers] - starts[0] + trace.times[rows] - trace.times[conversations[rows]]

    order = np.argsort(times, kind="stable")
    copies, numbers = trace._take(rows[order]), numbers[order]
    shifts = (numbers // len(firsts) * ids_in_round).astype(np.int32)
    return replace(
        copies,
        timed=True,
        times=np.maximum(times[order], 0),
        _ids=copies._ids + np.repeat(shifts, np.diff(copies._offsets)),
        _sessions=np.where(copies._sessions != 0, numbers + 1, 0).astype(np.uint64),
    )
