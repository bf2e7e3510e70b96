"""One simulated inference engine: a real `CacheManager`, a prefill queue and a decode batch."""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from radixlib import CacheManager, CapacityError, EvictionSpec, Lease, Route
from radixlib.replay.hardware import Hardware
from radixlib.replay.measures import Log


class Timeline:
    """The simulated clock, and what is due. Events of one moment run in the order in which they were scheduled."""

    def __init__(self) -> None:
        self.now = 0.0
        self._due: list[tuple[float, int, Callable[[Any], None], Any]] = []
        self._order = itertools.count()

    def clock(self) -> float:
        return self.now

    def after(self, delay: float, action: Callable[[Any], None], argument: Any) -> None:
        heapq.heappush(self._due, (self.now + delay, next(self._order), action, argument))

    def run_until(self, time: float) -> None:
        due = self._due
        while due and due[0][0] <= time:
            self.now, _, action, argument = heapq.heappop(due)
            action(argument)
        self.now = time


@dataclass(slots=True, eq=False)
class Job:
    """A request on its way through the fleet."""

    index: int
    key: NDArray[np.int32]
    input_length: int
    output_length: int
    route: Route
    prefiller: "Engine"
    decoder: "Engine"


class Engine:
    """Prefills one request at a time, in order, while all that are past their prefill decode as one batch.

    Work is a fluid between events, so an answer costs one event and not one per token. The cache holds one symbol
    for each of the trace's blocks.
    """

    def __init__(
        self,
        timeline: Timeline,
        log: Log,
        hardware: Hardware,
        *,
        number: int,
        blocks: int,
        block_size: int,
        eviction: EvictionSpec,
    ) -> None:
        self._timeline = timeline
        self._log = log
        self._hardware = hardware
        self._number = number
        self._blocks = blocks
        self._block_size = block_size
        self._manager = CacheManager(capacity=blocks, page_size=1, eviction=eviction)

        self._leases: dict[Job, Lease] = {}
        self._queue: deque[Job] = deque()
        self._prefilling: Job | None = None
        self._tokens_left = 0.0
        self._incoming: deque[Job] = deque()  # prefilled elsewhere, and waiting for memory here
        self._batch: list[tuple[float, int, Job]] = []  # a heap, by the step at which each answer ends
        self._steps = 0.0

        self._tokens_per_second = self._steps_per_second = 0.0
        self._updated = 0.0
        self._plan = 0  # numbers the wake-up that is due, so that one overtaken by events is ignored
        self._wakes_for_prefill = False

    def can_hold(self, job: Job) -> bool:
        return len(job.key) + self._answer_blocks(job) <= self._blocks

    def submit(self, job: Job) -> None:
        self._queue.append(job)
        if len(self._queue) == 1 and self._prefilling is None:
            self._catch_up()
            self._carry_on()

    def shut_down(self) -> None:
        """Releases what a simulation that was cut short still holds."""
        while self._leases:
            self._leases.popitem()[1].release()

    def _answer_blocks(self, job: Job) -> int:
        """Blocks beyond the prompt's own that the job needs here."""
        if job.decoder is not self or self._hardware.decode_rate == math.inf:
            return 0
        return max(-(-(job.input_length + job.output_length) // self._block_size) - len(job.key), 0)

    def _admit(self, job: Job) -> bool:
        """Takes all the memory that the job will need here, so that nothing is ever preempted."""
        answer_blocks = self._answer_blocks(job)
        try:
            lease = self._leases[job] = self._manager.acquire(job.key, headroom=answer_blocks)
        except CapacityError:
            self._log.waited_for_memory[job.index] = True
            return False
        if answer_blocks:
            lease.reserve(answer_blocks)
        return True

    def _catch_up(self) -> None:
        elapsed = self._timeline.now - self._updated
        self._updated = self._timeline.now
        self._tokens_left -= elapsed * self._tokens_per_second
        self._steps += elapsed * self._steps_per_second

    def _carry_on(self) -> None:
        """Starts whatever can start, and plans the next wake-up."""
        while self._incoming and self._admit(self._incoming[0]):
            job = self._incoming.popleft()
            self._timeline.after(job.input_length / self._hardware.transfer_rate, self._end_transfer, job)
        if self._prefilling is None and self._queue and self._admit(self._queue[0]):
            job = self._prefilling = self._queue.popleft()
            hit_tokens = self._log.hit_tokens[job.index] = self._leases[job].cached_len * self._block_size
            self._tokens_left = max(job.input_length - hit_tokens, 1)
        self._plan_wake_up()

    def _plan_wake_up(self) -> None:
        hardware = self._hardware
        chunk = hardware.prefill_chunk if self._prefilling else 0
        step_time = chunk / hardware.prefill_rate
        if self._batch:
            step_time += (1 + hardware.batch_slowdown * (len(self._batch) - 1)) / hardware.decode_rate
        self._tokens_per_second = chunk / step_time if chunk else 0.0
        self._steps_per_second = 1 / step_time if self._batch else 0.0
        self._plan += 1
        if step_time:
            prefill_delay = self._tokens_left / self._tokens_per_second if chunk else math.inf
            decode_delay = (self._batch[0][0] - self._steps) * step_time if self._batch else math.inf
            self._wakes_for_prefill = prefill_delay <= decode_delay
            self._timeline.after(max(min(prefill_delay, decode_delay), 0), self._wake_up, self._plan)

    def _wake_up(self, plan: int) -> None:
        if plan != self._plan:
            return
        self._catch_up()
        if self._wakes_for_prefill and (job := self._prefilling):
            self._prefilling = None
            self._end_prefill(job)
        else:
            self._finish(heapq.heappop(self._batch)[2])
        self._carry_on()

    def _end_prefill(self, job: Job) -> None:
        self._leases[job].commit(len(job.key) - 1)
        job.route.first_token(cached_tokens=self._log.hit_tokens[job.index])
        self._log.workers[job.index] = self._number
        if job.decoder is self:
            self._start_decode(job)
        else:
            job.decoder._incoming.append(job)
            job.decoder._catch_up()
            job.decoder._carry_on()

    def _end_transfer(self, job: Job) -> None:
        job.prefiller._leases.pop(job).release()
        job.prefiller._catch_up()
        job.prefiller._carry_on()
        self._catch_up()
        self._start_decode(job)
        self._carry_on()

    def _start_decode(self, job: Job) -> None:
        self._log.first_tokens[job.index] = self._timeline.now
        if job.output_length > 1 and self._hardware.decode_rate != math.inf:
            heapq.heappush(self._batch, (self._steps + job.output_length - 1, job.index, job))
        else:
            self._finish(job)

    def _finish(self, job: Job) -> None:
        self._leases.pop(job).release()
        job.route.release()
        self._log.ends[job.index] = self._timeline.now
