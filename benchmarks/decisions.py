"""Time to first token under each routing policy, on Mooncake's two traces in 16 settings.

Each worker has an LRU cache and prefills one request at a time at 10,000 uncached tokens a second; nothing is decoded.
Arrivals are sped up until round robin would keep the fleet 70% or 90% busy. The times are simulated, so they are the
same on every machine. Run it as `python -m benchmarks.decisions`; the options choose a part of the settings.
"""

import argparse
import itertools
import math
import sys
from collections.abc import Iterable, Sequence
from functools import cache
from statistics import geometric_mean
from typing import NamedTuple

from benchmarks import report
from benchmarks.workloads import TRACES
from radixlib.replay import Hardware, Trace, read_trace, simulate
from radixlib.replay.units import format_count, parse_count, parse_policy

# The workers are a prefill pool before a decode worker that takes no time. As regular workers they would be charged
# for decoding that never happens, which would handicap `kv_cost`.
PREFILL_ONLY = {
    "hardware": Hardware(prefill_rate=10_000, decode_rate=math.inf, transfer_rate=math.inf),
    "decode_workers": 1,
    "config": {"decode_policy": "round_robin"},
}
OURS = "least_delay"
MEAN_GOAL = 0.86  # seconds
RATIO_GOALS = {"cache_aware": 0.87, "load_balanced_cache_aware": 0.78, "kv_cost": 0.95}
P99_GOAL = 1.03  # times the best p99 among the others


class Setting(NamedTuple):
    trace: str
    workers: int
    capacity: int
    load: int  # in percent


class Score(NamedTuple):
    mean: float
    p50: float
    p99: float
    hit_rate: float

    @classmethod
    def average(cls, scores: Iterable["Score"]) -> "Score":
        return cls(*map(geometric_mean, zip(*scores, strict=True)))


@cache
def load_trace(name: str) -> Trace:
    return read_trace(TRACES / "mooncake" / f"{name}_trace.jsonl")


@cache
def round_robin_load(trace: str, workers: int, capacity: int) -> float:
    """At the trace's own pace. Round robin's hits do not depend on the pace, so its load is proportional to it."""
    fleet = {"workers": workers, "capacity": capacity, **PREFILL_ONLY}
    return simulate(load_trace(trace), policy="round_robin", **fleet).prefill_load


def speedup_of(setting: Setting) -> float:
    return setting.load / 100 / round_robin_load(setting.trace, setting.workers, setting.capacity)


def score(setting: Setting, policy: str, seeds: int) -> Score:
    results = (
        simulate(
            load_trace(setting.trace),
            policy=parse_policy(policy),
            workers=setting.workers,
            capacity=setting.capacity,
            speedup=speedup_of(setting),
            seed=seed,
            **PREFILL_ONLY,
        )
        for seed in range(seeds)
    )
    return Score.average(Score(run.ttft_mean, run.ttft_p50, run.ttft_p99, run.hit_rate) for run in results)


def goals(overall: dict[str, Score]) -> list[tuple[str, float, float]]:
    """Each goal's name, the figure measured, and the most that it may be."""
    ours = overall[OURS]
    return [
        ("mean, in seconds", ours.mean, MEAN_GOAL),
        *((f"mean over `{name}`'s", ours.mean / overall[name].mean, goal) for name, goal in RATIO_GOALS.items()),
        ("p99 over the best of theirs", ours.p99 / min(overall[name].p99 for name in RATIO_GOALS), P99_GOAL),
    ]


def parse_options(argv: Sequence[str] | None) -> tuple[argparse.Namespace, bool]:
    """The options, and whether they leave the benchmark whole."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    traces = ["conversation", "synthetic"]
    parser.add_argument("--traces", nargs="+", choices=traces, default=traces, help="which traces")
    parser.add_argument("--workers", nargs="+", type=parse_count, default=[8, 32], help="sizes of the fleet")
    parser.add_argument("--capacity", nargs="+", type=parse_count, default=[10**6, 3 * 10**6], help="per worker")
    parser.add_argument("--load", nargs="+", type=int, default=[70, 90], help="round robin's load, in percent")
    parser.add_argument("--policy", nargs="+", default=[OURS, *RATIO_GOALS], help="name, or name:option=value")
    parser.add_argument("--seeds", type=int, default=1, help="runs in each setting, for policies that draw at random")
    options = parser.parse_args(argv)
    if options.seeds < 1:
        parser.error("--seeds must be at least 1")
    if not (TRACES / "mooncake").is_dir():
        parser.error(f"Mooncake's traces are not in {TRACES / 'mooncake'}; set RADIXLIB_TRACES to that folder's parent")
    return options, options == parser.parse_args([])


def main(argv: Sequence[str] | None = None) -> int:
    options, whole = parse_options(argv)
    settings = map(Setting._make, itertools.product(options.traces, options.workers, options.capacity, options.load))
    scores: dict[str, list[Score]] = {policy: [] for policy in options.policy}

    header = ["Trace", "Workers", "Capacity", "Load", "Speed-up", *(f"`{policy}`" for policy in scores)]
    print(f"Mean (p99) time to first token, in seconds\n\n{report.table(header, [])}", flush=True)
    rows = []
    for setting in settings:
        cells = [setting.trace, str(setting.workers), format_count(setting.capacity), f"{setting.load}%"]
        cells.append(f"{speedup_of(setting):.2f}")
        for policy, column in scores.items():
            column.append(score(setting, policy, options.seeds))
            cells.append(f"{column[-1].mean:.3f} ({column[-1].p99:.2f})")
        rows.append(cells)
        print(report.table(header, rows).splitlines()[-1], flush=True)

    overall = {policy: Score.average(column) for policy, column in scores.items()}
    summary = report.table(
        [f"Geometric mean of {len(rows)} settings", "Mean (s)", "p50 (s)", "p99 (s)", "Hit rate"],
        (
            [f"`{policy}`", f"{mean:.3f}", f"{p50:.3f}", f"{p99:.2f}", f"{hit_rate:.1%}"]
            for policy, (mean, p50, p99, hit_rate) in overall.items()
        ),
    )
    print(f"\n{summary}")
    if not overall.keys() >= {OURS, *RATIO_GOALS}:
        return 0
    verdicts = [
        [name, f"{figure:.3f}", f"{most:g}", "yes" if figure <= most else "MISSED"]
        for name, figure, most in goals(overall)
    ]
    print(f"\n{report.table([f'`{OURS}`', 'Measured', 'At most', 'Meets'], verdicts)}")
    if not whole:
        print("\nThe goals are for the whole benchmark; on this part of it they are only a guide.")
        return 0
    report.save("decisions.md", f"{report.table(header, rows)}\n\n{summary}")
    return int(any(verdict[-1] == "MISSED" for verdict in verdicts))


if __name__ == "__main__":
    sys.exit(main())
