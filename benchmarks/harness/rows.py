"""Runs rows of two sides in alternation, checks that both did the same work, and holds the ratio to its goal."""

import argparse
import fnmatch
import gc
import json
import multiprocessing
import statistics
import sys
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from importlib import import_module
from typing import TypeVar

import numpy as np

from benchmarks.harness import report
from benchmarks.harness.measure import machine

MIN_ROUNDS = 3
# For rows whose rounds are so short that one slow spell of the machine can cover several.
SHORT_ROUNDS = 11

Value = TypeVar("Value")


@dataclass(frozen=True)
class Sample:
    """One round of one side: each operation's cost in the row's unit, and a figure for the work done (a hit rate).

    `answers` are for sides that must agree at every step.
    """

    costs: Sequence[float]
    work: float | None = None
    answers: Sequence[object] = ()


Side = Callable[[], Sample]


@dataclass(frozen=True)
class Goal:
    """Without `must`, a row only reports."""

    must: float | None = None
    aim: float | None = None

    def score(self, ours: float, other: float) -> float:
        raise NotImplementedError

    def reaches(self, score: float, bound: float) -> bool:
        return score <= bound

    def describe(self, score: float) -> str:
        return report.figure(score)

    def verdict(self, score: float) -> str:
        if self.must is None:
            return ""
        if not self.reaches(score, self.must):
            return "MISSED"
        return "aim" if self.aim is not None and self.reaches(score, self.aim) else "must"


class Faster(Goal):
    """The other side costs at least this many times ours."""

    def score(self, ours: float, other: float) -> float:
        return other / ours

    def reaches(self, score: float, bound: float) -> bool:
        return score >= bound

    def describe(self, score: float) -> str:
        return f"{report.figure(score)}x better" if score >= 1 else f"{report.figure(1 / score)}x worse"


class Within(Goal):
    """Ours costs at most this many times the other side."""

    def score(self, ours: float, other: float) -> float:
        return ours / other

    def describe(self, score: float) -> str:
        return f"{report.figure(score)}x the cost"


class AtMost(Goal):
    """Ours costs at most this, in the row's unit."""

    def score(self, ours: float, other: float) -> float:
        return ours


@dataclass(frozen=True)
class Row:
    """A comparison. Each row has a process of its own, in which a side is called once a round.

    A side imports its peer itself and times only that peer's calls. Where both sides report `work`, the two figures
    may differ by `tolerance`; `None` is for sides whose work differs by design.
    """

    name: str
    label: str
    against: str
    ours: Side
    other: Side
    goal: Goal
    unit: str = "µs"
    tolerance: float | None = 0.0
    least_rounds: int = MIN_ROUNDS


@dataclass(frozen=True)
class Summary:
    """Medians over the rounds."""

    mean: float
    p50: float
    p99: float
    work: float | None

    @classmethod
    def of(cls, samples: Sequence[Sample]) -> "Summary":
        rounds = [(np.mean(sample.costs), *np.percentile(sample.costs, (50, 99))) for sample in samples]
        return cls(*np.median(rounds, axis=0).tolist(), samples[-1].work)

    @property
    def spread(self) -> str:
        return "" if self.p50 == self.p99 else f"{report.figure(self.p50)}, {report.figure(self.p99)}"


@dataclass(frozen=True)
class Result:
    ours: Summary
    other: Summary
    score: float


def _check_same_work(row: Row, ours: Sample, other: Sample) -> None:
    for step, (one, another) in enumerate(zip(ours.answers, other.answers, strict=True)):
        if one != another:
            raise AssertionError(f"{row.name}: at step {step} we answer {one} and the other side {another}")
    if None not in (row.tolerance, ours.work, other.work) and abs(ours.work - other.work) > row.tolerance:
        raise AssertionError(f"{row.name}: the sides did different work: {ours.work} against {other.work}")


def compare(row: Row, rounds: int = MIN_ROUNDS) -> Result:
    """Alternate the sides. The score is the median of the rounds' own scores, so a slow spell hits both sides."""
    ours, other = [], []
    for _ in range(max(rounds, row.least_rounds)):
        for side, samples in ((row.ours, ours), (row.other, other)):
            gc.collect()
            samples.append(side())
        _check_same_work(row, ours[-1], other[-1])
    scores = (row.goal.score(np.mean(a.costs), np.mean(b.costs)) for a, b in zip(ours, other, strict=True))
    return Result(Summary.of(ours), Summary.of(other), float(statistics.median(scores)))


