"""The vLLM advisor's work for each block. It is outside `vllm/`, which cannot be imported without the engine."""

cimport cython
from libc.stdint cimport int32_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy

from radixlib._core.arguments cimport check_int
from radixlib._core.block_table cimport (
    BlockPlace,
    BlockTable,
    table_bucket,
    table_free,
    table_prefetch,
    table_remove,
    table_reserve,
)
from radixlib._core.ids cimport MAX_LENGTH, TOKEN_BITS, Ids, new_slots, slots_data
from radixlib._core.memory cimport deallocate, reallocate

import numpy as np


cdef enum:
    HASH_BYTES = 8  # of a block's hash that are read
    HASH_WORDS = 2
    GROUP_BYTES = 4  # at the end of a block's key in vLLM's table
    AHEAD = 8  # blocks by which the table is prefetched
    NO_BLOCK = -1


cdef inline uint64_t hash_in(bytes name) except? 0:
    cdef uint64_t value
    if len(name) < HASH_BYTES:
        raise ValueError(f"a block's hash has only {len(name)} bytes")
    memcpy(&value, <const char*>name, HASH_BYTES)
    return value


cdef inline Py_ssize_t group_in(bytes key) noexcept:
    """Of a key that `hash_in` has accepted."""
    cdef Py_ssize_t group = 0, i
    for i in range(len(key) - GROUP_BYTES, len(key)):
        group = group << 8 | (<const uint8_t*>key)[i]
    return group


def tree_key(list hashes not None):
    """Two words for each block."""
    words = new_slots(HASH_WORDS * len(hashes))
    for i in range(len(hashes)):
        (<uint64_t*>slots_data(words))[i] = hash_in(hashes[i])
    return words.view(np.uint32)


