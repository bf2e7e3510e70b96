"""`adaptive` beside LRU on the workers of a fleet, whose router does or does not follow their KV events."""

from collections.abc import Sequence

from benchmarks.fleet.decisions.runner import Case, Goal, Runner
from benchmarks.fleet.decisions.settings import PRESET_CAPACITY, Setting
from benchmarks.harness import report

SMALL_CHAT = Setting("chat", 1, 250_000)
PRESET_CHAT = Setting("chat", 1, PRESET_CAPACITY)
SETTINGS = [
    SMALL_CHAT,
    PRESET_CHAT,
    Setting("chat", 1),
    Setting("synthetic", 1),
    Setting("agents", 0.7, 250_000),
    Setting("rag", 1, 100_000),
]
GOAL = 1.15  # times LRU's hit rate, on `SMALL_CHAT`
PRESET_GOAL = 1.08  # times that of plain LRU, on `PRESET_CHAT`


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
        if setting == PRESET_CHAT:
            plain, ours, name = scores[0], scores[-1], f"{setting.name}: `adaptive` with events over plain LRU"
            goals.append(Goal(f"{name}, hit rate", ours.hit_rate / plain.hit_rate, PRESET_GOAL, at_least=True))
            goals.append(Goal(f"{name}, first token", ours.ttft_mean / plain.ttft_mean, 1))
    return f"{runner.method}\n\n{table}", goals
