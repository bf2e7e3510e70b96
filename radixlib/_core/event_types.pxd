cimport cython
from libc.stdint cimport int32_t, uint32_t, uint64_t


cdef enum:
    GPU = 0
    CPU = 1
    TIER_COUNT = 4
    NO_GROUP = -1
    MAX_GROUP = 65535


# Events are immutable, so whoever holds one may read its buffers without a lock.
cdef class KVEvent:
    pass


cdef class BlockEvent(KVEvent):
    cdef bytes hashes  # 64 bits a block
    cdef Py_ssize_t count
    cdef int tier_index
    cdef int32_t group_index


@cython.final
cdef class BlockStored(BlockEvent):
    cdef bytes tokens  # 32 bits a token; empty where the engine gave only the hashes
    cdef uint64_t parent
    cdef bint has_parent
    cdef bint counts_copies  # its engine announces, and later removes, each copy of a block on its own
    cdef readonly Py_ssize_t block_size
    cdef readonly object namespace
    cdef readonly bint full_attention
    cdef readonly str session_id


@cython.final
cdef class BlockRemoved(BlockEvent):
    pass


@cython.final
cdef class AllBlocksCleared(KVEvent):
    pass


@cython.final
cdef class EventsMissed(KVEvent):
    pass


# For compiled producers. The caller goes on to fill in a parent, a namespace or a group.
cdef BlockStored new_stored(bytes hashes, bytes tokens, Py_ssize_t block_size, int tier)
cdef BlockRemoved new_removed(bytes hashes, int tier)

cdef uint64_t read_hash(object value, str name) except? 0
cdef bytes read_hashes(object values)
cdef bytes read_tokens(object values)
cdef int read_tier(object name) except -1
# A list of the caller's events that nobody else can change. Runs the caller's iterator.
cpdef list check_events(object events)


cdef inline const uint64_t* hashes_of(BlockEvent event) noexcept:
    return <const uint64_t*><const char*>event.hashes


cdef inline const uint32_t* tokens_of(BlockStored event) noexcept:
    return <const uint32_t*><const char*>event.tokens
