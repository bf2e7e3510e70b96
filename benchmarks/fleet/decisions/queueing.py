"""`least_delay` without and with a `RouteQueue`: agents below and past their collapse, and chat and RAG."""

from collections.abc import Iterator, Sequence

from benchmarks.fleet.decisions.runner import Case, Goal, Runner, Score
from benchmarks.fleet.decisions.settings import Setting
from benchmarks.harness import report

SETTINGS = [
    *(Setting("agents", pace, 500_000) for pace in (0.8, 1, 1.1, 1.2, 1.4, 1.7)),
    Setting("chat", 1.5),
    Setting("chat", 2.2),
    Setting("rag", 1.5, 500_000),
    Setting("rag", 2.2, 500_000),
]
# The point of collapse is the last pace at which, without the queue, the fleet keeps this much of its best hit rate.
HEALTHY = 0.9
WELL_PAST = 1.15  # times that pace
COLUMNS = {
    "Hit rate": lambda score: f"{score.hit_rate:.1%}",
    "Mean first token (s)": lambda score: report.figure(score.ttft_mean),
    "p99 (s)": lambda score: report.figure(score.ttft_p99),
    "Per token (ms)": lambda score: report.figure(1000 * score.tpot_mean),
    "Mean session (s)": lambda score: report.figure(score.session_mean),
}


def goals_of(pairs: dict[Setting, list[Score]]) -> Iterator[Goal]:
    hit_rates = {setting.pace: off.hit_rate for setting, (off, _) in pairs.items() if setting.traffic == "agents"}
    collapse = max((pace for pace, rate in hit_rates.items() if rate >= HEALTHY * max(hit_rates.values())), default=0)
    for setting, (off, on) in pairs.items():
        sessions = on.session_mean / off.session_mean
        if setting.traffic != "agents":
            yield Goal(f"{setting.name}: first token over that without the queue", on.ttft_mean / off.ttft_mean, 1.1)
        elif setting.pace <= collapse:
            yield Goal(f"{setting.name}, before the collapse: session over that without the queue", sessions, 1.05)
        elif setting.pace >= WELL_PAST * collapse:
            yield Goal(f"{setting.name}, past the collapse: session over that without the queue", sessions, 0.7)


def compare(settings: Sequence[Setting], runner: Runner) -> tuple[str, list[Goal]]:
    table = report.LiveTable(["Without → with the queue", *COLUMNS])
    pairs = {}
    for setting in settings:
        pair = pairs[setting] = runner.scores([Case(setting), Case(setting, queue=True)])
        table.add([setting.name, *(" → ".join(map(show, pair)) for show in COLUMNS.values())])
    return str(table), list(goals_of(pairs))
