"""Time to the first token and per output token under each routing policy, on chat, agents and RAG."""

from collections.abc import Iterator, Sequence

from benchmarks.fleet.decisions.runner import OURS, Case, Goal, Runner, Score, average
from benchmarks.fleet.decisions.settings import Setting
from benchmarks.harness import report

TUNED = "kv_cost_tuned"
BASELINES = ["cache_aware", "load_balanced_cache_aware", "kv_cost", TUNED, "lmetric"]
# `kv_cost_tuned` takes the best of these in each setting.
WEIGHTED = ["kv_cost", *(f"kv_cost:prefill_load_scale={weight}" for weight in (4, 16, 64, 256, 1024))]
TPOT_GOAL = 1.05  # times the best of the baselines
LEVEL = 1.01  # times the best of the baselines' first tokens, in each setting
HEADINGS = {TUNED: "`kv_cost`, best weight", "lmetric": "LMetric"}
MIXED = "mixed speeds"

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


def group_of(setting: Setting) -> str:
    return MIXED if setting.kind == "mixed" else "chat" if setting.traffic == "synthetic" else setting.traffic


def heading(policy: str) -> str:
    return HEADINGS.get(policy, f"`{policy}`")


def scores_in(setting: Setting, policies: Sequence[str], runner: Runner) -> dict[str, Score]:
    cases = {
        policy: [Case(setting, spec) for spec in (WEIGHTED if policy == TUNED else [policy])] for policy in policies
    }
    runner.scores([case for choices in cases.values() for case in choices])  # together, to keep the cores busy
    return {policy: min(runner.scores(choices)) for policy, choices in cases.items()}


def goals_of(group: str, scores: dict[str, Score]) -> Iterator[Goal]:
    ours, others = scores[OURS], [scores[policy] for policy in BASELINES if policy in scores]
    if group != MIXED and others:
        yield Goal(f"{group}: first token over the best baseline's", ours.ttft_mean / min(others).ttft_mean, 1)
        best = min(other.tpot_mean for other in others)
        yield Goal(f"{group}: time per token over the best baseline's", ours.tpot_mean / best, TPOT_GOAL)


def compare(settings: Sequence[Setting], runner: Runner, policies: Sequence[str]) -> tuple[str, list[Goal]]:
    table = report.LiveTable(["First token (s) / per token (ms)", *map(heading, policies)])
    by_group: dict[str, list[dict[str, Score]]] = {}
    goals: list[Goal] = []
    for setting in settings:
        scores = scores_in(setting, policies, runner)
        by_group.setdefault(group_of(setting), []).append(scores)
        table.add([setting.name, *cells_of(scores)])
        if OURS in scores and (others := [scores[policy] for policy in BASELINES if policy in scores]):
            ratio = scores[OURS].ttft_mean / min(others).ttft_mean
            goals.append(Goal(f"{setting.name}: first token over the best baseline's", ratio, LEVEL))

    for group, rows in by_group.items():
        scores = {policy: average(row[policy] for row in rows) for policy in policies}
        table.add([f"**{group}, geometric mean**", *cells_of(scores)])
        goals += goals_of(group, scores) if OURS in policies else ()
    return f"{runner.method}\n\n{table}", goals


def cells_of(scores: dict[str, Score]) -> list[str]:
    return [f"{score.ttft_mean:.3f} / {1000 * score.tpot_mean:.1f}" for score in scores.values()]
