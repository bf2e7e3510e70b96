"""Growable runs of words: the storage of keys and slots."""

from libc.stdint cimport UINT32_MAX
from libc.string cimport memcpy, memmove

from radixlib._core.memory cimport deallocate, reallocate, shrink


# Slack below this many words is not worth a call to the allocator.
cdef size_t SMALL_SLACK = 64


cdef inline uint32_t* block_of(const Span* span) noexcept:
    return span.data - span.skipped - 1 if span.data != NULL else NULL


cdef inline void adopt_block(Span* span, void* block, size_t capacity) noexcept:
    (<uint32_t*>block)[0] = <uint32_t>capacity
    span.data = <uint32_t*>block + 1 + span.skipped


cdef int span_reserve(Span* span, size_t extra) except -1:
    cdef size_t needed = <size_t>span.skipped + span.length + extra
    if needed <= span_capacity(span):
        return 0
    if needed > UINT32_MAX:
        raise MemoryError
    cdef size_t capacity = min(needed + span.length // 8, <size_t>UINT32_MAX)
    adopt_block(span, reallocate(block_of(span), 4 * (capacity + 1)), capacity)
    return 0


cdef int span_append(Span* span, const uint32_t* words, size_t count) except -1:
    if count:
        span_reserve(span, count)
        memcpy(span.data + span.length, words, 4 * count)
        span.length += count
    return 0


cdef void give_back_slack(Span* span) noexcept:
    cdef uint32_t* block = block_of(span)
    cdef size_t used
    if span.length == 0:
        span_free(span)
        return
    if span.skipped > span.length // 2 + SMALL_SLACK:
        memmove(block + 1, span.data, 4 * <size_t>span.length)
        span.data, span.skipped = block + 1, 0
    used = <size_t>span.skipped + span.length
    if block[0] - used > span.length // 4 + SMALL_SLACK:
        adopt_block(span, shrink(block, 4 * (used + 1)), used)


cdef void span_drop_back(Span* span, size_t count) noexcept:
    if count:
        span.length -= count
        give_back_slack(span)


cdef void span_drop_front(Span* span, size_t count) noexcept:
    if count:
        span.data += count
        span.skipped += count
        span.length -= count
        give_back_slack(span)


cdef void span_free(Span* span) noexcept:
    if span.data != NULL:
        deallocate(block_of(span))
    span[0] = Span(NULL, 0, 0)
