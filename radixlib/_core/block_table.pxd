from libc.stdint cimport int32_t, uint64_t


cdef extern from *:
    """
    #if defined(__GNUC__)
    #define rx_prefetch_entry(address) __builtin_prefetch(address, 1)
    #else
    #define rx_prefetch_entry(address) ((void)0)
    #endif
    """
    void prefetch_entry "rx_prefetch_entry"(const void* address) noexcept


# Where the block with this hash is: at `index` in a run.
cdef struct BlockPlace:
    uint64_t hash
    int32_t run  # 0 in an empty bucket
    int32_t index


# One worker's blocks by the engine's hash: linear probing, at most five eighths full. All zeros is the empty table.
cdef struct BlockTable:
    BlockPlace* buckets
    size_t capacity
    size_t size
    int shift


cdef int table_reserve(BlockTable* table, size_t extra) except -1
cdef void table_remove(BlockTable* table, uint64_t hash) noexcept
cdef void table_free(BlockTable* table) noexcept


cdef inline size_t table_home(const BlockTable* table, uint64_t hash) noexcept:
    return ((hash ^ (hash >> 32)) * 0x9E3779B97F4A7C15ULL) >> table.shift


cdef inline BlockPlace* table_bucket(const BlockTable* table, uint64_t hash) noexcept:
    """The bucket that holds `hash`, or the empty one where it belongs. The table must have buckets."""
    cdef size_t bucket = table_home(table, hash)
    while table.buckets[bucket].run and table.buckets[bucket].hash != hash:
        bucket = (bucket + 1) & (table.capacity - 1)
    return &table.buckets[bucket]


cdef inline void table_prefetch(const BlockTable* table, uint64_t hash) noexcept:
    prefetch_entry(&table.buckets[table_home(table, hash)])
