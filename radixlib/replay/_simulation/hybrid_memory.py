"""The memory of a worker whose model has sliding windows or recurrent state."""

from typing import Any

from numpy.typing import NDArray

from radixlib import CapacityError, Lease
from radixlib.replay._simulation.job import Job
from radixlib.replay._simulation.memory import Memory
from radixlib.replay.hardware import Hardware


class HybridMemory(Memory):
    """A whole prompt's window KV would not fit at once, so a request's pages are promised to it, and taken in chunks.

    States are saved where SGLang and vLLM save them: where the prompt leaves the cached KV, and at its end and the
    answer's.
    """

    def share_prompt(self, job: Job) -> None:
        lease, end = self._leases[job], len(job.key) - 1
        for stop in (min(lease.branch_len, end), end) if self._is_recurrent else (end,):
            while lease.committed < stop:
                step = min(self._chunk, stop - lease.committed)
                lease.reserve(max(lease.committed + step - lease.room, 0))
                self._take(job, step, is_last=lease.committed + step == stop)

    def release(self, job: Job, *, ends_turn: bool) -> None:
        self._promised -= self._owed.pop(job)
        super().release(job, ends_turn=ends_turn)

    def _other_pools(self, hardware: Hardware, most_blocks: int) -> dict[str, Any]:
        self._promised, self._most_requests, self._chunk = 0, most_blocks, most_blocks
        self._owed: dict[Job, int] = {}
        self._is_recurrent = hardware.state_capacity is not None
        pools: dict[str, Any] = {"stable_slots": False}
        if hardware.state_capacity is not None:
            pools |= {"recurrent": True, "state_capacity": min(hardware.state_capacity, 2 * most_blocks)}
        if hardware.window is not None and hardware.window_capacity is not None:
            # It holds as many windows as the real one, though each is rounded up to the trace's blocks.
            window = -(-hardware.window // self._block_size)
            self._most_requests = min(hardware.window_capacity // hardware.window, most_blocks)
            self._chunk = -(-hardware.prefill_chunk // self._block_size)
            pools |= {"window": window, "window_capacity": (self._most_requests + 1) * window + self._chunk}
        return pools

    def _acquire(self, job: Job, answer_blocks: int) -> Lease:
        if len(self._leases) >= self._most_requests:
            raise CapacityError("every window is in use")
        blocks = len(job.key) + answer_blocks
        headroom = self._promised + blocks - self._manager.cache.peek(job.key[:-1])
        lease = self._manager.acquire(job.key, allocate=0, headroom=headroom)
        if self._manager.available_size < self._promised + blocks - lease.cached_len:
            lease.release(finished=False)
            raise CapacityError("it has lost its hit to the lack of a state, and does not fit without it")
        self._owed[job] = blocks - lease.cached_len
        self._promised += self._owed[job]
        return lease

    def _add_answer(self, job: Job, blocks: NDArray[Any]) -> None:
        for start in range(0, len(blocks), self._chunk):
            self._leases[job].extend(part := blocks[start : start + self._chunk])
            self._take(job, len(part), is_last=start + self._chunk >= len(blocks))

    def _take(self, job: Job, blocks: int, *, is_last: bool) -> None:
        self._owed[job] -= blocks
        self._promised -= blocks
        end = self._leases[job].committed + blocks
        try:
            self._commit(job, end, checkpoint=is_last and self._is_recurrent)
        except CapacityError:  # running requests have all the states
            self._commit(job, end)


def memory_for(hardware: Hardware) -> type[Memory]:
    return Memory if hardware.window is None and hardware.state_capacity is None else HybridMemory
