from libc.stdint cimport int32_t, uint32_t, uint64_t


# The index of the first word that differs, or `count`.
cdef size_t mismatch(const uint32_t* a, const uint32_t* b, size_t count) noexcept nogil
cdef size_t mismatch_wide(const uint32_t* a, const uint64_t* b, size_t count) noexcept nogil

# These four return the OR of their input, which tells whether every value was in range.
cdef uint32_t or_words(const uint32_t* source, size_t count) noexcept nogil
cdef uint64_t or_wide(const uint64_t* source, size_t count) noexcept nogil
cdef uint32_t copy_words(const uint32_t* source, uint32_t* target, size_t count) noexcept nogil
cdef uint64_t narrow_words(const uint64_t* source, uint32_t* target, size_t count) noexcept nogil

# Values of 1, 2 or 4 bytes, as words.
cdef void widen_words(const void* source, int item_bytes, uint32_t* target, size_t count) noexcept nogil

# How many of the `count` > 0 words count up from the first; and the reverse.
cdef size_t run_length(const uint32_t* words, size_t count) noexcept nogil
cdef void fill_run(uint32_t* target, uint32_t first, size_t count) noexcept nogil

# One unchained 64-bit digest for each of `count` consecutive blocks. The same in every process; not cryptographic.
cdef void digest_blocks(const void* source, size_t block_bytes, size_t count, uint64_t* digests) noexcept nogil

# The narrowest width in bytes that fits these characters of 2 or 4 bytes. If it is narrower, `target` gets them at it.
cdef int narrow_text(const void* source, int item_bytes, void* target, size_t count) noexcept nogil

# The first index from `start`, wrapping round, at which `max(floors[i], dues[i] - paid)` is least. Needs `count` > 0.
cdef size_t shortest_queue(
    const int32_t* floors, const int32_t* dues, int32_t paid, size_t count, size_t start
) noexcept nogil


cdef inline uint64_t mix(uint64_t value) noexcept nogil:
    """A bijection that spreads every input bit over the output."""
    value = (value ^ (value >> 32)) * 0xD6E8FEB86659FD93ULL
    value = (value ^ (value >> 32)) * 0xD6E8FEB86659FD93ULL
    return value ^ (value >> 32)