@cython.final
cdef class Tickets:
    """Numbers the ranked hashes, and knows for each the blocks that were freed with it, one in each KV group.

    vLLM may hit or reuse such a block at any time, so a record counts only while the block is free and has that hash.
    """

    cdef list blocks  # the pool's, by id
    cdef Py_ssize_t groups
    cdef BlockTable table  # a place's `run` is the hash's position in its prompt, from 1, and `index` its ticket
    cdef uint64_t* hashes  # by ticket
    cdef int32_t* block_ids  # by ticket and group
    cdef uint32_t* unused  # a stack
    cdef Py_ssize_t unused_count, capacity
    cdef Ids ids

    def __cinit__(self, list blocks not None, groups):
        self.blocks, self.groups = blocks, check_int(groups, "groups", 1, 2**16)
        self.ids = Ids("ids", TOKEN_BITS)
        table_reserve(&self.table, 1)

    def __dealloc__(self):
        table_free(&self.table)
        deallocate(self.hashes)
        deallocate(self.block_ids)
        deallocate(self.unused)

    def __len__(self):
        return self.capacity - self.unused_count

    def offer(self, count):
        """Unused tickets. `issue` takes the last of them."""
        cdef Py_ssize_t wanted = check_int(count, "count", 0, MAX_LENGTH)
        self.reserve(wanted)
        tickets = new_slots(wanted)
        if wanted:
            memcpy(slots_data(tickets), self.unused + self.unused_count - wanted, wanted * sizeof(uint32_t))
        return tickets

    def issue(self, key, position):
        """`key` is a `tree_key` of new hashes, which follow `position` others in their prompt."""
        cdef Py_ssize_t first = check_int(position, "position", 0, MAX_LENGTH), i
        self.ids.read(key, False)
        cdef Py_ssize_t count = self.ids.length // HASH_WORDS
        cdef const uint64_t* hashes = <const uint64_t*>self.ids.data
        cdef BlockPlace* place
        cdef uint32_t ticket
        self.reserve(count)
        table_reserve(&self.table, count)
        self.unused_count -= count
        for i in range(count):
            table_prefetch(&self.table, hashes[min(i + AHEAD, count - 1)])
            ticket = self.unused[self.unused_count + i]
            self.hashes[ticket] = hashes[i]
            for group in range(self.groups):
                self.block_ids[ticket * self.groups + group] = NO_BLOCK
            place = table_bucket(&self.table, hashes[i])
            self.table.size += not place.run
            place[0] = BlockPlace(hashes[i], first + i + 1, ticket)

    def record(self, list freed not None, serving):
        """Returns the free blocks that are of no use: their hash is not ranked, or hits go to another block with it.

        `serving` is vLLM's look-up of a key.
        """
        cdef list keys = [block.block_hash for block in freed], useless = []
        cdef Py_ssize_t i, at
        cdef int32_t block_id, other_id
        for i in range(min(len(keys), len(freed))):
            if i + AHEAD < len(keys) and keys[i + AHEAD] is not None:
                table_prefetch(&self.table, hash_in(keys[i + AHEAD]))
            block, key = freed[i], keys[i]
            at = -1 if key is None else self.record_of(key)
            if at < 0:
                useless.append(block)
                continue
            block_id, other_id = block.block_id, self.block_ids[at]
            if other_id != NO_BLOCK and other_id != block_id:
                other = self.block(other_id)
                if other.block_hash == key and serving(key) is not block:
                    useless.append(block)
                    continue
                if other.block_hash == key and other.prev_free_block is not None:
                    useless.append(other)
            self.block_ids[at] = block_id
        return useless

    def redeem(self, tickets):
        """Their hashes are no longer ranked. Returns their free blocks; as in vLLM, each comes before its parent."""
        self.ids.read(tickets, False)
        cdef Py_ssize_t count = self.ids.length, i
        if count > len(self) or any([self.ids.data[i] >= self.capacity for i in range(count)]):
            raise ValueError("these tickets were not issued")
        redeemed, positions = new_slots(count), new_slots(count)
        cdef uint32_t ticket
        cdef BlockPlace* place
        for i in range(count):
            table_prefetch(&self.table, self.hashes[self.ids.data[min(i + AHEAD, count - 1)]])
            slots_data(redeemed)[i] = self.unused[self.unused_count + i] = ticket = self.ids.data[i]
            place = table_bucket(&self.table, self.hashes[ticket])
            slots_data(positions)[i] = place.run
            if place.run:
                table_remove(&self.table, place.hash)
        self.unused_count += count

        redeemed = redeemed[np.argsort(-positions, kind="stable")]
        cdef list free = []
        for i in range(count):
            ticket = slots_data(redeemed)[i]
            for group in range(self.groups):
                if self.block_ids[ticket * self.groups + group] != NO_BLOCK:
                    block = self.block(self.block_ids[ticket * self.groups + group])
                    key = None if block.prev_free_block is None else block.block_hash
                    if key is not None and hash_in(key) == self.hashes[ticket] and group_in(key) == group:
                        free.append(block)
        return free

    @cython.boundscheck(True)
    cdef object block(self, int32_t block_id):
        return self.blocks[block_id]

    cdef Py_ssize_t record_of(self, bytes key) except -2:
        """The place in `block_ids` for a block with this key, or -1 if its hash is not ranked."""
        cdef BlockPlace* place = table_bucket(&self.table, hash_in(key))
        cdef Py_ssize_t group = group_in(key)
        if group >= self.groups:
            raise ValueError(f"a block is of KV group {group}, but there are {self.groups}")
        return place.index * self.groups + group if place.run else -1

    cdef int reserve(self, Py_ssize_t count) except -1:
        if count <= self.unused_count:
            return 0
        cdef Py_ssize_t capacity = max(self.capacity * 3 // 2, self.capacity + count), ticket, group
        self.hashes = <uint64_t*>reallocate(self.hashes, capacity * sizeof(uint64_t))
        self.block_ids = <int32_t*>reallocate(self.block_ids, capacity * self.groups * sizeof(int32_t))
        self.unused = <uint32_t*>reallocate(self.unused, capacity * sizeof(uint32_t))
        for ticket in range(self.capacity, capacity):
            self.hashes[ticket], self.unused[self.unused_count] = 0, ticket
            self.unused_count += 1
            for group in range(self.groups):
                self.block_ids[ticket * self.groups + group] = NO_BLOCK
        self.capacity = capacity
        return 0
