"""What a `RouteQueue` learns of the conversations in its traffic, with or without session keys."""

import math
from collections import OrderedDict, deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

MAX_REMEMBERED = 100_000
MAX_NAMESAKES = 16
RECENT_REQUESTS = 256
# A conversation is taken to be over after a pause longer than this share of the recent pauses.
PAUSE_QUANTILE = 0.93
PAUSES = 1024
RENEW_EVERY = 32

_MARKS_PER_OCTAVE = 8
_MARKS_TRIED = 2 * _MARKS_PER_OCTAVE  # a turn may be four times as long as the one before it
_SAMPLES = 32
_TEMPLATE_END = 16  # a chat template may end a prompt with this many symbols that the next turn lacks


@dataclass(slots=True, eq=False)
class Turn:
    """The latest request of a conversation."""

    num_tokens: int
    sent_at: float
    started_at: float
    is_admitted: bool = False
    name: int = 0
    length: int = 0  # in the prompt's own symbols
    ending: int = 0  # a hash of the last of those


@dataclass(slots=True)
class _Namesakes:
    turns: list[Turn] = field(default_factory=list)
    is_shared: bool = False  # several conversations begin like this, as behind a long system prompt

    def take_start_of(self, prompt: Any) -> Turn | None:
        for turn in self.turns:
            if turn.length <= len(prompt) and (not self.is_shared or turn.ending == _ending_of(prompt, turn.length)):
                self.turns.remove(turn)
                return turn
        return None


class Conversations:
    """Finds the turn that a request continues: the last one with its key, or else an earlier one that it starts with.

    A prompt is named by a sample of it up to a *mark*, one of a fixed series of lengths. That is cheap at any length,
    and forgives a client that rewrites the end of the last turn. Where conversations share a name, the end must match.
    """

    def __init__(self) -> None:
        self._named: OrderedDict[int, _Namesakes] = OrderedDict()
        self._pauses: deque[float] = deque(maxlen=PAUSES)
        self._continued = 0
        self.continuing_share = 0.0
        self.longest_pause = math.inf
        self.typical_tokens = 0.0
        """The mean length of the recent requests that continued a conversation."""

    def take_previous(self, turn: Turn, prompt: Any, scope: Hashable, key: str | None) -> Turn | None:
        """Name a request that has just arrived, and return the turn before it, which is then forgotten."""
        if key is not None:
            turn.name = hash((scope, key))
            namesakes = self._named.pop(turn.name, None)
            before = namesakes.turns[-1] if namesakes else None
        else:
            before = self._by_prefix(turn, prompt, scope)
        self.continuing_share += ((before is not None) - self.continuing_share) / RECENT_REQUESTS
        if before is not None:
            self._pauses.append(turn.sent_at - before.sent_at)
            self._continued += 1
            self.typical_tokens += (turn.num_tokens - self.typical_tokens) / min(self._continued, PAUSES)
            if self._continued % RENEW_EVERY == 0:
                self.longest_pause = sorted(self._pauses)[int(PAUSE_QUANTILE * len(self._pauses))]
        return before

    def remember(self, turn: Turn) -> None:
        namesakes = self._named.setdefault(turn.name, _Namesakes())
        namesakes.is_shared |= bool(namesakes.turns)
        namesakes.turns = [*namesakes.turns[1 - MAX_NAMESAKES :], turn]
        self._named.move_to_end(turn.name)
        if len(self._named) > MAX_REMEMBERED:
            self._named.popitem(last=False)

    def _by_prefix(self, turn: Turn, prompt: Any, scope: Hashable) -> Turn | None:
        mark = _mark_within(len(prompt) * 7 // 8)
        turn.name = name = _name_of(prompt, mark, scope)
        turn.length, turn.ending = len(prompt), _ending_of(prompt, len(prompt))
        for _ in range(_MARKS_TRIED):
            if (namesakes := self._named.get(name)) and (before := namesakes.take_start_of(prompt)):
                if not namesakes.is_shared:
                    del self._named[name]
                return before
            mark = _mark_within(max(0, mark - 1))
            name = _name_of(prompt, mark, scope)
        return None


def _mark_within(length: int) -> int:
    dropped_bits = max(0, length.bit_length() - _MARKS_PER_OCTAVE.bit_length())
    return length >> dropped_bits << dropped_bits


def _name_of(prompt: Any, mark: int, scope: Hashable) -> int:
    return hash((scope, mark, _hash_of(prompt[: mark : mark // _SAMPLES + 1]), _hash_before(prompt, mark)))


def _ending_of(prompt: Any, length: int) -> int:
    return _hash_before(prompt, max(0, length - _TEMPLATE_END))


def _hash_before(prompt: Any, end: int) -> int:
    return _hash_of(prompt[max(0, end - _SAMPLES) : end])


def _hash_of(part: Any) -> int:
    return hash(part.tobytes() if isinstance(part, np.ndarray) else part)
