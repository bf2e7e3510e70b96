"""Time to first token and per output token under each routing policy, on chat, agents and RAG.

The workers are the preset llama-70b-h100x4 with LRU caches, and each turn waits for the answer before it. The times are
simulated, so they are the same on every machine. Run it as `python -m benchmarks.decisions`; the options choose a part.
"""

import argparse
import sys
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from fnmatch import fnmatch
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple
from unittest.mock import patch

from benchmarks import report, traffic
from benchmarks.baselines import LMetric, router_of
from benchmarks.workloads import TRACES
from radixlib.replay import SimulationResult, simulate
from radixlib.replay.units import format_count, parse_policy

HARDWARE = "llama-70b-h100x4"
OURS, TUNED, EARLIER = "least_delay", "kv_cost_tuned", "earlier"
BASELINES = ["cache_aware", "load_balanced_cache_aware", "kv_cost", TUNED, "lmetric"]
PREFILL_WEIGHTS = (1, 4, 16, 64, 256, 1024)  # `kv_cost_tuned` takes the best of these in each setting
PACE_STEP = 0.02  # a busy fleet is chaotic, so each figure is the mean of runs whose paces are this far apart
TPOT_GOAL = 1.05  # times the best of the baselines
HEADINGS = {TUNED: "`kv_cost`, best weight", "lmetric": "LMetric", EARLIER: "Earlier `least_delay`"}


class Setting(NamedTuple):
    traffic: str
    pace: float
    capacity: int = 1_000_000
    workers: int = 8
    kind: str = ""  # "mixed": every other worker has half the speed; "split": half as many again only decode

    @property
    def name(self) -> str:
        parts = [self.traffic, self.kind, f"{self.workers}x{format_count(self.capacity)}", f"x{self.pace:g}"]
        return "-".join(filter(None, parts))

    @property
    def group(self) -> str:
        return "mixed speeds" if self.kind == "mixed" else "chat" if self.traffic == "synthetic" else self.traffic


SETTINGS = [
    Setting("chat", 1.5),
    Setting("chat", 2.2),
    Setting("chat", 8, workers=32),
    Setting("chat", 2, kind="split"),
    Setting("synthetic", 1.6),
    Setting("agents", 2.2),
    Setting("agents", 1, 500_000),  # their contexts nearly fill the fleet
    Setting("agents", 1.4, 500_000),  # they outgrow it
    Setting("rag", 1.5, 500_000),
    Setting("rag", 2.2, 500_000),
    Setting("chat", 1.3, kind="mixed"),
    Setting("agents", 1.3, kind="mixed"),
    Setting("rag", 1.3, 500_000, kind="mixed"),
]


class Score(NamedTuple):
    ttft_mean: float
    ttft_p99: float
    tpot_mean: float
    hit_rate: float
    session_mean: float

    @classmethod
    def average(cls, runs: Iterable["Score | SimulationResult"]) -> "Score":
        runs = list(runs)
        return cls(*(geometric_mean(getattr(run, name) for run in runs) for name in cls._fields))


def run(setting: Setting, *, seed: int = 0, pace: float = 1, share: float = 1, **options: Any) -> SimulationResult:
    """One simulation, of the first `share` of the traffic. `options` are those of `simulate`."""
    if setting.traffic == "agents":
        trace, speedup = traffic.agents(setting.pace * pace, round(share * traffic.AGENT_RUNS), seed), 1.0
    else:
        trace, speedup = getattr(traffic, setting.traffic)(), setting.pace * pace
        trace = trace if share == 1 else trace[: round(share * len(trace))]
    speeds = (1, 0.5) if setting.kind == "mixed" else (1,)
    workers = [{"url": f"http://{speed}", "metadata": {"simulated_speed": speed}} for speed in speeds]
    return simulate(
        trace,
        config={"workers": workers},
        hardware=HARDWARE,
        workers=setting.workers,
        decode_workers=setting.workers // 2 if setting.kind == "split" else 0,
        capacity=setting.capacity,
        speedup=speedup,
        closed_loop=setting.traffic != "rag",  # its only sessions are batch jobs, which wait for nothing
        seed=seed,
        **options,
    )


def measure(setting: Setting, options: argparse.Namespace, **more: Any) -> Score:
    paces = [1 + PACE_STEP * (number - (options.runs - 1) / 2) for number in range(options.runs)]
    return Score.average(run(setting, seed=n, pace=pace, share=options.share, **more) for n, pace in enumerate(paces))


