"""One simulated inference engine: continuous batching with chunked prefill, in either order of work."""

import heapq
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from radixlib import Route, WorkQueue
from radixlib.replay._simulation.job import Job, KVEvent
from radixlib.replay._simulation.memory import Memory
from radixlib.replay._simulation.proxies import Proxy
from radixlib.replay._simulation.timeline import Timeline
from radixlib.replay.hardware import Hardware
from radixlib.replay.measures import Log


@dataclass(slots=True, eq=False)
class RoutedJob(Job):
    route: Route
    proxy: Proxy
    prefiller: "Engine"
    decoder: "Engine"


class Engine:
    """Each step gives every running answer one token, and computes up to `prefill_chunk` tokens of waiting prompts.

    Steps are simulated in *runs*. Until an answer ends, a prompt ends or a request comes, every step has the same
    requests in it and is longer than the last by the same amount, so a run of any length costs one event.
    Prompts are computed in their order of arrival.
    """

    _can_overtake = False

    def __init__(
        self,
        timeline: Timeline,
        log: Log,
        hardware: Hardware,
        memory: Memory,
        *,
        number: int,
        on_answer: Callable[[int], None],
        publish: Callable[[list[KVEvent]], None] | None,
    ) -> None:
        self._timeline = timeline
        self._log = log
        self._hardware = hardware
        self._memory = memory
        self._number = number
        self._on_answer = on_answer
        self._publish = publish
        self._decodes = hardware.decode_rate != math.inf

        self._waiting: deque[RoutedJob] = deque()
        self._admitted: deque[RoutedJob] = deque()  # have their memory, and prompt tokens left to compute
        self._last_chunks: list[RoutedJob] = []  # their prefill ends with this run
        self._incoming: deque[RoutedJob] = deque()  # prefilled elsewhere, and waiting for memory here
        self._joining: list[RoutedJob] = []  # decode from the next step on
        self._batch: list[tuple[int, int, RoutedJob]] = []  # a heap, by the step at which each answer ends
        self._context = 0  # tokens that the batch reads in its next step
        self._steps_done = 0
        self._is_full = False  # the first waiting request found no room, and nothing was released since
        self._host_free_at = 0.0

        self._run = 0  # numbers the runs, so that the planned end of one that was cut short is ignored
        self._is_awake = False
        self._run_steps = self._run_prompt_tokens = 0
        self._run_start = self._first_step = self._step_growth = 0.0

    def can_hold(self, job: RoutedJob) -> bool:
        return self._memory.can_hold(job, self._answer_length(job))

    def receive(self, job: RoutedJob) -> None:
        if self._hardware.request_overhead:
            self._timeline.after(self._hardware.request_overhead, self.submit, job)
        else:
            self.submit(job)

    def submit(self, job: RoutedJob) -> None:
        self._waiting.append(job)
        if len(self._waiting) == 1:
            self._interrupt()

    def _answer_length(self, job: RoutedJob) -> int:
        """Of the answer's tokens, those that take memory here."""
        return job.output_length if job.decoder is self and self._decodes else 0

    # Runs of steps

    def _start_run(self) -> None:
        hardware, batch = self._hardware, self._batch
        for job in self._joining:
            heapq.heappush(batch, (self._steps_done + job.output_length - 1, job.index, job))
            self._context += job.input_length + 1
        self._joining.clear()

        fixed = seconds = growth = 0.0
        steps = 0
        if batch:
            fixed = 1 / hardware.decode_rate
            seconds = fixed * hardware.batch_slowdown * (len(batch) - 1) + self._context / hardware.kv_read_rate
            growth = len(batch) / hardware.kv_read_rate
            steps = batch[0][0] - self._steps_done

        budget = hardware.prefill_chunk
        while budget and (prompt := self._next_prompt()):
            job, left = prompt, prompt.input_length - prompt.computed
            tokens = min(left, budget)
            fixed = max(fixed, hardware.step_overhead)
            seconds += tokens * (1 + (job.computed + tokens / 2) / hardware.attention_length) / hardware.prefill_rate
            # Whole steps of this prompt alone, short of its last.
            if left > budget == hardware.prefill_chunk and not self._can_overtake:
                steps = min((left - 1) // tokens, steps or left)
                growth += tokens * tokens / hardware.attention_length / hardware.prefill_rate
            else:
                steps = 1
            job.computed += tokens * steps
            budget -= tokens
            if job.computed == job.input_length:
                self._memory.share_prompt(job)  # a later prompt in the same step can use it
                self._admitted.remove(job)
                self._last_chunks.append(job)
                if not self._decodes and not hardware.step_overhead:  # no step has a fixed cost to share
                    break

        self._run_prompt_tokens = hardware.prefill_chunk - budget
        if self._publish and (events := self._memory.take_events()):
            self._publish(events)
        self._is_awake = steps > 0
        if steps:
            self._run_start, self._first_step, self._step_growth = self._timeline.now, fixed + seconds, growth
            self._end_run_after(steps, self._duration(steps))

    def _duration(self, steps: int) -> float:
        return steps * (self._first_step + self._step_growth * (steps - 1) / 2)

    def _end_run_after(self, steps: int, delay: float) -> None:
        self._run += 1
        self._run_steps = steps
        self._timeline.after(delay, self._end_run, self._run)

    def _interrupt(self) -> None:
        """Has the engine look for new work as soon as the step in progress ends, unless a prompt fills its steps."""
        if not self._is_awake:
            self._is_awake = True
            self._end_run_after(0, 0)
        elif self._run_steps > 1 and not self._admitted:
            elapsed = self._timeline.now - self._run_start
            slope = self._first_step - self._step_growth / 2  # `_duration` is a parabola; this solves it for `elapsed`
            steps = math.ceil(2 * elapsed / (slope + math.sqrt(slope * slope + 2 * self._step_growth * elapsed)) - 1e-9)
            if steps < self._run_steps:
                self._end_run_after(steps, max(self._duration(steps) - elapsed, 0))

    def _end_run(self, run: int) -> None:
        if run != self._run:
            return
        batch = self._batch
        self._steps_done += self._run_steps
        self._context += self._run_steps * len(batch)
        self._run_steps = 0
        while batch and batch[0][0] == self._steps_done:
            job = heapq.heappop(batch)[2]
            self._context -= job.input_length + job.output_length
            self._finish(job)
        for job in self._last_chunks:
            self._end_prefill(job)
        self._last_chunks.clear()
        self._start_run()

    # A request's way through

    def _next_prompt(self) -> RoutedJob | None:
        """Admits waiting requests until one can be computed now."""
        while not self._admitted and self._waiting and self._admit(self._waiting[0]):
            self._waiting.popleft()
        return self._admitted[0] if self._admitted else None

    def _admit(self, job: RoutedJob) -> bool:
        if self._is_full:
            return False
        cached = self._memory.admit(job, self._answer_length(job))
        if cached is None:
            self._is_full = self._log.waited_for_memory[job.index] = True
            return False
        self._log.hit_tokens[job.index] = cached
        job.computed = min(cached, job.input_length - 1)
        if not job.loaded_blocks:
            self._admitted.append(job)
            return True
        loaded = self._log.host_hit_tokens[job.index] = min(job.loaded_blocks * self._log.block_size, cached)
        now = self._timeline.now
        self._host_free_at = max(self._host_free_at, now) + loaded / self._hardware.host_rate
        self._timeline.after(self._host_free_at - now, self._end_load, job)
        return True

    def _end_load(self, job: RoutedJob) -> None:
        self._interrupt()
        self._admitted.append(job)

    def _end_prefill(self, job: RoutedJob) -> None:
        self._log.workers[job.index] = self._number
        job.proxy.first_token(job.index, job.route, self._log.hit_tokens[job.index])
        if job.decoder is self:
            self._start_decode(job)
        else:
            job.decoder._incoming.append(job)
            job.decoder._start_transfers()

    def _start_transfers(self) -> None:
        while self._incoming:
            job = self._incoming[0]
            if self._memory.admit(job, self._answer_length(job)) is None:
                self._log.waited_for_memory[job.index] = True
                return
            self._incoming.popleft()
            self._timeline.after(job.input_length / self._hardware.transfer_rate, self._end_transfer, job)

    def _end_transfer(self, job: RoutedJob) -> None:
        job.prefiller._release(job)
        self._start_decode(job)
        if self._joining:
            self._interrupt()

    def _start_decode(self, job: RoutedJob) -> None:
        self._log.first_tokens[job.index] = self._timeline.now
        if job.output_length > 1 and self._decodes:
            self._joining.append(job)
        else:
            self._finish(job)

    def _finish(self, job: RoutedJob) -> None:
        self._log.ends[job.index] = self._timeline.now
        if self._decodes and job.prefiller is self:
            self._memory.share_answer(job)
        self._release(job)
        job.proxy.release(job.index, job.route, self._log.hit_tokens[job.index])
        self._on_answer(job.index)

    def _release(self, job: RoutedJob) -> None:
        self._memory.release(job, ends_turn=job.prefiller is job.decoder)
        if self._is_full:
            self._is_full = False
            self._interrupt()
        if self._incoming:
            self._start_transfers()


class LeastWorkEngine(Engine):
    """Computes prompts in the order of a `WorkQueue`, as vLLM does with the plug-in."""

    _can_overtake = True

    @cached_property
    def _queue(self) -> WorkQueue[RoutedJob]:
        return WorkQueue(self._progress, self._follows)

    def submit(self, job: RoutedJob) -> None:
        self._queue.add(job)
        if self._queue.first() is job:
            self._is_full = False
            self._interrupt()

    def _next_prompt(self) -> RoutedJob | None:
        shares = self._queue.plan(list(self._admitted), 1, self._admit)
        return next(filter(shares.get, shares), None)

    def _admit(self, job: RoutedJob) -> bool:
        if is_admitted := super()._admit(job):
            self._queue.start(job)
        return is_admitted

    def _end_run(self, run: int) -> None:
        if run == self._run:
            self._queue.advance(self._run_prompt_tokens, self._run_steps * len(self._batch))
        super()._end_run(run)

    def _end_prefill(self, job: RoutedJob) -> None:
        self._queue.finish(job)
        super()._end_prefill(job)

    def _progress(self, job: RoutedJob) -> tuple[int, int]:
        if job in self._admitted:
            return job.computed, job.input_length
        if self._memory.holds(job):  # its KV is on its way from the host
            return 0, 0
        return min(self._memory.peek(job), job.input_length - 1), job.input_length

    def _follows(self, waiting: RoutedJob, begun: RoutedJob) -> bool:
        block = begun.computed // self._log.block_size
        return block < min(len(waiting.key), len(begun.key)) - 1 and waiting.key[block] == begun.key[block]


ENGINES = {"fcfs": Engine, "least_work": LeastWorkEngine}
