"""What a `RouteQueue` learns of the conversations in its traffic. It goes by the prompts alone."""

from collections import OrderedDict, deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

MAX_REMEMBERED = 100_000
MAX_NAMESAKES = 16
RECENT_REQUESTS = 256
# Holding a prompt back pays only where what it would push out is likely to be needed again, as an agent's history is.
MOSTLY_CONTINUING = 0.6
# A conversation is taken to be over after a pause longer than this share of the recent pauses.
PAUSE_QUANTILE = 0.97
PAUSES = 1024
RENEW_EVERY = 32

_MARKS_PER_OCTAVE = 8
_MARKS_TRIED = 2 * _MARKS_PER_OCTAVE  # a turn may be four times as long as the one before it
_SAMPLES = 32
_TEMPLATE_END = 16  # a chat template may end a prompt with this many symbols that the next turn lacks


class Turn(NamedTuple):
    """The latest request of a conversation."""

    arrived: float
    length: int  # in the prompt's own symbols
    ending: int  # a hash of the last of those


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
    """Finds the earlier request that a request starts with, if any.

    A prompt is named by a sample of it up to a *mark*, one of a fixed series of lengths. That is cheap at any length,
    and forgives a client that rewrites the end of the last turn. Where conversations share a name, the end must match.
    """

    def __init__(self) -> None:
        self._named: OrderedDict[int, _Namesakes] = OrderedDict()
        self._pauses: deque[float] = deque(maxlen=PAUSES)
        self._continued = 0
        self._recent_length = self._continuing_length = self._pause = 0.0

    @property
    def longest_pause(self) -> float:
        """The usual most seconds from one turn to the next; 0 unless most of the recent tokens continued a turn."""
        return self._pause if self._continuing_length >= MOSTLY_CONTINUING * self._recent_length else 0

    def note(self, prompt: Any, scope: Hashable, now: float) -> Turn | None:
        """Returns the turn before this one, which it replaces."""
        mark = _mark_within(len(prompt) * 7 // 8)
        name = _name_of(prompt, mark, scope)
        before = self._take_previous(prompt, scope, mark, name)
        self._remember(name, Turn(now, len(prompt), _ending_of(prompt, len(prompt))))
        self._recent_length += (len(prompt) - self._recent_length) / RECENT_REQUESTS
        self._continuing_length += (len(prompt) * (before is not None) - self._continuing_length) / RECENT_REQUESTS
        if before is not None:
            self._pauses.append(now - before.arrived)
            self._continued += 1
            if self._continued % RENEW_EVERY == 0:
                self._pause = sorted(self._pauses)[int(PAUSE_QUANTILE * len(self._pauses))]
        return before

    def _remember(self, name: int, turn: Turn) -> None:
        namesakes = self._named.setdefault(name, _Namesakes())
        namesakes.is_shared |= bool(namesakes.turns)
        namesakes.turns = [*namesakes.turns[1 - MAX_NAMESAKES :], turn]
        self._named.move_to_end(name)
        if len(self._named) > MAX_REMEMBERED:
            self._named.popitem(last=False)

    def _take_previous(self, prompt: Any, scope: Hashable, mark: int, name: int) -> Turn | None:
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
