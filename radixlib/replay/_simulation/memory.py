"""A simulated worker's KV memory: a real `CacheManager`, with one symbol for each of the trace's blocks."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from radixlib import CacheManager, CapacityError, EvictionSpec, HostTier, Lease
from radixlib.replay._common.runs import check_capacity, end_turn
from radixlib.replay._common.turns import NONE, turns_of
from radixlib.replay._simulation.job import Job, KVEvent, private_id, spell_event
from radixlib.replay.hardware import Hardware
from radixlib.replay.trace import Trace


class Memory:
    """Gives a request all that it will need when it is admitted, so that nothing is ever preempted."""

    def __init__(
        self,
        trace: Trace,
        hardware: Hardware,
        *,
        host_capacity: int,
        most_blocks: int,
        eviction: EvictionSpec,
        events: bool,
    ) -> None:
        self._trace = trace
        self._sequels = turns_of(trace).sequels
        self._block_size = trace.block_size
        self._blocks = min(check_capacity(trace, hardware.capacity) // trace.block_size, most_blocks)
        host = HostTier(min(host_capacity // trace.block_size, most_blocks)) if host_capacity else None
        self._has_host = host is not None
        pools = self._other_pools(hardware, most_blocks)
        self._manager = CacheManager(self._blocks, page_size=1, eviction=eviction, host=host, events=events, **pools)
        self._leases: dict[Job, Lease] = {}
        self._events: list[KVEvent] | None = [] if events else None

    def can_hold(self, job: Job, answer_length: int) -> bool:
        return len(job.key) + self._answer_blocks(job, answer_length) <= self._blocks

    def holds(self, job: Job) -> bool:
        return job in self._leases

    def peek(self, job: Job) -> int:
        """The job's tokens that are cached on the device."""
        return self._manager.cache.peek(job.key) * self._block_size

    def admit(self, job: Job, answer_length: int) -> int | None:
        """The job's cached tokens, or None if there is no room for it now."""
        answer_blocks = self._answer_blocks(job, answer_length)
        try:
            if self._has_host:
                job.loaded_blocks += self._manager.load_back(job.key)
                self._complete_copies()
            lease = self._leases[job] = self._acquire(job, answer_blocks)
        except CapacityError:
            return None
        return lease.cached_len * self._block_size

    def share_prompt(self, job: Job) -> None:
        self._commit(job, len(job.key) - 1)

    def share_answer(self, job: Job) -> None:
        """Traces do not name an answer's blocks, so they take the ids that the next turn has in their place."""
        start = len(job.key) - 1
        end = (job.input_length + job.output_length - 1) // self._block_size  # the last token has no KV
        if end > start:
            sequel = self._sequels.item(job.index)
            self._leases[job].truncate(start)
            own = np.full(end - start, private_id(job.index))
            self._add_answer(job, own if sequel == NONE else self._trace._key(sequel)[start:end])

    def release(self, job: Job, *, ends_turn: bool) -> None:
        """On split pools, neither worker sees both the prompt's turn and how it ends."""
        lease = self._leases.pop(job)
        if ends_turn:
            end_turn(lease, self._trace, job.index)
        else:
            lease.release()

    def release_all(self) -> None:
        while self._leases:
            self._leases.popitem()[1].release()

    def take_events(self) -> list[KVEvent]:
        self._collect_events(None)
        events, self._events = self._events or [], []
        return events

    def _other_pools(self, hardware: Hardware, most_blocks: int) -> dict[str, Any]:
        return {}

    def _acquire(self, job: Job, answer_blocks: int) -> Lease:
        lease = self._manager.acquire(job.key, headroom=answer_blocks)
        if answer_blocks:
            lease.reserve(answer_blocks)
        return lease

    def _add_answer(self, job: Job, blocks: NDArray[Any]) -> None:
        lease = self._leases[job]
        lease.extend(blocks)
        self._commit(job, lease.length)

    def _commit(self, job: Job, blocks: int, *, checkpoint: bool = False) -> None:
        self._collect_events(None)
        self._leases[job].commit(blocks, checkpoint=checkpoint)
        self._collect_events(job.tag)
        self._complete_copies()

    def _collect_events(self, tag: str | None) -> None:
        if self._events is not None:
            self._events += [spell_event(event, self._block_size, tag) for event in self._manager.take_events()]

    def _answer_blocks(self, job: Job, answer_length: int) -> int:
        """Blocks beyond the prompt's own."""
        return max(-(-(job.input_length + answer_length) // self._block_size) - len(job.key), 0)

    def _complete_copies(self) -> None:
        """Copies to the host overlap with other work, and the engine accounts for the time of a load."""
        if self._has_host:
            for transfer in self._manager.take_transfers():
                transfer.complete()
