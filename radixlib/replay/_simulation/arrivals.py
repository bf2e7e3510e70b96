"""When requests arrive: at the trace's own times, or each turn after the answer before it."""

import math
from collections import defaultdict
from collections.abc import Callable

from radixlib.replay._common.runs import PROGRESS_STEP, Progress
from radixlib.replay._common.turns import NONE, turns_of
from radixlib.replay._simulation.timeline import Timeline
from radixlib.replay.trace import Trace


class Arrivals:
    def __init__(
        self,
        trace: Trace,
        timeline: Timeline,
        arrive: Callable[[int], None],
        *,
        speedup: float,
        closed_loop: bool,
        progress: Progress | None,
    ) -> None:
        self._timeline = timeline
        self._arrive = arrive
        self._progress = progress
        self._unreported = 0
        self._times = trace.times / speedup
        self._think_times = turns_of(trace).think_times / speedup
        self._followers: dict[int, list[int]] = defaultdict(list)
        for index, parent in enumerate(turns_of(trace).parents.tolist() if closed_loop else [NONE] * len(trace)):
            self._followers[parent].append(index)

    def run(self) -> None:
        """Runs the timeline until all requests have come and gone."""
        timeline = self._timeline
        for index in self._followers.pop(NONE):
            if (time := self._times.item(index)) > timeline.now:  # all that arrive together can share a step
                timeline.run_until(time)
            self._announce(index)
        timeline.run_until(math.inf)
        self._report()

    def answered(self, index: int) -> None:
        for follower in self._followers.pop(index, ()):
            self._timeline.after(self._think_times.item(follower), self._announce, follower)

    def _announce(self, index: int) -> None:
        self._arrive(index)
        self._unreported += 1
        if self._unreported == PROGRESS_STEP:
            self._report()

    def _report(self) -> None:
        if self._progress and self._unreported:
            self._progress(self._unreported)
        self._unreported = 0
