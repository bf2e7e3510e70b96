"""Runs the simulations behind each figure, on every core, and keeps their scores."""

import json
from collections.abc import Iterable, Sequence
from concurrent.futures import Executor
from functools import partial
from statistics import geometric_mean
from typing import Any, NamedTuple

from benchmarks.fleet.decisions.baselines import LMetric
from benchmarks.fleet.decisions.settings import Setting, run
from benchmarks.harness.report import RESULTS
from radixlib._units import parse_policy
from radixlib.replay import SimulationResult

OURS = "least_delay"
PACE_STEP = 0.02  # a busy fleet is chaotic, so each figure is the mean of runs whose paces are this far apart
BASELINE_SCORES = RESULTS / "decisions-baselines.jsonl"


class Case(NamedTuple):
    setting: Setting
    policy: str = OURS
    eviction: str = "lru"
    events: bool = False
    queue: bool = False
    order: str = "fcfs"
    host_capacity: int = 0
    routers: int = 1


class Score(NamedTuple):
    """Scores compare by their first field."""

    ttft_mean: float
    ttft_p99: float
    tpot_mean: float
    hit_rate: float
    session_mean: float


class Goal(NamedTuple):
    name: str
    measured: float
    bound: float
    at_least: bool = False

    @property
    def is_met(self) -> bool:
        return self.measured >= self.bound if self.at_least else self.measured <= self.bound


def average(scores: Iterable[Score]) -> Score:
    return Score(*map(geometric_mean, zip(*scores, strict=True)))


def simulate_case(case: Case, **options: Any) -> SimulationResult:
    options |= case._asdict()
    options["policy"] = LMetric() if case.policy == "lmetric" else parse_policy(case.policy)
    return run(**options)


def score_of(trial: tuple[Case, int], share: float) -> Score:
    """The first run has the setting's own pace, and the others are ever further from it, on alternate sides."""
    case, number = trial
    pace = 1 + PACE_STEP * ((number + 1) // 2) * (-1) ** number
    result = simulate_case(case, seed=number, pace=pace, share=share)
    return Score(*(getattr(result, name) for name in Score._fields))


class Runner:
    """With `reuse`, the baselines keep the scores of earlier runs, which saves most of the time of tuning our rule."""

    def __init__(self, pool: Executor, *, runs: int, share: float, reuse: bool) -> None:
        self.pool = pool
        self.runs = runs
        self.share = share
        self._score_of = partial(score_of, share=share)
        RESULTS.mkdir(parents=True, exist_ok=True)
        BASELINE_SCORES.touch()
        lines = BASELINE_SCORES.read_text("utf-8").splitlines() if reuse else []
        self._known = {key: Score(*score) for key, score in map(json.loads, lines)}

    @property
    def method(self) -> str:
        if self.runs == 1:
            return "Each figure is from one run."
        return f"Each figure is the geometric mean of {self.runs} seeds' runs, at paces {PACE_STEP:.0%} apart."

    def scores(self, cases: Sequence[Case]) -> list[Score]:
        trials = {self._key(case, number): (case, number) for number in range(self.runs) for case in cases}
        missing = {key: trial for key, trial in trials.items() if key not in self._known}
        for key, score in zip(missing, self.pool.map(self._score_of, missing.values()), strict=True):
            self._known[key] = score
            if not missing[key][0].policy.startswith(OURS):
                with BASELINE_SCORES.open("a", encoding="utf-8") as file:
                    print(json.dumps([key, score]), file=file)
        return [average(self._known[self._key(case, number)] for number in range(self.runs)) for case in cases]

    def _key(self, case: Case, number: int) -> str:
        return json.dumps([case, number, float(self.share)])
