"""The table from an engine's block hashes to their places in the event index."""

from radixlib._core.memory cimport allocate_zeroed, deallocate


cdef int table_reserve(BlockTable* table, size_t extra) except -1:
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


cdef void table_remove(BlockTable* table, uint64_t hash) noexcept:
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


cdef void table_free(BlockTable* table) noexcept:
    deallocate(table.buckets)
    table[0] = BlockTable(NULL, 0, 0, 0)
