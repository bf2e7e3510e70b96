"""The vector loops of simd.h, chosen once at import. RADIXLIB_PORTABLE=1 forces the portable ones."""

import os

from libc.stdint cimport uint8_t


cdef extern from "simd.h" nogil:
    ctypedef struct rx_kernels:
        const char* name
        size_t (*mismatch)(const uint32_t*, const uint32_t*, size_t) noexcept nogil
        uint32_t (*or32)(const uint32_t*, size_t) noexcept nogil
        uint32_t (*copy32)(const uint32_t*, uint32_t*, size_t) noexcept nogil
        uint64_t (*narrow)(const uint64_t*, uint32_t*, size_t) noexcept nogil
        void (*widen)(const void*, int, uint32_t*, size_t) noexcept nogil
        void (*digest)(const uint8_t*, size_t, size_t, uint64_t*) noexcept nogil
        int (*narrow_text)(const void*, int, void*, size_t) noexcept nogil
        size_t (*shortest_queue)(const int32_t*, const int32_t*, int32_t, size_t, size_t) noexcept nogil
        size_t (*run_length)(const uint32_t*, size_t) noexcept nogil
        void (*fill_run)(uint32_t*, uint32_t, size_t) noexcept nogil
        size_t (*mismatch_wide)(const uint32_t*, const uint64_t*, size_t) noexcept nogil
        uint64_t (*or64)(const uint64_t*, size_t) noexcept nogil

    rx_kernels rx_choose(bint portable)


cdef rx_kernels chosen = rx_choose(os.environ.get("RADIXLIB_PORTABLE", "0") not in ("", "0"))

PATH = chosen.name.decode("ascii")


cdef size_t mismatch(const uint32_t* a, const uint32_t* b, size_t count) noexcept nogil:
    return chosen.mismatch(a, b, count)


cdef size_t mismatch_wide(const uint32_t* a, const uint64_t* b, size_t count) noexcept nogil:
    return chosen.mismatch_wide(a, b, count)


cdef uint64_t or_wide(const uint64_t* source, size_t count) noexcept nogil:
    return chosen.or64(source, count)


cdef uint32_t or_words(const uint32_t* source, size_t count) noexcept nogil:
    return chosen.or32(source, count)


cdef uint32_t copy_words(const uint32_t* source, uint32_t* target, size_t count) noexcept nogil:
    return chosen.copy32(source, target, count)


cdef uint64_t narrow_words(const uint64_t* source, uint32_t* target, size_t count) noexcept nogil:
    return chosen.narrow(source, target, count)


cdef void widen_words(const void* source, int item_bytes, uint32_t* target, size_t count) noexcept nogil:
    chosen.widen(source, item_bytes, target, count)


cdef size_t run_length(const uint32_t* words, size_t count) noexcept nogil:
    return chosen.run_length(words, count)


cdef void fill_run(uint32_t* target, uint32_t first, size_t count) noexcept nogil:
    chosen.fill_run(target, first, count)


cdef void digest_blocks(const void* source, size_t block_bytes, size_t count, uint64_t* digests) noexcept nogil:
    chosen.digest(<const uint8_t*>source, block_bytes, count, digests)


cdef int narrow_text(const void* source, int item_bytes, void* target, size_t count) noexcept nogil:
    return chosen.narrow_text(source, item_bytes, target, count)


cdef size_t shortest_queue(
    const int32_t* floors, const int32_t* dues, int32_t paid, size_t count, size_t start
) noexcept nogil:
    return chosen.shortest_queue(floors, dues, paid, count, start)
