from libc.stdint cimport UINT32_MAX, uint32_t


# An owned row of 32-bit words that can grow at its end and shrink at either end, in amortised constant time.
# All zeros is the empty span. Its block starts with one word that holds the block's capacity.
#
# One that `span_pack` filled may be packed: it then keeps runs of consecutive values, as slots often are, and `data`
# is not its words. Every function here takes both forms; `span_reserve` and `span_append` unpack.
cdef struct Span:
    uint32_t* data
    uint32_t length
    uint32_t skipped  # words dropped from the front and not yet given back; all ones if packed


cdef inline bint is_packed(const Span* span) noexcept:
    return span.skipped == UINT32_MAX


cdef size_t span_capacity(const Span* span) noexcept
# Room for `extra` more words: exactly that in an empty span, with slack to grow in any other.
cdef int span_reserve(Span* span, size_t extra) except -1
# These two cannot fail after a `span_reserve` of as much.
cdef int span_append(Span* span, const uint32_t* words, size_t count) except -1
cdef int span_append_part(Span* span, const Span* source, size_t start, size_t count) except -1
# Fills an empty span.
cdef int span_pack(Span* span, const uint32_t* words, size_t count) except -1
cdef void span_read(const Span* span, size_t start, size_t count, uint32_t* target) noexcept
cdef void span_drop_back(Span* span, size_t count) noexcept
cdef void span_drop_front(Span* span, size_t count) noexcept
cdef void span_free(Span* span) noexcept
