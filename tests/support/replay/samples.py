"""Small traces, written as the tests need them."""

import io
import json

from radixlib.replay import read_trace


def row(timestamp, input_length, hash_ids, output_length=1):
    return {"timestamp": timestamp, "input_length": input_length, "output_length": output_length, "hash_ids": hash_ids}


def lines(rows):
    return "".join(json.dumps(item) + "\n" for item in rows)


def read(content, **options):
    """A trace from rows, text or bytes."""
    content = content if isinstance(content, str | bytes) else lines(content)
    return read_trace(io.BytesIO(content if isinstance(content, bytes) else content.encode()), **options)


def contents(trace):
    """All that a replay can see of a trace."""
    columns = (trace.times.tolist(), trace.input_lengths.tolist(), trace.output_lengths.tolist())
    return trace.block_size, *columns, [trace.blocks(index).tolist() for index in range(len(trace))]


def shared_blocks(trace, first, second):
    return len(set(trace.blocks(first).tolist()) & set(trace.blocks(second).tolist()))


MOONCAKE = [
    row(0, 1100, [10, 11, 12], 5),
    row(1500, 1600, [10, 11, 13, 14], 7),
    row(2000, 512, [20], 9),
    row(4000, 1700, [10, 11, 13, 15], 2),
]
