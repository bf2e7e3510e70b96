"""Replay a trace through the real cache and router, to size a cache or choose a policy without a GPU."""

from radixlib.replay.reader import read_trace
from radixlib.replay.trace import Trace
from radixlib.replay.workloads import generate_trace

__all__ = ["Trace", "generate_trace", "read_trace"]