def _compare_by_name(module: str, name: str, rounds: int) -> Result:
    return compare(next(row for row in import_module(module).ROWS if row.name == name), rounds)


def in_new_process(function: Callable[..., Value], *args: object) -> Value:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *args).result()


def _compare_in_new_process(module: str, row: Row, rounds: int) -> Result | None:
    """No row inherits another's heap, and two releases of one peer cannot share a process."""
    try:
        return in_new_process(_compare_by_name, module, row.name, rounds)
    except Exception:
        traceback.print_exc()
        return None


# The manual gets the first five. A table whose module names its `WORK` also publishes that column, under that name.
# The rows that it lists as `UNPUBLISHED` are only printed.
HEADER = ("Work", "Against", "radixlib", "Other", "Result", "Work done", "p50, p99", "Must, aim", "Meets")


def _cells(row: Row, result: Result | None) -> list[str]:
    goals = ", ".join(f"{bound:,g}" for bound in (row.goal.must, row.goal.aim) if bound is not None)
    if result is None:
        return [row.label, row.against, *[""] * 5, goals, "FAILED"]
    sides = (result.ours, result.other)
    costs = (f"{report.figure(side.mean)} {row.unit}" for side in sides)
    works = ", ".join(f"{round(side.work, 2):,.10g}" for side in sides if side.work is not None)
    spreads = "; ".join(filter(None, (side.spread for side in sides)))
    score = result.score
    return [row.label, row.against, *costs, row.goal.describe(score), works, spreads, goals, row.goal.verdict(score)]


def _run_table(module: str, rows: Sequence[Row], rounds: int, conditions: str) -> list[str]:
    """Print the rows as they finish, save the table if it is whole, and return the names of the rows that failed."""
    source = import_module(module)
    print(f"\n### {source.TITLE}\n")
    work = getattr(source, "WORK", None)
    header = [*HEADER[:5], work or HEADER[5], *HEADER[6:]]
    table, records, failed = report.LiveTable(header, unpublished=3 if work else 4), [], []
    for row in rows:
        result = _compare_in_new_process(module, row, rounds)
        table.add(_cells(row, result), is_published=row.name not in getattr(source, "UNPUBLISHED", ()))
        if result is None or row.goal.verdict(result.score) == "MISSED":
            failed.append(row.name)
        if result is not None:
            records.append({"name": row.name, "label": row.label, "against": row.against, **asdict(result)})
    if len(rows) == len(source.ROWS):
        stem = module.rpartition(".")[2]
        table.save(stem, conditions)
        report.save(f"{stem}.json", json.dumps(records, indent=1))
    return failed


def main(modules: Sequence[str], preamble: Sequence[str] = ()) -> int:
    """The command line over the `ROWS` of `modules`. Returns 1 if a row fails or misses its "must"."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", metavar="ROW", help="run only these rows; * and ? are wildcards")
    parser.add_argument("--rounds", type=int, default=MIN_ROUNDS, help="rounds of each side (default: %(default)s)")
    parser.add_argument("--list", action="store_true", help="name the rows and run none")
    options = parser.parse_args()
    if options.rounds < MIN_ROUNDS:
        parser.error(f"--rounds must be at least {MIN_ROUNDS}")

    tables = {module: getattr(import_module(module), "ROWS", ()) for module in modules}
    names = [row.name for rows in tables.values() for row in rows]
    chosen = set() if options.patterns else set(names)
    for pattern in options.patterns:
        if not (matches := fnmatch.filter(names, pattern)):
            parser.error(f"no row matches {pattern!r}; the rows are {', '.join(names)}")
        chosen.update(matches)
    if options.list:
        print(*(name for name in names if name in chosen), sep="\n")
        return 0

    conditions = f"{machine()}; median of at least {options.rounds} rounds."
    print(conditions, *preamble, sep="\n")
    failed = []
    for module, rows in tables.items():
        if selected := [row for row in rows if row.name in chosen]:
            failed += _run_table(module, selected, options.rounds, conditions)
    if failed:
        print(f"\nFailed, or missed the must: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0
