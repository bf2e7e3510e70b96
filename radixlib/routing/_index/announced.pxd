cimport cython
from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t

from radixlib._core.block_table cimport BlockPlace, BlockTable, table_bucket
from radixlib._core.event_types cimport NO_GROUP, BlockStored
from radixlib.routing._index.block_runs cimport NO_RUN, Runs, blocks_of, depth_after
from radixlib.routing._index.holdings cimport Matches


cdef enum:
    ON_GPU = 0xFF  # a set of tiers has a byte for each, as a block's `copies` do
    IN_MEMORY = 0xFFFF
    ANYWHERE = -1


# Whether a block that is stored twice takes two removals.
cdef enum Copies:
    BY_ENGINE
    COUNTED
    NOT_COUNTED


cdef struct AnnouncedWorker:
    BlockTable table
    # Tagged blocks that follow an unknown one. `index` has the copies, and `run` 1 plus a guess of the tokens up to
    # the block's end, where there is one.
    BlockTable strays
    uint32_t lifetime       # how often it was removed; runs of earlier lifetimes only wait to be freed
    bint counts_copies      # an event has shown that its engine does
    int64_t gpu_tokens
    int64_t recent_tokens   # that it stored on the GPU; halved now and then, with the next
    int64_t recent_orphans  # those of them that had no known parent
    int32_t group           # the one KV cache group that is followed, plus one; 0 until an event names one
    bint full_attention     # of that group


# Counts of blocks since the start.
cdef struct EventCounts:
    int64_t stored
    int64_t removed
    int64_t repeats
    int64_t unknown_removals
    int64_t orphans
    int64_t refused
    int64_t other_groups


# What each worker says that it holds. Workers are small ints from 0. It has no mutex, and runs no user code.
@cython.final
cdef class AnnouncedIndex:
    cdef Runs runs
    cdef AnnouncedWorker* holders
    cdef Py_ssize_t capacity  # workers from here on hold nothing, and have no place in `matches`
    cdef Copies copies
    cdef uint32_t used_tiers  # those that any block was ever stored in
    cdef int64_t forgotten_blocks  # in the runs that wait to be freed
    cdef Py_ssize_t next_swept     # the run that is looked at next, in the search for them
    cdef bint has_namespaces  # whether any event has named one
    cdef EventCounts counts
    cdef Matches matches      # of the last `match`, in tokens
    cdef Matches in_memory    # for `match_tiers`: on the GPU or the host
    cdef Matches anywhere

    # `events` come from `event_types.check_events`. Only MemoryError is raised; the events before it stand.
    cdef int apply(self, int32_t worker, list events) except -1
    # `namespace` comes from `check_namespace`. Returns how many workers match.
    cdef Py_ssize_t match(self, object namespace, const uint32_t* tokens, Py_ssize_t length, uint32_t tiers) noexcept
    # As `match` on the GPU, plus a share of what follows in lower tiers: the further away the tier, the smaller.
    cdef Py_ssize_t match_tiers(self, object namespace, const uint32_t* tokens, Py_ssize_t length) noexcept
    # Its number may be used again at once. Of a large worker's runs, most are freed by later calls.
    cdef void remove_worker(self, int32_t worker) noexcept
    cdef void free_forgotten(self) noexcept
    # The worker's block that ends after `tokens` on the way to `block_hash`, or that one itself if it is not known.
    cdef uint64_t ancestor_of(self, int32_t worker, uint64_t block_hash, int64_t tokens) noexcept
    cdef dict stats(self)
    cdef int check(self) except -1

    # The rest are for a worker whose events have been applied.

    cdef inline uint32_t lifetime_of(self, int32_t worker) noexcept:
        return self.holders[worker].lifetime

    cdef inline uint32_t copies_of(self, int32_t worker, uint64_t block_hash) noexcept:
        cdef const AnnouncedWorker* holder = &self.holders[worker]
        cdef const BlockPlace* place
        cdef uint32_t copies = 0
        if holder.table.size and (place := table_bucket(&holder.table, block_hash)).run:
            copies = blocks_of(&self.runs.records[place.run])[place.index].copies
        if holder.strays.size and (place := table_bucket(&holder.strays, block_hash)).run:
            copies |= <uint32_t>place.index
        return copies

    cdef inline int64_t start_of(self, int32_t worker, uint64_t block_hash) noexcept:
        """The tokens before the block, or -1 if that is not known."""
        if not self.holders[worker].table.size:
            return -1
        cdef const BlockPlace* place = table_bucket(&self.holders[worker].table, block_hash)
        return depth_after(&self.runs.records[place.run], place.index) if place.run != NO_RUN else -1

    cdef inline int64_t guessed_end(self, int32_t worker, uint64_t block_hash) noexcept:
        """Of a stray, or -1."""
        cdef const BlockTable* strays = &self.holders[worker].strays
        return (max(table_bucket(strays, block_hash).run - 1, 0) or -1) if strays.size else -1

    cdef inline void guess_end(self, int32_t worker, uint64_t block_hash, int64_t tokens) noexcept:
        cdef BlockPlace* place
        if self.holders[worker].strays.size and (place := table_bucket(&self.holders[worker].strays, block_hash)).run:
            place.run = 1 + min(tokens, 1 << 30)

    cdef inline bint has_whole_prefixes(self, int32_t worker, BlockStored event) noexcept:
        """Whether the event is of the group that is followed, and that group keeps every block."""
        if event.group_index != NO_GROUP and event.group_index != self.holders[worker].group - 1:
            return False
        return event.full_attention and len(event.tokens) != 0

    cdef inline bint misses_blocks_of(self, int32_t worker) noexcept:
        """Whether a fair part of what the worker stores is out of sight, as below a prefix from before we listened."""
        return 32 * self.holders[worker].recent_orphans > self.holders[worker].recent_tokens

    cdef inline int64_t gpu_tokens_of(self, int32_t worker) noexcept:
        return self.holders[worker].gpu_tokens if worker < self.capacity else 0


# From None, True or False.
cdef Copies read_copies(object value, str name) except *


# Adds to `matches`, which are on the GPU, a share of what follows in lower tiers: the further away, the smaller.
cdef void add_lower_tiers(Matches matches, Matches in_memory, Matches anywhere) noexcept
