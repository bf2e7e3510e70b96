"""Workers whose models have windows or recurrent state."""

from dataclasses import replace

import pytest

from radixlib import ConfigError
from radixlib.replay import Hardware, generate_trace, simulate
from radixlib.replay._simulation.memory import Memory
from tests.support.replay.fleets import SIMPLE, serve, turns

WINDOWS, STATES = {"window": 20, "window_capacity": 200}, {"state_capacity": 8}


@pytest.mark.parametrize("layers", [{}, WINDOWS, STATES, WINDOWS | STATES])
def test_a_next_turn_hits_its_history_and_its_answer(layers):
    trace = turns((0, range(30), 30), (100, range(40), 1))
    assert serve(trace, replace(SIMPLE, **layers)).hit_tokens == 330


@pytest.mark.parametrize(("layers", "hits"), [({}, 400), ({"window": 20, "window_capacity": 40}, 200), (STATES, 200)])
def test_a_shared_start_is_hit_only_once_a_request_has_branched_there(layers, hits):
    trace = turns(*((100 * n, [*range(20), *range(100 * n + 100, 100 * n + 110)], 1) for n in range(3)))
    assert serve(trace, replace(SIMPLE, **layers)).hit_tokens == hits


@pytest.mark.parametrize("layers", [{"window": 20, "window_capacity": 20}, {"state_capacity": 1}])
def test_requests_wait_for_a_window_or_a_state(layers):
    result = serve(turns((0, range(30), 30), (0, range(50, 80), 30)), replace(SIMPLE, **layers))
    assert (result.waited_for_memory, result.rejected) == (1, 0)


@pytest.mark.parametrize("preset", ["gpt-oss-120b-h200", "qwen3.5-27b-h200"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"eviction": "adaptive", "events": True, "order": "least_work"},
        {"host_capacity": 99_000},
        {"decode_workers": 1},
    ],
    ids=str,
)
def test_a_crowded_fleet_serves_all_and_hits_no_more_than_a_dense_one(preset, options, monkeypatch):
    checked = []
    monkeypatch.setattr(Memory, "release_all", lambda memory: checked.append(memory._manager.check() or memory._leases))
    hybrid = Hardware.load(preset)
    dense = replace(hybrid, window=None, window_capacity=None, state_capacity=None)
    trace, fleet = generate_trace("chat", requests=500), {"workers": 2, "capacity": 30_000, "speedup": 8}
    ours, others = (simulate(trace, hardware=hardware, **fleet, **options) for hardware in (hybrid, dense))
    assert ours.rejected == others.rejected and 0 < ours.hit_rate <= others.hit_rate + 0.01
    assert checked and not any(checked)


@pytest.mark.parametrize(
    ("text", "cause"), [("", "sets nothing"), ("# a comment", "sets nothing"), ("window = 8", "go")]
)
def test_a_file_that_says_too_little_is_refused(tmp_path, text, cause):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(ConfigError, match=cause):
        Hardware.load(tmp_path / "mine.toml")
