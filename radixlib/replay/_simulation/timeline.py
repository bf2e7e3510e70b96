"""The simulated clock."""

import heapq
import itertools
import math
from collections.abc import Callable
from typing import Any


class Timeline:
    """The time, and what is due. Events of one moment run in the order in which they were scheduled."""

    def __init__(self) -> None:
        self.now = 0.0
        self._due: list[tuple[float, int, Callable[[Any], None], Any]] = []
        self._order = itertools.count()

    def clock(self) -> float:
        return self.now

    def after(self, delay: float, action: Callable[[Any], None], argument: Any = None) -> None:
        heapq.heappush(self._due, (self.now + delay, next(self._order), action, argument))

    def run_until(self, time: float) -> None:
        due = self._due
        while due and due[0][0] <= time:
            self.now, _, action, argument = heapq.heappop(due)
            action(argument)
        self.now = time


class Alarm:
    """Runs an action once, at the earliest of the times that it was set for since it last ran."""

    def __init__(self, timeline: Timeline, action: Callable[[], None]) -> None:
        self._timeline = timeline
        self._action = action
        self._due = math.inf

    def ring_within(self, delay: float) -> None:
        if (due := self._timeline.now + delay) < self._due:
            self._due = due
            self._timeline.after(delay, self._ring, due)

    def _ring(self, due: float) -> None:
        if due == self._due:
            self._due = math.inf
            self._action()