def score(setting: Setting, policy: str, options: argparse.Namespace) -> Score:
    if policy == TUNED:
        return min(score(setting, f"kv_cost:prefill_load_scale={weight}", options) for weight in PREFILL_WEIGHTS)
    spec = LMetric() if policy == "lmetric" else OURS if policy == EARLIER else parse_policy(policy)
    with patch("radixlib.replay._simulation.fleet.Router", options.earlier) if policy == EARLIER else nullcontext():
        return measure(setting, options, policy=spec)


def heading(policy: str) -> str:
    return HEADINGS.get(policy, f"`{policy}`")


def goals(groups: dict[str, dict[str, Score]]) -> Iterable[tuple[str, float, float]]:
    """Each goal's name, the figure measured, and the most that it may be."""
    for group, scores in groups.items():
        ours, others = scores[OURS], [scores[policy] for policy in BASELINES if policy in scores]
        if group != "mixed speeds" and others:
            yield f"{group}: first token over the best baseline's", ours.ttft_mean / min(others).ttft_mean, 1
            best = min(other.tpot_mean for other in others)
            yield f"{group}: time per token over the best baseline's", ours.tpot_mean / best, TPOT_GOAL
        elif group == "mixed speeds" and EARLIER in scores:
            yield f"{group}: first token over the earlier rule's", ours.ttft_mean / scores[EARLIER].ttft_mean, 1


def parse_options(argv: Sequence[str] | None) -> tuple[argparse.Namespace, bool]:
    """The options, and whether they leave the benchmark whole."""
    names = f"The settings are {', '.join(setting.name for setting in SETTINGS)}."
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=names, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--settings", nargs="+", default=["*"], help="names with wildcards, such as 'rag-*' '*mixed*'")
    parser.add_argument("--policy", nargs="+", default=[OURS, *BASELINES], help="name, or name:option=value")
    parser.add_argument("--runs", type=int, default=3, help="in each setting, at paces 2%% apart")
    parser.add_argument("--share", type=float, default=1, help="of each trace, from its start")
    parser.add_argument("--earlier", type=Path, help="a built checkout, whose least_delay becomes one more column")
    options = parser.parse_args(argv)
    whole = vars(options) | {"earlier": None} == vars(parser.parse_args([]))
    options.settings = [row for row in SETTINGS if any(fnmatch(row.name, pattern) for pattern in options.settings)]
    if options.runs < 1 or not 0 < options.share <= 1 or not options.settings:
        parser.error(f"--runs must be at least 1, --share above 0 and at most 1, and --settings must match. {names}")
    if not (TRACES / "mooncake").is_dir() or not (TRACES / "agent-sessions").is_dir():
        parser.error(f"mooncake/ and agent-sessions/ are not both in {TRACES}; set RADIXLIB_TRACES to their parent")
    if options.earlier:
        options.earlier, options.policy = router_of(options.earlier), [*options.policy, EARLIER]
    return options, whole


def main(argv: Sequence[str] | None = None) -> int:
    options, whole = parse_options(argv)
    header, rows = ["Setting", *map(heading, options.policy)], []
    print(f"Mean seconds to the first token / ms per output token\n\n{report.table(header, [])}", flush=True)
    by_group: dict[str, list[dict[str, Score]]] = {}
    for setting in options.settings:
        scores = {policy: score(setting, policy, options) for policy in options.policy}
        by_group.setdefault(setting.group, []).append(scores)
        rows.append(
            [setting.name, *(f"{cell.ttft_mean:.3f} / {1000 * cell.tpot_mean:.1f}" for cell in scores.values())]
        )
        print(report.table(header, rows).splitlines()[-1], flush=True)

    groups = {
        group: {policy: Score.average(scores[policy] for scores in settings) for policy in options.policy}
        for group, settings in by_group.items()
    }
    summary = report.table(
        ["Geometric means", "Policy", "First token (s)", "p99 (s)", "Per token (ms)", "Hit rate"],
        (
            [group, heading(policy), f"{mean:.3f}", f"{p99:.2f}", f"{1000 * tpot:.1f}", f"{hit_rate:.1%}"]
            for group, scores in groups.items()
            for policy, (mean, p99, tpot, hit_rate, _) in scores.items()
        ),
    )
    print(f"\n{summary}")
    verdicts = [
        [name, f"{figure:.3f}", f"{most:g}", "yes" if figure <= most else "MISSED"]
        for name, figure, most in (goals(groups) if OURS in options.policy else ())
    ]
    if verdicts:
        print(f"\n{report.table([f'`{OURS}`', 'Measured', 'At most', 'Meets'], verdicts)}")
    if not whole:
        print("\nThe goals are for the whole benchmark; on this part of it they are only a guide.")
        return 0
    report.save("decisions.md", f"{report.table(header, rows)}\n\n{summary}")
    return int(any(verdict[-1] == "MISSED" for verdict in verdicts))


if __name__ == "__main__":
    sys.exit(main())
