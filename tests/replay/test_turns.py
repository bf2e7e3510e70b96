from dataclasses import replace

import numpy as np
import pytest

from radixlib.replay import curve, draw_sessions, generate_trace
from radixlib.replay._common.turns import turns_of
from tests.support.replay.fleets import serve, turns
from tests.support.replay.samples import contents, read


def parents(trace):
    return turns_of(trace).parents.tolist()


def test_a_prompt_that_extends_an_earlier_one_is_its_next_turn():
    trace = turns((0, [0, 1], 1), (1, [0, 2], 1), (2, [0, 1, 3], 1), (3, [0, 2, 4], 1), (4, [0, 1, 3, 5], 1))
    assert parents(trace) == [-1, -1, 0, 1, 2]


def test_a_shared_system_prompt_or_a_repeated_prompt_is_no_conversation():
    trace = turns((0, [0, 1], 1), (1, [0], 1), (2, [0, 2], 1), (3, [0, 2], 1), (4, [0, 2, 3], 1))
    assert parents(trace) == [-1, -1, -1, -1, 2]


def test_a_named_conversation_may_fork_and_start_over():
    trace = turns((0, [0], 1), (1, [7], 1), (2, [0, 1], 1), (3, [7, 8], 1), (4, [9], 1), session_id="a")
    assert parents(trace) == [-1, 0, 0, 1, 3]


def test_prefixes_alone_find_most_turns_of_the_generated_chats():
    trace = generate_trace(requests=1000)
    unnamed = replace(trace, _sessions=np.zeros(1000, np.uint64))
    assert np.mean(turns_of(trace).parents == turns_of(unnamed).parents) > 0.97


def agent(think_time):
    requests = [
        {"t": 0, "in": 100, "out": 51, "hash_ids": list(range(10))},
        {"t": 2.02, "in": 200, "out": 1, "hash_ids": list(range(20)), "think_time": think_time},
    ]
    return read([{"block_size": 10, "requests": requests}])


@pytest.mark.parametrize(("stated", "think_time"), [(7, 7), (None, 1)])
def test_in_a_closed_loop_a_turn_comes_its_think_time_after_the_answer(stated, think_time):
    result = serve(agent(stated), closed_loop=True)  # the second turn finds the answer cached too
    assert (result.ttft_mean, result.session_mean) == pytest.approx((0.75, 1 + 5 + think_time + 0.5))
    assert serve(agent(stated), closed_loop=True, speedup=2).session_mean == pytest.approx(6.5 + think_time / 2)
    assert serve(agent(stated)).session_mean == pytest.approx(7)  # the second turn overlaps the first answer


def test_a_conversation_goes_on_after_a_rejected_turn():
    trace = turns((0, range(50), 1), (1, [0], 1), session_id="a")
    result = serve(trace, closed_loop=True, capacity=100)
    assert (result.requests, result.rejected) == (2, 1)


def test_progress_counts_every_request_of_a_closed_loop():
    counts = []
    serve(generate_trace("agents", requests=600), None, closed_loop=True, progress=counts.append)
    assert counts == [500, 100]


def test_drawn_sessions_keep_their_turns_and_share_nothing_with_their_copies():
    source = generate_trace(requests=300)
    count = len(set(turns_of(source).conversations))
    drawn = draw_sessions(source, 4 * count, 5)
    assert len(drawn) == 1200
    assert curve(drawn, [None])[0].hit_rate == pytest.approx(curve(source, [None])[0].hit_rate)
    assert sorted(turns_of(drawn).think_times) == pytest.approx(sorted(4 * turns_of(source).think_times.tolist()))
    gaps = np.diff(drawn.times[turns_of(drawn).parents == -1])
    assert len(gaps) == 4 * count - 1
    assert (gaps.mean(), gaps.std()) == pytest.approx((0.2, 0.2), rel=0.15)


def test_the_seed_decides_the_draw():
    source = generate_trace(requests=100)
    first, again, other = (contents(draw_sessions(source, 9, 1, seed=seed)) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    ("sessions", "rate", "cause"), [(0, 1, "sessions must"), (1, 0, "rate must"), (10**8, 1, "limit")]
)
def test_a_wrong_draw_is_refused_at_once(sessions, rate, cause):
    with pytest.raises(ValueError, match=cause):
        draw_sessions(generate_trace(requests=100), sessions, rate)
