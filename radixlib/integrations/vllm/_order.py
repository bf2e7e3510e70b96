"""`"order": "least_work"`: a `WorkQueue` in the place of vLLM's waiting queue, and a cap on each prompt's next chunk.

vLLM serves its running requests before any that wait. So a half-computed prompt is overtaken by cutting its chunk
short, which leaves tokens for the head of the queue. It stays among the running, and vLLM's limits all hold.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from vllm.v1.core.sched.request_queue import RequestQueue, SchedulingPolicy
from vllm.v1.request import RequestStatus

from radixlib import WorkQueue
from radixlib.integrations._advice import Advice
from radixlib.integrations.vllm._checkpoints import skips_tokens
from radixlib.integrations.vllm._requests import QUEUED, logger, priority_of

_COMPARED_TOKENS = 8  # prompts that agree in these, at the same place, have a common start
_RUNNING = RequestStatus.RUNNING  # finding it in the enum is slow


class _WaitingQueue(RequestQueue):  # type: ignore[misc]
    """vLLM takes a request out to look past it, and puts it back in front. It then has the place that it had."""

    def __init__(self, queue: WorkQueue[Any], priority: Callable[[Any], int]) -> None:
        self._queue, self._priority = queue, priority

    def add_request(self, request: Any) -> None:
        self._queue.add(request, self._priority(request))

    prepend_request = add_request

    def prepend_requests(self, requests: Iterable[Any]) -> None:
        for request in requests:
            self.add_request(request)

    def peek_request(self) -> Any:
        return self._queue.first()

    def pop_request(self) -> Any:
        request = self._queue.first()
        self._queue.start(request)
        return request

    def remove_request(self, request: Any) -> None:
        self._queue.start(request)

    def remove_requests(self, requests: Iterable[Any]) -> None:
        for request in requests:
            self._queue.start(request)

    def __bool__(self) -> bool:
        return bool(self._queue)

    def __len__(self) -> int:
        return len(self._queue)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._queue)


class LeastWorkFirst:
    """Puts itself into one scheduler, whose cache manager must be the final one."""

    def __init__(self, scheduler: Any) -> None:
        self.advice = Advice("the order of work", logger)
        self._scheduler, self._manager = scheduler, scheduler.kv_cache_manager
        self._has_priorities = scheduler.policy == SchedulingPolicy.PRIORITY
        groups = self._manager.coordinator.single_type_managers
        self._blocks_per_token = sum(1 / group.block_size for group in groups if not skips_tokens(group))
        self._dense_block_size = groups[0].block_size if len(groups) == 1 and not skips_tokens(groups[0]) else None
        self.queue: WorkQueue[Any] = WorkQueue(self._progress, _follows)
        self._caps: dict[Any, int] = {}  # on this step's chunks, of the prompts that have begun
        self._left = 0  # of this step's tokens for prompts
        self._answer_tokens = 0  # in this step
        self._favoured: Any = None  # the waiting request for which chunks were cut short
        self._refused: tuple[Any, int] | None = None  # one that vLLM then did not admit, and how many were running

        waiting = _WaitingQueue(self.queue, self._priority)
        if hasattr(scheduler.waiting, "_tally"):  # a wrapper that counts the queued work for vLLM's statistics
            scheduler.waiting._queue = waiting
        else:
            scheduler.waiting = waiting
        scheduler.cache_aware_window = 0  # vLLM's own sorting of the queue's head, from 0.36
        # The one place where every release asks how long a chunk may be.
        self._align = scheduler._mamba_block_aligned_split if scheduler.need_mamba_block_aligned_split else None
        scheduler._mamba_block_aligned_split = self._chunk_of
        self._stock_schedule, scheduler.schedule = scheduler.schedule, self._schedule
        self._stock_free_request, scheduler._free_request = scheduler._free_request, self._free_request

    def _schedule(self, *args: Any, **kwargs: Any) -> Any:
        self._caps = self.advice.attempt(self._plan) or {}
        self._scheduler.need_mamba_block_aligned_split = bool(self._caps or self._align)  # it costs a call a request
        output = self._stock_schedule(*args, **kwargs)
        self.advice.attempt(self._advance, output.total_num_scheduled_tokens)
        return output

    def _plan(self) -> dict[Any, int]:
        scheduler = self._scheduler
        self._favoured = None
        prompts = [request for request in scheduler.running if request.is_prefill_chunk]
        self._answer_tokens = (len(scheduler.running) - len(prompts)) * (1 + scheduler.num_spec_tokens)
        if not prompts:
            return {}
        self._left = max(1, scheduler.max_num_scheduled_tokens - self._answer_tokens)
        begun = [request for request in prompts if self.queue.knows(request)]  # others came by a queue of vLLM's own
        chunk = scheduler.scheduler_config.long_prefill_token_threshold or None
        shares = self.queue.plan(begun, self._left, self._gate(prompts), chunk=chunk)
        caps, left = dict.fromkeys(begun, 0), self._left
        for request, share in shares.items():
            if request in caps:
                caps[request] = left
            elif share and self._favoured is None and not all(caps.values()):
                self._favoured = request
            left -= share
        # vLLM by itself gives the last of the running all that is left.
        return {} if caps == {scheduler.running[-1]: self._left} else caps

    def _gate(self, prompts: list[Any]) -> Callable[[Any], bool]:
        """Tokens are left only for requests that vLLM will admit, and that leave room for the begun ones to end."""
        scheduler = self._scheduler
        most = getattr(scheduler, "max_num_active_reqs", scheduler.max_num_running_reqs)
        seats = most - len(scheduler.running) - scheduler.num_waiting_for_streaming_input
        blocks = (1 - self._manager.usage) * scheduler.kv_cache_config.num_blocks
        blocks -= self._blocks_per_token * sum(prompt.num_tokens - prompt.num_computed_tokens for prompt in prompts)

        def admit(request: Any) -> bool:
            nonlocal seats, blocks
            if _waits_for_others(request):
                return True
            seats, blocks = seats - 1, blocks - self._blocks_per_token * request.num_tokens
            return seats >= 0 and blocks >= 0 and self._refused != (request, len(scheduler.running))

        return admit

    def _chunk_of(self, request: Any, tokens: int, *hits: int, **named_hits: int) -> int:
        if (cap := self._caps.get(request)) is not None:
            # vLLM before 0.36 does not count the adapter of a request that sits a step out, and would admit too many.
            least = self._scheduler.block_size if request.lora_request else 0
            tokens = min(tokens, max(min(cap, self._left), least))
        if tokens and self._align is not None:
            tokens = self._align(request, tokens, *hits, **named_hits)
        if request.is_prefill_chunk or request.status is not _RUNNING:
            self._left -= tokens
        return tokens

    def _advance(self, tokens: int) -> None:
        if self._favoured in self.queue:
            self._refused = self._favoured, len(self._scheduler.running)
        answer_tokens = min(self._answer_tokens, tokens)
        self.queue.advance(tokens - answer_tokens, answer_tokens)

    def _free_request(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        self.queue.finish(request)
        return self._stock_free_request(request, *args, **kwargs)

    def _priority(self, request: Any) -> int:
        return priority_of(request) if self._has_priorities else 0

    def _progress(self, request: Any) -> tuple[int, int]:
        """A request without work has its place by its arrival alone, which is vLLM's own order."""
        return self.advice.attempt(self._look_up, request) or (0, 0)

    def _look_up(self, request: Any) -> tuple[int, int] | None:
        manager, length = self._manager, request.num_tokens
        if request.status is _RUNNING:
            return request.num_computed_tokens, length
        if _waits_for_others(request):
            return None
        if request.status == RequestStatus.PREEMPTED and request.num_output_tokens:  # its answer has stalled
            return length - 1, length
        if hasattr(manager, "get_num_cached_tokens"):  # `leases`, or vLLM from 0.36
            return manager.get_num_cached_tokens(request), length
        if not manager.enable_caching or request.skip_reading_prefix_cache:
            return 0, length
        pool, hashes = manager.block_pool, request.block_hashes
        if self._dense_block_size == pool.hash_block_size:  # a block goes before its parent, so the cached are in front
            most = min(len(hashes), (length - 1) // pool.hash_block_size)
            hit = bisect_left(hashes, True, hi=most, key=lambda name: not pool.get_cached_block(name, [0]))
            return hit * pool.hash_block_size, length
        return manager.coordinator.find_longest_cache_hit(request.block_hashes, length - 1)[1], length


def _waits_for_others(request: Any) -> bool:
    """For its grammar, or for KV that another engine computes."""
    return request.status not in QUEUED or bool((request.kv_transfer_params or {}).get("do_remote_prefill"))


def _follows(waiting: Any, begun: Any) -> bool:
    start = begun.num_computed_tokens
    end = min(start + _COMPARED_TOKENS, begun.num_tokens)
    return bool(waiting.all_token_ids[start:end] == begun.all_token_ids[start:end])
