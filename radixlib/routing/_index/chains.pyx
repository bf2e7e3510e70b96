"""Follows tagged requests through their engines' events, which repeat each request's session id."""

from collections import deque

cimport cython

from radixlib._core.kernels cimport mix
from radixlib.routing._index.prompts cimport digest_text


# How long a chain without an open route waits for late events, or for a replica's word of its route.
cdef double IDLE_SECONDS = 5
cdef Py_ssize_t MAX_IDLE = 16384
cdef Py_ssize_t MAX_BLOCKS = 1 << 21


@cython.final
@cython.no_gc
cdef class Chain:
    def __cinit__(self):
        self.hashes, self.event_ends = bytearray(), []
        self.prompt_tokens = self.cached_tokens = self.events_before_token = self.start = self.guessed_start = -1

    cdef (int64_t, int64_t) extent(self) noexcept:
        cdef int64_t size = self.block_size, start = self.start, end = self.prompt_tokens
        if start < 0:
            start = self.guessed_start if self.cached_tokens < 0 else self.cached_tokens // size * size
        cdef int64_t expected = self.text.tokens if end < 0 else end
        cdef int64_t own = size * prompt_blocks(self, expected - (self.text.hit if start < 0 else start))
        if start < 0:
            start = max(size, (expected - own) // size * size)
        if end < 0:
            end = max(start + own, min(expected, start + own + size - 1) if self.is_prefilled else expected)
        return start, end


cdef Py_ssize_t prompt_blocks(Chain chain, int64_t expected) noexcept:
    """How many of the stored blocks are the prompt's and not the answer's.

    The prompt ends with an event. Events race with the first token, so that is the last one before it or the first one
    after it. Of the possible ends, the one nearest to the expected length is taken.
    """
    cdef Py_ssize_t events = len(chain.event_ends), first = 0, last = events, best = 0, blocks, count
    cdef int64_t distance, least = -1
    if chain.events_before_token >= 0:
        first = min(chain.events_before_token, events)
        last = min(first + 1, events)
    for count in range(first, last + 1):
        blocks = chain.event_ends[count - 1] if count else 0
        distance = abs(blocks * chain.block_size + chain.block_size // 2 - expected)
        if least < 0 or distance <= least:
            best, least = blocks, distance
    return best


@cython.final
cdef class Chains:
    def __cinit__(self):
        self.by_key, self.idle = {}, deque()

    cdef Chain find(self, int32_t worker, uint64_t tag):
        return self.by_key.get(key_of(worker, tag))

    cdef Chain open(self, int32_t worker, uint64_t tag, uint32_t lifetime, double now, bint is_peers):
        cdef Chain chain = self.find(worker, tag), earlier
        if chain is None:
            chain = begin(self, worker, tag, lifetime)
        elif chain.open_routes:
            chain.is_spoilt = True
        elif chain.digests is not None:
            earlier, chain = chain, begin(self, worker, tag, lifetime)
            chain.may_restart = True
            if is_peers:
                take_early_blocks(earlier, chain)
        chain.open_routes += 1
        forget_idle(self, now)
        return chain

    cdef void close(self, Chain chain, double now) noexcept:
        chain.open_routes, chain.stored_at_close = chain.open_routes - 1, chain.stored()
        if not chain.open_routes:
            leave_idle(self, chain, now)

    cdef int remove_worker(self, int32_t worker) except -1:
        self.by_key = {key: chain for key, chain in self.by_key.items() if (<Chain>chain).worker != worker}
        return 0

    cdef Chain hear(
        self, int32_t worker, BlockStored event, int64_t start, uint32_t lifetime, double now, bint may_be_early
    ):
        cdef uint64_t tag = digest_tag(event.session_id)
        cdef Chain chain = self.find(worker, tag)
        # A session's next turn may be another replica's, and its route not heard of yet.
        if may_be_early and (chain is None or not (chain.open_routes or goes_on(chain, event))):
            forget_idle(self, now)
            chain = begin(self, worker, tag, lifetime)
            leave_idle(self, chain, now)
        if chain is None or chain.stored() + event.count > MAX_BLOCKS:
            return None
        if not goes_on(chain, event):
            if not (skips_ahead(chain, start) or (chain.may_restart and not chain.is_prefilled)):
                return None  # a further sample, a further prompt of a batch, or a second try after preemption
            chain.events_before_token = min(chain.events_before_token, 0)
            chain.hashes, chain.event_ends, chain.may_restart, chain.stored_at_close = bytearray(), [], False, 0
        if not chain.stored():
            chain.parent, chain.has_parent, chain.start = event.parent, event.has_parent, start
            chain.block_size = event.block_size
        chain.hashes += event.hashes
        chain.event_ends.append(chain.stored())
        return chain


cdef uint64_t digest_tag(str tag) except 0:
    return digest_text(tag) or 1


cdef inline uint64_t key_of(int32_t worker, uint64_t tag) noexcept:
    return tag ^ mix(worker + 1)


cdef inline bint goes_on(Chain chain, BlockStored event) noexcept:
    if not chain.stored():
        return True
    return event.has_parent and event.parent == chain.hash_at(chain.stored() - 1) and (
        event.block_size == chain.block_size
    )


cdef inline bint skips_ahead(Chain chain, int64_t start) noexcept:
    """Whether an event at `start` goes on within the prompt, after blocks that a request with the same text stored."""
    if chain.start < 0 or start <= chain.start + chain.stored() * chain.block_size:
        return False
    return chain.digests is None or start < chain.text.tokens


cdef Chain begin(Chains chains, int32_t worker, uint64_t tag, uint32_t lifetime):
    cdef Chain chain = Chain()
    chain.key, chain.worker, chain.lifetime = key_of(worker, tag), worker, lifetime
    chains.by_key[chain.key] = chain
    return chain


cdef int take_early_blocks(Chain earlier, Chain chain) except -1:
    """What was stored since the session's earlier turn ended may be this turn's."""
    cdef Py_ssize_t first = earlier.stored_at_close
    if 0 < first < earlier.stored():
        chain.hashes = earlier.hashes[8 * first:]
        chain.event_ends = [end - first for end in earlier.event_ends if end > first]
        chain.parent, chain.has_parent, chain.block_size = earlier.hash_at(first - 1), True, earlier.block_size
        chain.start = earlier.start + first * earlier.block_size if earlier.start >= 0 else -1
    return 0


cdef void leave_idle(Chains chains, Chain chain, double now) noexcept:
    chain.idle_since = now
    try:
        chains.idle.append(chain)
    except MemoryError:
        forget(chains, chain)


cdef void forget_idle(Chains chains, double now) noexcept:
    """A few at a time. That keeps up, since each call comes with at most two more."""
    cdef Chain oldest
    for _ in range(16):
        if not chains.idle:
            break
        oldest = chains.idle[0]
        if not oldest.open_routes and len(chains.idle) < MAX_IDLE and now < oldest.idle_since + IDLE_SECONDS:
            break
        chains.idle.popleft()
        if not oldest.open_routes:
            forget(chains, oldest)


cdef void forget(Chains chains, Chain chain) noexcept:
    if chains.by_key.get(chain.key) is chain:
        del chains.by_key[chain.key]
