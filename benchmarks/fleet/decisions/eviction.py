"""`adaptive` beside LRU on the workers of a fleet, whose router does or does not follow their KV events."""

from collections.abc import Sequence

from benchmarks.fleet.decisions.runner import Case, Goal, Runner
from benchmarks.fleet.decisions.settings import Setting
from benchmarks.harness import report

SMALL_CHAT = Setting("chat", 1, 250_000)
SETTINGS = [
    SMALL_CHAT,
    Setting("chat", 1),
    Setting("synthetic", 1),
    Setting("agents", 0.7, 250_000),
    Setting("rag", 1, 100_000),
]
GOAL = 1.15  # times LRU's hit rate, on `SMALL_CHAT`


def compare(settings: Sequence[Setting], runner: Runner) -> tuple[str, list[Goal]]:
    columns = ["LRU", "`adaptive`", "LRU, events", "`adaptive`, events"]
    table = report.LiveTable(["Hit rate / first token (s)", *columns, "Gain in hits, with events"])
    goals = []
    for setting in settings:
        scores = runner.scores(
            [Case(setting, eviction=name, events=events) for events in (False, True) for name in ("lru", "adaptive")]
        )
        gain = scores[-1].hit_rate / scores[-2].hit_rate
        table.add([setting.name, *(f"{cell.hit_rate:.1%} / {cell.ttft_mean:.2f}" for cell in scores), f"{gain:.2f}x"])
        if setting == SMALL_CHAT:
            goals.append(Goal(f"{setting.name}: `adaptive`'s hit rate over LRU's", gain, GOAL, at_least=True))
    return str(table), goals
