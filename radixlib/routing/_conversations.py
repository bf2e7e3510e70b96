"""What a `RouteQueue` learns of the conversations in its traffic, with or without session keys."""

from collections import OrderedDict, deque
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

MAX_TURNS = 100_000
# A conversation is taken to be over after a pause longer than this share of the recent pauses.
PAUSE_QUANTILE = 0.93
PAUSES = 1024
RENEW_EVERY = 32
# Holding requests back pays only where the turns that follow are held back with them, as an agent's are.
MOSTLY_CONTINUING = 0.75
RECENT_REQUESTS = 256

_MARKS_PER_OCTAVE = 8
_MARKS_TRIED = 2 * _MARKS_PER_OCTAVE  # a turn may be four times as long as the one before it
_SAMPLES = 32


@dataclass(slots=True)
class Turn:
    """The latest request of a conversation."""

    num_tokens: int
    sent_at: float


class Conversations:
    """Finds the turn that a request continues: the last one with its key, or else a shorter one that it starts with.

    A prompt is known by a sample of it up to a *mark*, one of a fixed series of lengths. That is cheap at any length,
    and forgives a client that rewrites the end of the last turn. A false match only blurs the statistics.
    """

    def __init__(self) -> None:
        self._turns: OrderedDict[int, Turn] = OrderedDict()
        self._pauses: deque[float] = deque(maxlen=PAUSES)
        self._continued = 0
        self._continuing_share = 0.0
        self.longest_pause = 0.0

    @property
    def are_most_of_the_traffic(self) -> bool:
        return self._continuing_share > MOSTLY_CONTINUING

    def add(self, prompt: Any, scope: Hashable, key: str | None, turn: Turn) -> Turn | None:
        """Remember a request that has just arrived, and return the turn before it."""
        if key is not None:
            name = hash((scope, key))
            before = self._turns.pop(name, None)
        else:
            name, before = self._by_prefix(prompt, scope, turn.num_tokens)
        self._turns[name] = turn
        if len(self._turns) > MAX_TURNS:
            self._turns.popitem(last=False)
        self._continuing_share += ((before is not None) - self._continuing_share) / RECENT_REQUESTS
        if before is not None:
            self._pauses.append(turn.sent_at - before.sent_at)
            self._continued += 1
            if self._continued % RENEW_EVERY == 0:
                self.longest_pause = sorted(self._pauses)[int(PAUSE_QUANTILE * len(self._pauses))]
        return before

    def _by_prefix(self, prompt: Any, scope: Hashable, num_tokens: int) -> tuple[int, Turn | None]:
        mark = _mark_within(len(prompt) * 7 // 8)
        own_name = name = _name_of(prompt, mark, scope)
        for _ in range(_MARKS_TRIED):
            before = self._turns.get(name)
            if before is not None and before.num_tokens < num_tokens:
                return own_name, self._turns.pop(name)
            mark = _mark_within(max(0, mark - 1))
            name = _name_of(prompt, mark, scope)
        return own_name, None


def _mark_within(length: int) -> int:
    dropped_bits = max(0, length.bit_length() - _MARKS_PER_OCTAVE.bit_length())
    return length >> dropped_bits << dropped_bits


def _name_of(prompt: Any, mark: int, scope: Hashable) -> int:
    parts = prompt[: mark : mark // _SAMPLES + 1], prompt[max(0, mark - _SAMPLES) : mark]
    return hash((scope, mark, *(part.tobytes() if isinstance(part, np.ndarray) else part for part in parts)))
