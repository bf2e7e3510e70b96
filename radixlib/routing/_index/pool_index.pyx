"""A pool's two indexes as one: what each worker was sent, corrected by what it has announced."""

cimport cython
from libc.math cimport ceil
from libc.stdint cimport INT64_MAX

from radixlib._core.event_types cimport AllBlocksCleared, BlockRemoved
from radixlib.routing._index.announced cimport ON_GPU


# The tokens or characters that an index keeps for all workers of unknown capacity together.
cdef int64_t DEFAULT_MAX_SIZE = 1 << 26
# A fork in the index fades over this many routes for each worker.
cdef double FORK_MEMORY = 64


@cython.final
cdef class PoolIndex:
    def __cinit__(self, double chars_per_token, bint count_event_copies):
        self.chars_per_token, self.count_event_copies = chars_per_token, count_event_copies
        self.capacities, self.matches = {}, Matches()

    cdef SentIndex sent_for(self, int64_t block_size):
        if block_size == self.block_size:
            return self.sent
        if block_size == 0:
            return None
        cdef SentIndex sent = SentIndex(block_size, self.chars_per_token)
        for slot, capacity in self.capacities.items():
            sent.add_holder(slot, capacity)
        return sent

    cdef void adopt(self, SentIndex sent, int64_t block_size, int64_t max_size) noexcept:
        self.sent, self.block_size, self.max_size = sent, block_size, max_size
        fit(self)

    cdef int add_worker(self, int32_t slot, int64_t capacity) except -1:
        self.matches.reserve(slot + 1)
        if self.sent is not None:
            self.sent.add_holder(slot, capacity)
        self.capacities[slot] = capacity
        self.total_capacity += capacity
        fit(self)
        return 0

    cdef int remove_worker(self, int32_t slot) except -1:
        self.total_capacity -= self.capacities.pop(slot)
        self.clear_worker(slot)
        fit(self)
        return 0

    cdef int set_capacity(self, int32_t slot, int64_t capacity) except -1:
        cdef int64_t before = self.capacities[slot], trusted_from
        self.capacities[slot] = capacity
        self.total_capacity += capacity - before
        if self.sent is not None:
            trusted_from = self.sent.holdings.holders[slot].trusted_from
            self.sent.add_holder(slot, capacity)
            self.sent.holdings.holders[slot].trusted_from = trusted_from
            self.sent.trim(slot)
        fit(self)
        return 0

    cdef void clear_worker(self, int32_t slot) noexcept:
        if self.sent is not None:
            self.sent.clear_holder(slot)
        if self.announced is not None:
            self.announced.remove_worker(slot)

    cdef int apply_events(self, int32_t slot, list events, int64_t unfinished_from) except -1:
        if self.announced is None:
            self.announced = AnnouncedIndex(self.count_event_copies)
        self.announced.apply(slot, events)
        if self.sent is None:
            return 0
        for event in events:
            if type(event) is AllBlocksCleared:
                self.sent.clear_holder(slot)
            elif type(event) is BlockRemoved:
                # What was sent is taken on trust until the engine removes something. By then it has announced every
                # prompt that it has finished, and only its own word counts for those.
                self.sent.holdings.holders[slot].trusted_from = unfinished_from
        if self.announced.misses_blocks_of(slot):
            # Its events miss too many blocks, so keep matching on what we sent it.
            self.sent.holdings.holders[slot].trusted_from = 0
        return 0

    cdef int locate(self, Prompt prompt, object model, object namespace) except -1:
        if self.sent is None:
            return 0
        self.sent.locate(prompt, model, namespace)
        if namespace is not None and self.announced is not None and not self.announced.has_namespaces:
            self.sent.trusts_all = True  # the engines are not told of namespaces, or are too old to announce them
        self.has_announced = (
            self.announced is not None
            and prompt.text is None
            and self.announced.match(namespace, prompt.ids.data, prompt.length, ON_GPU) > 0
        )
        return 0

    cdef int64_t matched(self, int32_t slot) noexcept:
        if self.sent is None:
            return 0
        cdef int64_t length = self.sent.matched(slot)
        return max(length, <int64_t>self.announced.length_of(slot)) if self.has_announced else length

    cdef void collect(self) noexcept:
        cdef Py_ssize_t i
        self.matches.clear()
        if self.sent is None:
            return
        self.sent.collect(self.matches)
        if self.has_announced:
            for i in range(self.announced.matches.count):
                slot = self.announced.matches.found[i]
                self.matches.note(slot, self.announced.matches.lengths[slot])

    cdef int32_t insert(self, int32_t slot, int64_t stamp) except -1:
        return 0 if self.sent is None else self.sent.insert(slot, stamp)

    cdef void trim(self, int32_t slot) noexcept:
        if self.sent is not None:
            self.sent.trim(slot)

    cdef void withdraw(self, int32_t slot, int64_t stamp, int32_t depth_before) noexcept:
        if self.sent is not None:
            self.sent.withdraw(slot, stamp, depth_before)

    cdef int64_t size(self) noexcept:
        return 0 if self.sent is None else self.sent.size

    cdef int check(self) except -1:
        if self.sent is not None:
            self.sent.check()
        if self.announced is not None:
            self.announced.check()
        return 0


cdef void fit(PoolIndex index) noexcept:
    if index.sent is None:
        return
    cdef double room = DEFAULT_MAX_SIZE + ceil(index.total_capacity * max(1.0, index.chars_per_token))
    index.sent.max_size = index.max_size if index.max_size >= 0 else <int64_t>min(room, INT64_MAX // 2)
    index.sent.fork_memory = FORK_MEMORY * max(1, len(index.capacities))
    index.sent.trim_all()
