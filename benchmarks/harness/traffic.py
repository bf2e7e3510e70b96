"""The traffic of the benchmarks that simulate a fleet."""

from dataclasses import replace
from functools import cache, lru_cache

import numpy as np

from benchmarks.harness.workloads import TRACES
from radixlib.replay import Trace, draw_sessions, generate_trace, read_trace
from radixlib.replay._common.turns import turns_of

TICK = 3  # seconds to which the conversation trace rounds its times
AGENT_RUNS, AGENT_TURNS, AGENT_PAUSE = 300, 60, 300  # the last two at most, in requests and seconds
AGENT_RATE = 1 / 12  # runs that start in a second


@cache
def chat() -> Trace:
    """Mooncake's conversation trace, with the requests of each time stamp spread, in order, up to the next one."""
    trace = read_trace(TRACES / "mooncake" / "conversation_trace.jsonl")
    times = np.sort(trace.times + np.random.default_rng(0).uniform(0, TICK, len(trace)))
    return replace(trace, times=times - times[0])


@cache
def synthetic() -> Trace:
    return read_trace(TRACES / "mooncake" / "synthetic_trace.jsonl")


@cache
def rag() -> Trace:
    return generate_trace("rag")


@cache
def agent_files() -> Trace:
    """The start of each recorded coding session, without its long breaks."""
    trace = read_trace(TRACES / "agent-sessions")
    turns = turns_of(trace)
    starts = [np.flatnonzero(turns.conversations == first)[:AGENT_TURNS] for first in np.unique(turns.conversations)]
    trace = replace(trace, _think_times=np.minimum(turns.think_times, AGENT_PAUSE))
    return trace._take(np.sort(np.concatenate(starts)))


@lru_cache(maxsize=3)
def agents(pace: float, runs: int = AGENT_RUNS, seed: int = 0) -> Trace:
    """For a closed loop. A faster pace starts more runs in a second, and leaves their pauses as they are."""
    return draw_sessions(agent_files(), runs, pace * AGENT_RATE, seed=seed)
