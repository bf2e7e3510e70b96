"""What tables and plots call a result."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from radixlib.replay.measures import SimulationResult
from radixlib.replay.planner import Plan


class Setting(NamedTuple):
    """Something that can differ between the simulations of one report."""

    heading: str
    show: Callable[[SimulationResult], str]


def show_workers(result: SimulationResult) -> str:
    return f"{result.workers}+{result.decode_workers}" if result.decode_workers else str(result.workers)


WORKERS = Setting("workers", show_workers)
_SETTINGS = (
    WORKERS,
    Setting("capacity", lambda result: f"{result.capacity:,}"),
    Setting("host tier", lambda result: f"{result.host_capacity:,}"),
    Setting("eviction", lambda result: result.eviction),
    Setting("order", lambda result: result.order),
    Setting("routers", lambda result: str(result.routers)),
    Setting("speedup", lambda result: f"{result.speedup:g}"),
)


def varying_settings(results: Sequence[SimulationResult]) -> list[Setting]:
    return [setting for setting in _SETTINGS if len(set(map(setting.show, results))) > 1]


def plan_labels(plans: Sequence[Plan]) -> list[str]:
    """Each plan's policy, with whatever else tells it from the others."""
    settings = [setting for setting in varying_settings([plan.best for plan in plans]) if setting is not WORKERS]
    return [", ".join([plan.best.policy, *(f"{name} {show(plan.best)}" for name, show in settings)]) for plan in plans]


def count_workers(result: SimulationResult) -> str:
    if result.decode_workers:
        return f"{result.workers} prefill and {result.decode_workers} decode worker{'s' * (result.decode_workers != 1)}"
    return f"{result.workers} worker{'s' * (result.workers != 1)}"


def printable(text: str) -> str:
    """Users' text on one line, with control characters and undecodable bytes spelt out."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
