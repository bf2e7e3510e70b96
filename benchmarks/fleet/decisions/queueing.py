"""`least_delay` without and with a `RouteQueue`: agents below and past their collapse, and chat and RAG."""

from collections.abc import Sequence

from benchmarks.fleet.decisions.runner import Case, Goal, Runner
from benchmarks.fleet.decisions.settings import Setting
from benchmarks.harness import report

HARMLESS = 1.04  # times the mean session without the queue
FIRST_TOKEN_GOAL = 1.05  # times that without the queue, for chat and RAG
CROWDED = Setting("agents", 1.4, 500_000)
# Where the agents' contexts outgrow the fleet, the queue must shorten their sessions to this.
GOALS = {
    CROWDED: 0.75,
    Setting("agents", 1.7, 500_000): 0.75,
    Setting("longer", 0.01, 500_000, workers=4, sessions=60): HARMLESS,
    Setting("longer", 0.03, 500_000, workers=4, sessions=60): 0.92,
    Setting("longer", 0.1, 500_000, workers=4, sessions=100): 0.88,
}
SETTINGS = [
    Setting("agents", 0.8, 500_000),
    Setting("agents", 1.1, 500_000),
    *GOALS,
    Setting("chat", 1.5),
    Setting("chat", 2.2),
    Setting("rag", 1.5, 500_000),
    Setting("rag", 2.2, 500_000),
]
VARIANTS = {"host tier of 1M": {"host_capacity": 1_000_000}, "4 routers": {"routers": 4}}  # of `CROWDED`
COLUMNS = {
    "Hit rate, %": lambda score: f"{100 * score.hit_rate:.0f}",
    "Mean first token, s": lambda score: report.figure(score.ttft_mean),
    "p99, s": lambda score: report.figure(score.ttft_p99),
    "Per token, ms": lambda score: report.figure(1000 * score.tpot_mean),
}


def compare(settings: Sequence[Setting], runner: Runner) -> tuple[str, list[Goal]]:
    table = report.LiveTable(["Without→with the queue", *COLUMNS, "Mean session"])
    rows = [(setting.name, Case(setting), GOALS.get(setting, HARMLESS)) for setting in settings]
    if CROWDED in settings:
        rows += [(f"{CROWDED.name}, {name}", Case(CROWDED, **more), HARMLESS) for name, more in VARIANTS.items()]
    goals = []
    for name, case, bound in rows:
        off, on = pair = runner.scores([case, case._replace(queue=True)])
        sessions = on.session_mean / off.session_mean
        table.add([name, *("→".join(map(show, pair)) for show in COLUMNS.values()), f"{sessions:.2f}x"])
        if case.setting.is_agents:
            goals.append(Goal(f"{name}: session over that without the queue", sessions, bound))
        else:
            ratio = on.ttft_mean / off.ttft_mean
            goals.append(Goal(f"{name}: first token over that without the queue", ratio, FIRST_TOKEN_GOAL))
    return f"{runner.method}\n\n{table}", goals
