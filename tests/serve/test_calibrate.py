"""`radixlib calibrate`, on mocks whose true speeds are known."""

import asyncio
import math
import random
from dataclasses import asdict, replace

import pytest

from radixlib.cli import main
from radixlib.cli._calibration.fit import DecodeStep, Prefill, fit
from radixlib.replay import Hardware
from tests.support.serve import pages
from tests.support.serve.timed_engine import SkippingLoop, TimedEngine

TRUE = replace(Hardware.load("llama-70b-h100x4"), request_overhead=0.005)
SMALL = replace(TRUE, capacity=4096)


@pytest.fixture
def calibrate(monkeypatch, tmp_path, capsys):
    """Returns the exit status, the file's hardware if there is one, and what was printed."""
    path = tmp_path / "hardware.toml"

    def calibrate(engine, *flags):
        with asyncio.Runner(loop_factory=SkippingLoop) as runner:
            runner.run(engine.start())
            monkeypatch.setattr(asyncio, "run", runner.run)
            status = main(["calibrate", engine.url, "--output", str(path), *flags])
            runner.run(engine.stop())
        return status, Hardware.load(path) if path.exists() else None, "".join(capsys.readouterr())

    return calibrate


@pytest.mark.parametrize("seed", range(3))
def test_with_noise_of_5_percent_the_rates_are_within_15(calibrate, seed):
    engine = TimedEngine(TRUE, 131_072, noise=0.05, seed=seed)
    status, found, printed = calibrate(engine, "--gpus", "4")
    assert (status, found.capacity, found.gpus, found.name) == (0, TRUE.capacity, 4, "m")
    assert (found.prefill_rate, found.decode_rate) == pytest.approx((TRUE.prefill_rate, TRUE.decode_rate), rel=0.15)
    assert 0 < found.fit_error < 0.05 and "ms a token" in printed and len(engine.requests) <= 300


def test_without_noise_every_figure_comes_back(calibrate):
    _, found, _ = calibrate(TimedEngine(TRUE, 131_072))
    names = ["prefill_rate", "attention_length", "step_overhead", "request_overhead", "decode_rate", "batch_slowdown"]
    for name in [*names, "kv_read_rate"]:
        assert getattr(found, name) == pytest.approx(getattr(TRUE, name), rel=0.05), name


@pytest.mark.parametrize("dialect", [pages.vllm, pages.sglang])
def test_requests_are_sized_to_a_small_context(calibrate, dialect):
    engine = TimedEngine(SMALL, 512, dialect=dialect)
    status, found, _ = calibrate(engine)
    assert (status, found.capacity, 400 < max(engine.requests) <= 512) == (0, 4096, True)


def test_an_engine_that_is_busy_at_the_start_is_sent_nothing(calibrate):
    engine = TimedEngine(SMALL, 512)
    engine.others = 1
    status, found, printed = calibrate(engine)
    assert (status, found, engine.requests, "busy with other work" in printed) == (2, None, [], True)


def test_other_work_that_comes_and_goes_is_noticed(calibrate):
    class Shared(TimedEngine):
        async def answer(self, request, body):
            self.served += 100 * (len(self.requests) == 14)
            return await super().answer(request, body)

    status, found, printed = calibrate(Shared(SMALL, 512))
    assert (status, found, "busy with other work" in printed) == (2, None, True)


def test_a_poor_fit_leaves_the_old_file(calibrate, tmp_path):
    (tmp_path / "hardware.toml").write_text("gpus = 7")
    status, found, printed = calibrate(TimedEngine(SMALL, 4096, noise=2))
    assert (status, found.gpus, "the fit is poor" in printed) == (2, 7, True)


@pytest.mark.parametrize(
    ("changed", "cause"),
    [({"/v1/models": 401}, "--api-key"), ({"/v1/models": 404}, "lists no model"), ({"/v1/loads": 404}, "--capacity")],
)
def test_what_an_engine_does_not_tell_is_asked_for(calibrate, changed, cause):
    engine = TimedEngine(SMALL, 512, dialect=pages.sglang)
    engine.pages |= changed
    status, found, printed = calibrate(engine)
    assert (status, found, cause in printed, printed.count("\n")) == (2, None, True, 1)


@pytest.mark.parametrize(("arguments", "cause"), [("gpu:1 --output a", "root"), ("http://a --output no/a", "folder")])
def test_bad_arguments_are_refused_before_any_request(arguments, cause, capsys):
    assert main(["calibrate", *arguments.split()]) == 2
    assert cause in capsys.readouterr().err


def test_no_times_give_a_negative_value():
    rng = random.Random(0)
    for _ in range(200):
        prefills = [Prefill(32 << power, rng.uniform(0.01, 3)) for power in range(rng.randint(2, 10))]
        steps = [DecodeStep(rng.choice([1, 8]), rng.uniform(50, 9e4), rng.uniform(0.01, 0.1)) for _ in range(6)]
        values = asdict(fit(prefills, steps, 2048).hardware).values()
        assert all(value >= 0 and not math.isnan(value) for value in values if value is not None)
