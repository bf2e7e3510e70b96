"""Replay a trace through the real cache and router, to size a cache or choose a policy without a GPU."""

from radixlib.replay.hardware import Hardware
from radixlib.replay.measures import SimulationResult
from radixlib.replay.plots import plot
from radixlib.replay.reader import read_trace
from radixlib.replay.simulator import simulate
from radixlib.replay.sizing import CurvePoint, capacity_for, curve
from radixlib.replay.trace import Trace
from radixlib.replay.workloads import generate_trace

__all__ = [
    "CurvePoint",
    "Hardware",
    "SimulationResult",
    "Trace",
    "capacity_for",
    "curve",
    "generate_trace",
    "plot",
    "read_trace",
    "simulate",
]
