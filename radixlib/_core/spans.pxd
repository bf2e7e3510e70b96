from libc.stdint cimport uint32_t


# An owned run of 32-bit words that can grow at its end and shrink at either end, in amortised constant time.
# All zeros is the empty span. Its block starts with one word that holds the block's capacity.
cdef struct Span:
    uint32_t* data
    uint32_t length
    uint32_t skipped  # words dropped from the front and not yet given back


cdef inline size_t span_capacity(const Span* span) noexcept:
    return (span.data - span.skipped - 1)[0] if span.data != NULL else 0


# Room for `extra` more words: exactly that in an empty span, with slack to grow in any other.
cdef int span_reserve(Span* span, size_t extra) except -1
# Cannot fail after a `span_reserve` of as much.
cdef int span_append(Span* span, const uint32_t* words, size_t count) except -1
cdef void span_drop_back(Span* span, size_t count) noexcept
cdef void span_drop_front(Span* span, size_t count) noexcept
cdef void span_free(Span* span) noexcept
