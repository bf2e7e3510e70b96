"""Replay a trace through the real cache and router, to size a cache or a fleet without a GPU."""

from radixlib.replay.hardware import Hardware
from radixlib.replay.measures import SimulationResult
from radixlib.replay.planner import Plan, plan
from radixlib.replay.plots import plot
from radixlib.replay.reader import read_trace
from radixlib.replay.sessions import draw_sessions
from radixlib.replay.simulator import simulate
from radixlib.replay.sizing import CurvePoint, capacity_for, curve
from radixlib.replay.target import Target
from radixlib.replay.trace import Trace
from radixlib.replay.workloads import generate_trace

__all__ = [
    "CurvePoint",
    "Hardware",
    "Plan",
    "SimulationResult",
    "Target",
    "Trace",
    "capacity_for",
    "curve",
    "draw_sessions",
    "generate_trace",
    "plan",
    "plot",
    "read_trace",
    "simulate",
]
