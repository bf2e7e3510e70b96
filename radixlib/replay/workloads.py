"""Generated workloads, for when no trace is at hand.

Each arrives at a rate that keeps eight default workers busy, but not overloaded, under round robin.
"""

import difflib
import heapq
import itertools
import math
import random
from collections.abc import Callable, Iterator
from typing import NamedTuple

from radixlib import ConfigError
from radixlib._core.arguments import check_int
from radixlib.replay._reading.builder import TraceBuilder
from radixlib.replay.trace import Trace

BLOCK_SIZE = 64
MAX_REQUESTS = 100_000
_DECODE_RATE = 25  # tokens a second, for which a pause leaves time


class _Prompt(NamedTuple):
    """The ids of a prompt's whole blocks, and its length in tokens."""

    ids: tuple[int, ...] = ()
    length: int = 0


class _Turn(NamedTuple):
    pause: float  # seconds since the session's previous request
    prompt: _Prompt
    answer: int
    think_time: float = math.nan  # the part of the pause that follows the previous answer


_Session = Iterator[_Turn]


class _Author:
    """Writes prompts out of blocks that nobody has used before."""

    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self._new_ids = itertools.count()

    def length(self, median: int, spread: float) -> int:
        """A log-normal number of tokens, at most ten times the median."""
        return min(math.ceil(median * self.random.lognormvariate(0, spread)), 10 * median)

    def extend(self, prompt: _Prompt, tokens: int) -> _Prompt:
        length = prompt.length + tokens
        return _Prompt((*prompt.ids, *itertools.islice(self._new_ids, length // BLOCK_SIZE - len(prompt.ids))), length)

    def popular(self, prompts: list[_Prompt]) -> Callable[[], _Prompt]:
        """Draws from `prompts` by Zipf's law."""
        weights = list(itertools.accumulate(1 / rank for rank in range(1, len(prompts) + 1)))
        return lambda: self.random.choices(prompts, cum_weights=weights)[0]


def _chat(author: _Author) -> Iterator[tuple[float, _Session]]:
    """Conversations under a few system prompts. Some open with a document, and each turn repeats the history."""
    system_prompt = author.popular([author.extend(_Prompt(), author.length(800, 0.5)) for _ in range(12)])

    def conversation() -> _Session:
        prompt, pause, think_time = system_prompt(), 0.0, 0.0
        if author.random.random() < 0.4:
            prompt = author.extend(prompt, author.length(8000, 0.6))
        for turn in range(40):
            prompt = author.extend(prompt, author.length(150, 1.0))
            answer = author.length(250, 0.6)
            yield _Turn(pause, prompt, answer, think_time)
            if author.random.random() < (0.15 if turn else 0.35):
                return
            prompt, think_time = author.extend(prompt, answer), author.random.lognormvariate(2.8, 0.8)
            pause = answer / _DECODE_RATE + think_time

    while True:
        yield author.random.expovariate(2.4), conversation()


def _rag(author: _Author) -> Iterator[tuple[float, _Session]]:
    """Questions about documents of unequal popularity, and batch jobs that scan documents which never come back."""
    instructions = author.extend(_Prompt(), 600)
    document = author.popular([author.extend(instructions, author.length(6000, 0.5)) for _ in range(600)])

    def question() -> _Session:
        yield _Turn(0, author.extend(document(), author.length(80, 0.6)), author.length(150, 0.6))

    def scan() -> _Session:
        for _ in range(300):
            yield _Turn(0.25, author.extend(instructions, author.length(6000, 0.5)), author.length(60, 0.4))

    for number in itertools.count(1):
        yield author.random.expovariate(8), scan() if number % 1000 == 500 else question()


def _agents(author: _Author) -> Iterator[tuple[float, _Session]]:
    """Agents that call tools in a loop: a long common preamble, quick turns, and a summary when the context fills."""
    harness = author.popular([author.extend(_Prompt(), author.length(9000, 0.3)) for _ in range(3)])

    def task() -> _Session:
        prompt = start = author.extend(harness(), author.length(1500, 0.7))
        pause = think_time = 0.0
        for _ in range(author.length(25, 0.7)):
            answer = author.length(150, 0.8)
            yield _Turn(pause, prompt, answer, think_time)
            prompt = author.extend(prompt, answer + author.length(700, 1.1))
            if prompt.length > 100_000:
                prompt = author.extend(start, author.length(3000, 0.3))
            waits_for_user = author.random.random() < 0.08
            think_time = author.random.lognormvariate(4.5 if waits_for_user else 0.7, 0.8)
            pause = answer / _DECODE_RATE + think_time

    while True:
        yield author.random.expovariate(0.17), task()


WORKLOADS = {"chat": _chat, "rag": _rag, "agents": _agents}


def generate_trace(workload: str = "chat", *, requests: int = 6000, seed: int = 0) -> Trace:
    """A trace of `"chat"` (multi-turn), `"rag"` (popular documents, with scans) or `"agents"` (tool loops).

    The same arguments give the same trace, and a longer trace starts with the shorter one.
    """
    if not isinstance(workload, str):
        raise TypeError(f"workload must be a str, not {workload!r}")
    if (name := workload.lower()) not in WORKLOADS:
        hint = next((f"; did you mean {nearest!r}?" for nearest in difflib.get_close_matches(name, WORKLOADS)), ".")
        raise ConfigError(f"unknown workload {workload!r}{hint} Known: {', '.join(WORKLOADS)}")
    requests = check_int(requests, "requests", 1, MAX_REQUESTS)
    sessions = WORKLOADS[name](_Author(check_int(seed, "seed")))

    builder = TraceBuilder()
    due: list[tuple[float, int, _Turn, _Session]] = []
    numbers = itertools.count(1)

    def schedule(number: int, session: _Session, now: float) -> None:
        for turn in itertools.islice(session, 1):
            heapq.heappush(due, (now + turn.pause, number, turn, session))

    latest_start = 0.0
    while len(builder) < requests:
        if due and due[0][0] <= latest_start:
            time, number, (_, prompt, answer, think_time), session = heapq.heappop(due)
            builder.add(time, prompt.length, answer, prompt.ids, session=number, think_time=think_time)
            schedule(number, session, time)
        else:
            gap, session = next(sessions)
            latest_start += gap
            schedule(next(numbers), session, latest_start)
    return builder.finish(name, "generated", BLOCK_SIZE)
