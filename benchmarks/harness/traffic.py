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
AGENTS, LONGER_AGENTS = "agent-sessions", "more-agent-sessions"


@cache
def chat(seed: int = 0) -> Trace:
    """Mooncake's conversation trace, with the requests of each time stamp spread, in order, up to the next one."""
    trace = read_trace(TRACES / "mooncake" / "conversation_trace.jsonl")
    times = np.sort(trace.times + np.random.default_rng(seed).uniform(0, TICK, len(trace)))
    return replace(trace, times=times - times[0])


@cache
def synthetic() -> Trace:
    return read_trace(TRACES / "mooncake" / "synthetic_trace.jsonl")


@cache
def rag(seed: int = 0) -> Trace:
    return generate_trace("rag", seed=seed)


@cache
def recorded_sessions(folder: str) -> Trace:
    return read_trace(TRACES / folder)


@cache
def session_starts(folder: str) -> Trace:
    """The start of each recorded coding session, without its long breaks."""
    trace = recorded_sessions(folder)
    turns = turns_of(trace)
    starts = [np.flatnonzero(turns.conversations == first)[:AGENT_TURNS] for first in np.unique(turns.conversations)]
    trace = replace(trace, _think_times=np.minimum(turns.think_times, AGENT_PAUSE))
    return trace._take(np.sort(np.concatenate(starts)))


@lru_cache(maxsize=3)
def agents(pace: float, runs: int = AGENT_RUNS, seed: int = 0, folder: str = AGENTS) -> Trace:
    """For a closed loop. A faster pace starts more runs in a second, and leaves their pauses as they are."""
    return draw_sessions(session_starts(folder), runs, pace * AGENT_RATE, seed=seed)


@lru_cache(maxsize=3)
def whole_sessions(rate: float, sessions: int, seed: int = 0) -> Trace:
    """The longer agents as they were recorded, of which `rate` start in a second."""
    return draw_sessions(recorded_sessions(LONGER_AGENTS), sessions, rate, seed=seed)
