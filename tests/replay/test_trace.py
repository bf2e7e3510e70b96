import pickle

import numpy as np
import pytest

from radixlib import ConfigError
from radixlib.replay import generate_trace
from tests.support.replay.samples import MOONCAKE, contents, read, row


def test_an_id_seen_as_a_tail_and_as_a_full_block_expands_to_exact_lengths():
    trace = read([row(0, 6, [1, 2]), row(1, 9, [1, 2, 3])], block_size=4)
    short, long = trace.tokens(0).tolist(), trace.tokens(1).tolist()
    assert (len(short), len(long)) == (6, 9)
    assert long[:6] == short


def test_tokens_are_seeded_and_part_where_the_blocks_do():
    trace = read(MOONCAKE)
    assert np.flatnonzero(trace.tokens(0) != trace.tokens(1)[:1100])[0] == 1024
    assert trace.tokens(-1).tolist() == trace.tokens(3).tolist() != trace.tokens(3, seed=1).tolist()
    assert set(trace.tokens(0, vocab_size=5).tolist()) == {0, 1, 2, 3, 4}


def test_a_slice_keeps_its_requests_and_starts_at_zero():
    assert contents(read(MOONCAKE)[1::2]) == (512, [0, 2.5], [1600, 1700], [7, 2], [[0, 1, 3], [0, 1, 3]])


def test_a_trace_cannot_be_changed_and_can_be_pickled():
    trace = read(MOONCAKE)
    for column in (trace.times, trace.input_lengths, trace.output_lengths, trace.blocks(0)):
        with pytest.raises(ValueError, match="read-only"):
            column[0] = 1
    assert contents(pickle.loads(pickle.dumps(trace))) == contents(trace)


def test_wrong_indexes():
    trace = read(MOONCAKE)
    with pytest.raises(ValueError, match="index must be at most 3"):
        trace.tokens(4)
    with pytest.raises(TypeError, match="takes a slice"):
        trace[0]
    for wrong in (slice(0, 0), slice(None, None, -1)):
        with pytest.raises(ValueError, match="at least one request"):
            trace[wrong]


@pytest.mark.parametrize("workload", ["chat", "rag", "agents"])
def test_a_workload_is_seeded_and_a_longer_one_starts_with_the_shorter(workload):
    short = generate_trace(workload, requests=100)
    assert len(short) == 100
    assert contents(short) == contents(generate_trace(workload, requests=150)[:100])
    assert contents(short) != contents(generate_trace(workload, requests=100, seed=1))


def test_an_unknown_workload_suggests_the_nearest():
    with pytest.raises(ConfigError, match="did you mean 'agents'"):
        generate_trace("agent")
