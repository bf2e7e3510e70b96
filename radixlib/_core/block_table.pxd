# The table from an engine's block hashes to their places.

from libc.stdint cimport int32_t, uint64_t

from radixlib._core.memory cimport allocate_zeroed, deallocate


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


# One engine's blocks by the engine's hash: linear probing, at most five eighths full. All zeros is the empty table.
cdef struct BlockTable:
    BlockPlace* buckets
    size_t capacity
    size_t size
    int shift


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


cdef inline int table_reserve(BlockTable* table, size_t extra) except -1:
    cdef size_t needed = table.size + extra, bucket
    if table.capacity and 8 * needed <= 5 * table.capacity:
        return 0
    cdef BlockTable larger = BlockTable(NULL, 16, table.size, 60)
    while 8 * needed > 5 * larger.capacity:
        larger.capacity *= 2
        larger.shift -= 1
    larger.buckets = <BlockPlace*>allocate_zeroed(larger.capacity * sizeof(BlockPlace))
    for bucket in range(table.capacity):
        if table.buckets[bucket].run:
            table_bucket(&larger, table.buckets[bucket].hash)[0] = table.buckets[bucket]
    deallocate(table.buckets)
    table[0] = larger
    return 0


cdef inline void table_remove(BlockTable* table, uint64_t hash) noexcept:
    """Later entries move back into the hole, so that the table never fills with tombstones."""
    cdef size_t mask = table.capacity - 1, hole = table_bucket(table, hash) - table.buckets
    cdef size_t bucket = (hole + 1) & mask
    while table.buckets[bucket].run:
        if (bucket - table_home(table, table.buckets[bucket].hash)) & mask >= (bucket - hole) & mask:
            table.buckets[hole] = table.buckets[bucket]
            hole = bucket
        bucket = (bucket + 1) & mask
    table.buckets[hole].run = 0
    table.size -= 1


cdef inline void table_free(BlockTable* table) noexcept:
    deallocate(table.buckets)
    table[0] = BlockTable(NULL, 0, 0, 0)
