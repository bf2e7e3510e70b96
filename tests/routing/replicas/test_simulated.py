"""Several routers against one, in simulated time. `make bench-replicas` does the same on a whole public trace."""

from statistics import fmean
from types import SimpleNamespace

import pytest

from radixlib.replay import generate_trace
from tests.support.routing.replicated_fleet import after_restart, run

FLEET = {"workers": 8, "capacity": 1_000_000, "speedup": 4}


def mean_run(trace, **options):
    """A busy fleet is chaotic, so one run's first token can be a tenth off. This is the mean of four paces."""
    runs = [run(trace, **{**FLEET, "speedup": pace}, **options) for pace in (3.8, 3.9, 4, 4.1)]
    return SimpleNamespace(**{name: fmean(getattr(one, name) for one in runs) for name in ("ttft_mean", "hit_rate")})


@pytest.fixture(scope="module")
def trace():
    return generate_trace("chat", requests=1500)


@pytest.fixture(scope="module")
def one(trace):
    return mean_run(trace)


def test_eight_routers_whose_updates_are_10_ms_late_decide_like_one(trace, one):
    eight, strangers = mean_run(trace, routers=8), run(trace, routers=8, loss=1, **FLEET)
    assert eight.ttft_mean <= 1.1 * one.ttft_mean < strangers.ttft_mean / 1.3
    assert eight.hit_rate >= one.hit_rate - 0.01 > strangers.hit_rate + 0.1


def test_four_routers_that_lose_one_update_in_twenty_stay_close(trace, one):
    assert mean_run(trace, routers=4, loss=0.05).ttft_mean <= 1.4 * one.ttft_mean


def test_a_snapshot_keeps_the_hit_rate_in_the_two_minutes_after_a_restart():
    trace = generate_trace("chat", requests=6000)  # four minutes at this pace
    unbroken, restored, cold = (after_restart(trace, how, **FLEET).hit_rate for how in (None, "snapshot", "cold"))
    assert restored >= unbroken - 0.01 > cold + 0.03
