"""Workers with round speeds, and traces in blocks of 10 tokens, whose times can be worked out by hand."""

import math

from radixlib.replay import Hardware, simulate
from tests.support.replay.samples import read, row

NO_DECODE = Hardware(prefill_rate=100, decode_rate=math.inf)
SIMPLE = Hardware(prefill_rate=100, decode_rate=10, batch_slowdown=0.5, prefill_chunk=10, transfer_rate=50)


def prompts(*requests):
    """Each request is (seconds, first block's id, tokens, answer's length), in blocks of 10 tokens."""
    rows = [row(time, size, list(range(first, first + size // 10)), out) for time, first, size, out in requests]
    return read(rows, block_size=10, time_unit="s")


def serve(trace, hardware=SIMPLE, **options):
    return simulate(trace, hardware=hardware, **{"workers": 1, "policy": "round_robin"} | options)


def turns(*requests, **fields):
    """Each request is (seconds, ids of the whole blocks, answer's length); every prompt has 5 tokens more."""
    rows = [row(time, 10 * len(ids) + 5, list(ids), out) | fields for time, ids, out in requests]
    return read(rows, block_size=10, time_unit="s")
