import random
from dataclasses import replace
from statistics import mean

import pytest

from radixlib import ConfigError
from radixlib.replay import Hardware, generate_trace, simulate
from radixlib.replay.hardware import preset_names
from tests.support.replay.fleets import NO_DECODE, prompts, serve, turns


def step_by_step(requests, hardware):
    """The manual's engine, one step and one token at a time. Returns each request's first-token time and end."""
    now, done, produced = 0.0, [0] * len(requests), [0] * len(requests)
    firsts, ends = {}, {}
    while len(ends) < len(requests):
        present = [n for n, request in enumerate(requests) if request[0] <= now and n not in ends]
        if not present:
            now = min(request[0] for request in requests if request[0] > now)
            continue
        batch = [n for n in present if n in firsts]
        positions, budget = [], hardware.prefill_chunk
        for n in present:
            tokens = min(requests[n][2] - done[n], budget - len(positions))
            positions += range(done[n], done[n] + tokens)
            done[n] += tokens
        now += max(hardware.step_overhead * bool(positions), bool(batch) / hardware.decode_rate)
        now += sum(1 + (position + 0.5) / hardware.attention_length for position in positions) / hardware.prefill_rate
        now += max(len(batch) - 1, 0) * hardware.batch_slowdown / hardware.decode_rate
        now += sum(requests[n][2] + produced[n] for n in batch) / hardware.kv_read_rate
        for n in present:
            if done[n] == requests[n][2]:
                produced[n] += 1
                firsts.setdefault(n, now)
                if produced[n] == requests[n][3]:
                    ends[n] = now
    return firsts, ends


@pytest.mark.parametrize("seed", range(40))
def test_runs_of_steps_take_as_long_as_their_steps_one_by_one(seed):
    draw = random.Random(seed)
    hardware = Hardware(
        prefill_rate=draw.uniform(100, 900),
        decode_rate=draw.uniform(20, 90),
        batch_slowdown=draw.random() / 3,
        prefill_chunk=draw.choice([7, 50, 400]),
        step_overhead=draw.random() / 20,
        attention_length=draw.uniform(50, 900),
        kv_read_rate=draw.uniform(5e3, 1e5),
    )
    times = sorted([0, 0, *(draw.uniform(0, 30) for _ in range(10))])
    requests = [(time, 100 * n, draw.randint(1, 300), draw.randint(1, 60)) for n, time in enumerate(times)]
    firsts, ends = step_by_step(requests, hardware)
    result = serve(prompts(*requests), hardware)
    assert result.ttft_mean == pytest.approx(mean(firsts[n] - time for n, time in enumerate(times)))
    decoding = sum(ends.values()) - sum(firsts.values())
    assert result.tpot_mean == pytest.approx(decoding / sum(request[3] - 1 for request in requests))


def test_short_prompts_share_a_step_and_its_fixed_cost():
    trace = prompts((0, 0, 20, 1), (0, 50, 30, 1))
    assert serve(trace, replace(NO_DECODE, step_overhead=1)).ttft_p99 == pytest.approx(1.5)


def test_attention_makes_the_end_of_a_prompt_dearer_than_its_start():
    trace = prompts((0, 0, 100, 1), (9, 0, 200, 1))
    hardware = replace(NO_DECODE, attention_length=100)
    assert (serve(trace[:1], hardware).ttft_mean, serve(trace, hardware, warmup=1).ttft_mean) == pytest.approx(
        (1.5, 2.5)
    )


@pytest.mark.parametrize(("next_prompt", "hit"), [(range(9), 50), (range(5), 20)])
def test_the_next_turn_hits_the_answer_if_its_prompt_has_room_for_it(next_prompt, hit):
    trace = turns((0, range(2), 35), (60, next_prompt, 1))  # the 60th token is sampled last, and has no KV
    assert serve(trace).hit_tokens == hit


def test_an_answer_that_nobody_continues_still_takes_room():
    traces = [turns((0, range(4), 1), (10, [9], size), (30, [8, 7], 1), (40, range(4), 1)) for size in (1, 60)]
    assert [serve(trace, capacity=120).hit_tokens for trace in traces] == [40, 20]


@pytest.mark.parametrize("name", preset_names())
def test_a_preset_brings_its_capacity(name):
    hardware = Hardware.load(name)
    assert hardware.name == name
    trace = generate_trace(requests=50)
    assert simulate(trace, hardware=name).capacity == hardware.capacity != Hardware.capacity
    assert simulate(trace, hardware=name, capacity=10**5).capacity == 10**5


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_hardware_file(tmp_path, encoding):
    (tmp_path / "mine.toml").write_bytes("prefill_rate = 5e3\r\ndecode_rate = inf\r\n".encode(encoding))
    assert Hardware.load(tmp_path / "mine.toml") == Hardware(prefill_rate=5000, decode_rate=float("inf"), name="mine")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("prefil_rate = 1", "unknown key 'prefil_rate'"),
        ('prefill_rate = "fast"', "prefill_rate must be a number"),
        ("gpus = ", "Invalid value"),
        ("#" * 70_000, "at most 65,536"),
    ],
)
def test_a_wrong_hardware_file_is_named_with_the_cause(tmp_path, text, cause):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(ConfigError, match=f"mine.toml: .*{cause}"):
        Hardware.load(tmp_path / "mine.toml")


@pytest.mark.parametrize("name", [name for name in Hardware.__dataclass_fields__ if name != "name"])
def test_a_negative_figure_is_refused(name):
    with pytest.raises(ValueError, match=f"^{name} must"):
        Hardware(**{name: -1})
