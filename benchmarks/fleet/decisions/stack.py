"""The most traffic that one fleet carries within a target, with each of our parts switched on in turn."""

from collections.abc import Callable, Sequence
from functools import partial
from statistics import mean, stdev

from benchmarks.fleet.decisions.runner import Case, Goal, Runner, simulate_case
from benchmarks.fleet.decisions.settings import PRESET_CAPACITY, Setting
from benchmarks.harness import report
from radixlib.replay import Target

TARGET, WITHIN_TARGET = Target(ttft=3, tpot=0.06), 0.9
SESSION_GROWTH = 1.25  # for agents, over their sessions on an idle fleet; else a queue could starve the last tenth
IDLE = 0.01  # of a setting's pace
STEP, HALVINGS = 1.1, 3  # the search ends within 1.2%
LEVEL = 0.98

# Each search begins at the pace that the one before it found, and the first at these.
SETTINGS = [
    Setting("chat", 1, PRESET_CAPACITY),
    Setting("rag", 2, PRESET_CAPACITY),
    Setting("agents", 1, PRESET_CAPACITY),
    Setting("longer", 0.1, PRESET_CAPACITY),
]
HEADINGS = {"chat": "Chat", "rag": "RAG", "agents": "Agents", "longer": "Longer agents"}
OTHERS = {
    "`cache_aware`": {"policy": "cache_aware"},
    "LMetric": {"policy": "lmetric"},
    "`kv_cost` with events, weight 16": {"policy": "kv_cost:prefill_load_scale=16", "events": True},
    "The same, weight 256": {"policy": "kv_cost:prefill_load_scale=256", "events": True},
}
WHOLE = "And the queue"
PARTS = {
    "`least_delay`": {},
    "With events and `adaptive`": {"events": True, "eviction": "adaptive"},
    "And least work first": {"events": True, "eviction": "adaptive", "order": "least_work"},
    WHOLE: {"events": True, "eviction": "adaptive", "order": "least_work", "queue": True},
}
ROOMY = "All that, with twice the cache"


def highest_pace(is_carried: Callable[[float], bool], start: float) -> float:
    low = high = start
    if is_carried(start):
        while is_carried(high := low * STEP):
            low = high
    else:
        while not is_carried(low := high / STEP):
            high = low
            if low < IDLE * start:
                raise RuntimeError("even an idle fleet misses the target")
    for _ in range(HALVINGS):
        middle = (low * high) ** 0.5
        low, high = (middle, high) if is_carried(middle) else (low, middle)
    return low


def paces_carried(trial: tuple[Setting, int], share: float) -> dict[str, float]:
    """By each stack, in one run, as multiples of the setting's pace."""
    setting, seed = trial
    simulate = partial(simulate_case, seed=seed, share=share, target=TARGET)
    longest_session = SESSION_GROWTH * simulate(Case(setting), pace=IDLE).session_mean

    def is_carried(case: Case, pace: float) -> bool:
        result = simulate(case, pace=pace)
        is_too_slow = setting.is_agents and result.session_mean > longest_session
        return result.within_target >= WITHIN_TARGET and not is_too_slow

    cases = {name: Case(setting, **options) for name, options in (OTHERS | PARTS).items()}
    cases[ROOMY] = Case(setting._replace(capacity=2 * setting.capacity), **PARTS[WHOLE])
    paces, pace = {}, 1.0
    for name, case in cases.items():
        paces[name] = pace = highest_pace(partial(is_carried, case), pace)
    return paces


def over_best_other(runs: Sequence[dict[str, float]]) -> dict[str, list[float]]:
    """Each run is compared with the same run of the rule that is best on average."""
    best = max(OTHERS, key=lambda name: mean(paces[name] for paces in runs))
    return {name: [paces[name] / paces[best] for paces in runs] for name in runs[0]}


def cell_of(ratios: Sequence[float]) -> str:
    return f"{mean(ratios):.2f}" + (f"±{stdev(ratios):.2f}" if len(set(ratios)) > 1 else "")


def compare(settings: Sequence[Setting], runner: Runner) -> tuple[str, list[Goal]]:
    trials = [(setting, seed) for setting in settings for seed in range(runner.runs)]
    found = dict(zip(trials, runner.pool.map(partial(paces_carried, share=runner.share), trials), strict=True))
    runs = {setting: [found[setting, seed] for seed in range(runner.runs)] for setting in settings}
    ratios = {setting: over_best_other(runs[setting]) for setting in settings}

    table = report.LiveTable(["Traffic, over the best other rule's", *(HEADINGS[row.traffic] for row in settings)])
    for name in [*OTHERS, *PARTS, ROOMY]:
        table.add([name, *(cell_of(ratios[setting][name]) for setting in settings)])
    paces = (setting.pace * mean(run[WHOLE] for run in runs[setting]) for setting in settings)
    table.add(["The pace with all parts", *(f"x{pace:.2f}" for pace in paces)])
    goals = [
        Goal(f"{row.traffic}: the whole stack over the best other rule", mean(ratios[row][WHOLE]), LEVEL, at_least=True)
        for row in settings
    ]
    return f"Each figure is the mean of {runner.runs} runs, with their standard deviation.\n\n{table}", goals
