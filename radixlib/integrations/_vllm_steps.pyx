"""The calls that vLLM makes to the `leases` manager for each running request in each step."""

cimport cython
from libc.stdint cimport int64_t

from radixlib._core.arguments cimport check_int

from radixlib.errors import CapacityError, RadixError


@cython.final
cdef class BlockIds:
    """What the scheduler needs of vLLM's `KVCacheBlocks`."""

    cdef readonly list ids

    def __cinit__(self, list ids not None):
        self.ids = ids

    def get_block_ids(self, bint allow_none=False):
        return None if allow_none and not self.ids else (self.ids[:],)


cdef BlockIds no_blocks = BlockIds([])
NO_BLOCKS = no_blocks


@cython.final
cdef class Running:
    """A lease, and the two of its figures that let most decode steps pass without a call to it."""

    cdef readonly object lease
    cdef int64_t room
    cdef int64_t next_block_end
    cdef bint is_plain  # its key will always be its tokens, and nothing is announced

    def __cinit__(self, lease, int64_t room, int64_t next_block_end, bint is_plain):
        self.lease, self.room, self.next_block_end, self.is_plain = lease, room, next_block_end, is_plain


cdef class Steps:
    """A subclass has `_admit(request, hit, room, headroom)`, and `_share(request, lease, end)` unless it is plain."""

    cdef readonly dict _running  # by the request's id
    cdef public list _to_zero    # None unless the worker has to zero new blocks
    cdef int64_t block_size
    cdef int64_t max_model_len
    cdef int64_t watermark       # the tokens that a request with one of the statuses in `queued` must leave free
    cdef object queued

    def __cinit__(self):
        self._running, self.block_size = {}, 1

    def __init__(self, block_size, max_model_len, watermark_blocks, queued):
        self.block_size = check_int(block_size, "block_size", 1)
        self.max_model_len = check_int(max_model_len, "max_model_len")
        self.watermark, self.queued = check_int(watermark_blocks, "watermark_blocks") * self.block_size, queued

    def allocate_slots(
        self,
        request,
        int64_t num_new_tokens,
        int64_t num_new_computed_tokens=0,
        new_computed_blocks=None,
        int64_t num_lookahead_tokens=0,
        num_external_computed_tokens=0,
        delay_cache_blocks=False,
        num_encoder_tokens=0,
        full_sequence_must_fit=False,
        int64_t reserved_blocks=0,
        has_scheduled_reqs=True,
        skip_zeroing_group_ids=(),
    ):
        cdef Running running = self._running.get(request.request_id)
        cdef int64_t end = <int64_t>request.num_computed_tokens + num_new_computed_tokens + num_new_tokens
        if running is not None and end + num_lookahead_tokens <= running.room:
            share_up_to(self, running, request, end)
            return no_blocks
        if num_external_computed_tokens or delay_cache_blocks or num_encoder_tokens:
            raise RadixError('the "leases" manager holds no KV from connectors or encoders')

        cdef int64_t room = room_for(self, end + num_lookahead_tokens), headroom = reserved_blocks * self.block_size
        cdef list new_ids = []
        if full_sequence_must_fit:
            headroom = max(headroom, room_for(self, request.num_tokens) - room)
        if has_scheduled_reqs and request.status in self.queued:
            headroom += self.watermark
        try:
            if running is None:
                running = <Running?>self._admit(request, num_new_computed_tokens, room, headroom)
                new_ids = running.lease.slots[num_new_computed_tokens // self.block_size:].tolist()
            elif room > running.room:
                new_ids = running.lease.reserve(room - running.room, headroom).tolist()
                running.room = room
        except CapacityError:
            return None
        if self._to_zero is not None:
            self._to_zero += new_ids
        # Like vLLM, share the blocks now: a request that hits them runs in this step at the earliest.
        share_up_to(self, running, request, end)
        return BlockIds.__new__(BlockIds, new_ids) if new_ids else no_blocks

    def cache_blocks(self, request, int64_t num_computed_tokens):
        cdef Running running = self._running.get(request.request_id)
        if running is not None:
            share_up_to(self, running, request, num_computed_tokens)


cdef inline int64_t room_for(Steps steps, int64_t tokens) noexcept:
    return (min(tokens, steps.max_model_len) + steps.block_size - 1) // steps.block_size * steps.block_size


cdef inline int share_up_to(Steps steps, Running running, object request, int64_t end) except -1:
    if end < running.next_block_end:
        return 0
    end = min(end, <int64_t>request.num_tokens)  # drafts and placeholders are unknown
    end -= end % steps.block_size
    if end < running.next_block_end:
        return 0
    lease = running.lease
    if running.is_plain:
        if (length := lease.length) < end:
            lease.extend(request._all_token_ids[length:end])
        lease.commit(end)
    else:
        steps._share(request, lease, end)
    running.next_block_end = end + steps.block_size
    return 0
