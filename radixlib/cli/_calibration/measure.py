"""The requests with which an engine is timed. They are at most 300, and none is longer than its context."""

import asyncio
import random
from collections.abc import Callable, Sequence
from statistics import mean, median

import numpy as np

from radixlib import RadixError
from radixlib.cli._calibration.fit import DecodeStep, Prefill
from radixlib.serve.timing import TimedEngine, Timing

ROUNDS = 5
BATCH_ROUNDS = 3
SHORTEST, LONGEST = 32, 2**16  # tokens of a prompt
ANSWER = 24
# Prompts stop growing, and batches are cut, at about this many seconds of prefill.
SECONDS = 6
MOST_REQUESTS, MOST_CONTEXT, FEW_REQUESTS = 32, 2**18, 8
SETTLING_SECONDS, IDLE_SECONDS = 5, 0.25
# Each is one token in the usual vocabularies.
WORDS = "time year way day man thing world life hand part child eye place work week case point home water room".split()  # noqa: SIM905


class Stopwatch:
    """`tell` gets a line for each figure."""

    def __init__(self, engine: TimedEngine, model: str, tell: Callable[[str], None]) -> None:
        self._engine, self._model, self._tell = engine, model, tell
        self._random, self._tokens_per_word = random.Random(), 1.0
        self._own_tokens = 0
        self._served_at_start: float | None = None  # prompt tokens, by the engine's own count
        self.prefills: list[Prefill] = []
        self.steps: list[DecodeStep] = []

    async def run(self, context: int, capacity: int) -> None:
        await self._check_idle()
        longest = int(0.9 * min(context, capacity)) - ANSWER
        if longest < 4 * SHORTEST:
            raise RadixError(f"a context of {min(context, capacity):,} tokens is too short to time")
        for words in SHORTEST // 2, min(longest // 8, 512):  # an engine's first requests are slow, too
            self._tokens_per_word = 1
            self._tokens_per_word = (await self._ask(words, ANSWER)).prompt_tokens / words
        await self._time_lone_requests(min(longest, LONGEST))
        await self._time_batches(longest, capacity)

    async def _time_lone_requests(self, longest: int) -> None:
        lengths = [length for power in range(20) if 1.5 * (length := SHORTEST << power) < longest]
        for length in [*lengths, longest]:
            timings = [await self._ask(length, ANSWER) for _ in range(ROUNDS)]
            await self._check_idle()
            tokens = mean(timing.prompt_tokens - timing.cached_tokens for timing in timings)
            seconds = typical([timing.token_times[0] - timing.sent for timing in timings])
            self.prefills.append(Prefill(tokens, seconds))
            step = self._note_step([[timing] for timing in timings])
            self._tell(f"A prompt of {tokens:,.0f} tokens: first token after {1000 * seconds:,.1f} ms, {step}")
            if seconds > SECONDS / 2:
                break

    async def _time_batches(self, longest: int, capacity: int) -> None:
        """Short contexts show what a request costs, and long ones what reading them does."""
        if not self.steps:
            raise RadixError("the engine's answers were too short to time; it must obey `ignore_eos`")
        most = min(self._engine.facts.slots or MOST_REQUESTS, MOST_REQUESTS)
        few, (tokens, seconds) = min(most, FEW_REQUESTS), zip(*self.prefills, strict=True)
        total = min(capacity // 2, MOST_CONTEXT, int(SECONDS * tokens[-1] / seconds[-1]))
        for count, length in dict.fromkeys([(few, SHORTEST), (most, SHORTEST), (few, min(total // few, longest // 2))]):
            # The first must still be decoding when the last has been prefilled.
            steps_meanwhile = int(count * np.interp(length, tokens, seconds) / self.steps[0].seconds)
            answer = min(ANSWER + steps_meanwhile, min(longest, capacity // count) - length)
            if count > 1 and length >= SHORTEST and answer >= ANSWER:
                rounds = [await self._ask_together(count, length, answer) for _ in range(BATCH_ROUNDS)]
                await self._check_idle()
                self._tell(f"{count} prompts of {length:,} tokens together: {self._note_step(rounds)}")

    def _note_step(self, rounds: Sequence[Sequence[Timing]]) -> str:
        if not (steps := list(filter(None, map(step_of, rounds)))):
            return "no time per token"
        self.steps.append(DecodeStep(*map(typical, zip(*steps, strict=True))))
        return f"{1000 * self.steps[-1].seconds:,.1f} ms a token"

    async def _ask_together(self, requests: int, length: int, answer: int) -> list[Timing]:
        return await asyncio.gather(*(self._ask(length, answer) for _ in range(requests)))

    async def _ask(self, length: int, answer: int) -> Timing:
        """Each prompt is new from its first words on, so that none is cached."""
        prompt = " ".join(self._random.choices(WORDS, k=max(round(length / self._tokens_per_word), 1)))
        timing = await self._engine.complete(self._model, prompt, answer)
        self._own_tokens += timing.prompt_tokens
        return timing

    async def _check_idle(self) -> None:
        """An engine's pages lag a little behind its work."""
        for _ in range(round(SETTLING_SECONDS / IDLE_SECONDS)):
            before = await self._engine.read_facts()
            await asyncio.sleep(IDLE_SECONDS)
            facts = await self._engine.read_facts()
            if not (before.open_requests or facts.open_requests) and facts.progress == before.progress:
                others = (facts.tokens_served or 0) - self._own_tokens
                self._served_at_start = others if self._served_at_start is None else self._served_at_start
                if others <= self._served_at_start:
                    return
                break
        raise RadixError("the engine is busy with other work, which would spoil the times, so nothing is written")


def step_of(timings: Sequence[Timing]) -> DecodeStep | None:
    """From the stretch in which no prompt is being computed, and no answer ends."""
    start = max(timing.token_times[0] for timing in timings)
    running = [timing for timing in timings if timing.token_times[-1] > start]
    end = min((timing.token_times[-1] for timing in running), default=start)
    seconds, context = [], 0.0
    for timing in running:
        inside = [place for place, time in enumerate(timing.token_times) if start <= time <= end][1:]
        if len(inside) < ANSWER // 4:
            return None
        tokens_per_event = timing.output_tokens / len(timing.token_times)
        span = timing.token_times[inside[-1]] - timing.token_times[inside[0]]
        seconds.append(span / (len(inside) - 1) / tokens_per_event)
        context += timing.prompt_tokens + mean(inside) * tokens_per_event
    return DecodeStep(len(running), context, mean(seconds)) if seconds and mean(seconds) > 0 else None


def typical(values: Sequence[float]) -> float:
    """The mean, without any value that a hiccup has put far from the rest."""
    middle = median(values)
    return mean([value for value in values if abs(value - middle) <= 0.2 * middle] or [middle])
