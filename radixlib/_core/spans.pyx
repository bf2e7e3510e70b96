"""Growable rows of words: the storage of keys and slots."""

from libc.string cimport memcpy, memmove

from radixlib._core.kernels cimport fill_run, run_length
from radixlib._core.memory cimport allocate, deallocate, reallocate, shrink


cdef enum:
    SMALL_SLACK = 64      # words that are not worth a call to the allocator
    SHORTEST_PACKED = 256
    SHORTEST_MEAN_RUN = 32
    MOST_RUNS = 1024


# A packed span's block starts with the number of its runs, where the other form has its capacity.
cdef struct SlotRun:
    uint32_t first
    uint32_t length


cdef inline uint32_t* block_of(const Span* span) noexcept:
    if span.data == NULL:
        return NULL
    return span.data - 1 if is_packed(span) else span.data - span.skipped - 1


cdef size_t span_capacity(const Span* span) noexcept:
    if span.data == NULL:
        return 0
    return block_of(span)[0] * (2 if is_packed(span) else 1)


cdef inline void adopt_block(Span* span, void* block, size_t capacity) noexcept:
    (<uint32_t*>block)[0] = <uint32_t>capacity
    span.data = <uint32_t*>block + 1 + span.skipped


cdef int span_reserve(Span* span, size_t extra) except -1:
    if is_packed(span):
        return unpack(span, extra)
    cdef size_t needed = <size_t>span.skipped + span.length + extra
    if needed <= span_capacity(span):
        return 0
    if needed > UINT32_MAX:
        raise MemoryError
    cdef size_t capacity = min(needed + span.length // 4, <size_t>UINT32_MAX)
    adopt_block(span, reallocate(block_of(span), 4 * (capacity + 1)), capacity)
    return 0


cdef int span_append(Span* span, const uint32_t* words, size_t count) except -1:
    if count:
        span_reserve(span, count)
        memcpy(span.data + span.length, words, 4 * count)
        span.length += count
    return 0


cdef int span_append_part(Span* span, const Span* source, size_t start, size_t count) except -1:
    if count:
        span_reserve(span, count)
        span_read(source, start, count, span.data + span.length)
        span.length += count
    return 0


cdef void span_read(const Span* span, size_t start, size_t count, uint32_t* target) noexcept:
    if is_packed(span):
        read_runs(span, start, count, target)
    elif count:
        memcpy(target, span.data + start, 4 * count)


cdef void give_back_slack(Span* span) noexcept:
    cdef uint32_t* block = block_of(span)
    cdef size_t used
    if span.length == 0:
        span_free(span)
        return
    if span.skipped > span.length + SMALL_SLACK:
        memmove(block + 1, span.data, 4 * <size_t>span.length)
        span.data, span.skipped = block + 1, 0
    used = <size_t>span.skipped + span.length
    if block[0] - used > span.length // 4 + SMALL_SLACK:
        adopt_block(span, shrink(block, 4 * (used + 1)), used)


cdef void span_drop_back(Span* span, size_t count) noexcept:
    if is_packed(span):
        drop_runs(span, 0, count)
    elif count:
        span.length -= count
        give_back_slack(span)


cdef void span_drop_front(Span* span, size_t count) noexcept:
    if is_packed(span):
        drop_runs(span, count, 0)
    elif count:
        span.data += count
        span.skipped += count
        span.length -= count
        give_back_slack(span)


cdef void span_free(Span* span) noexcept:
    if span.data != NULL:
        deallocate(block_of(span))
    span[0] = Span(NULL, 0, 0)


# The packed form


cdef int span_pack(Span* span, const uint32_t* words, size_t count) except -1:
    cdef SlotRun runs[MOST_RUNS]
    cdef size_t found = 0, done = 0
    if count < SHORTEST_PACKED:
        return span_append(span, words, count)
    while done < count:
        if found == MOST_RUNS or found > done // SHORTEST_MEAN_RUN + 16:
            return span_append(span, words, count)
        runs[found] = SlotRun(words[done], run_length(words + done, count - done))
        done += runs[found].length
        found += 1
    cdef uint32_t* block = <uint32_t*>allocate(4 + found * sizeof(SlotRun))
    block[0] = found
    memcpy(block + 1, runs, found * sizeof(SlotRun))
    span[0] = Span(block + 1, count, UINT32_MAX)
    return 0


cdef int unpack(Span* span, size_t extra) except -1:
    cdef Span plain = Span(NULL, 0, 0)
    span_reserve(&plain, span.length + extra)
    span_append_part(&plain, span, 0, span.length)
    span_free(span)
    span[0] = plain
    return 0


cdef void read_runs(const Span* span, size_t start, size_t count, uint32_t* target) noexcept:
    """From the back, since it is tails that are read in small pieces."""
    cdef const SlotRun* run = <const SlotRun*>span.data + block_of(span)[0]
    cdef size_t first, stop = start + count, run_start = span.length
    while stop > start:
        run -= 1
        run_start -= run.length
        if run_start < stop:
            first = max(start, run_start)
            fill_run(target + (first - start), run.first + (first - run_start), stop - first)
            stop = first


cdef void drop_runs(Span* span, size_t front, size_t back) noexcept:
    cdef SlotRun* runs = <SlotRun*>span.data
    cdef size_t first = 0, last = block_of(span)[0] - 1
    span.length -= front + back
    if span.length == 0:
        span_free(span)
        return
    while back >= runs[last].length:
        back -= runs[last].length
        last -= 1
    runs[last].length -= back
    while front >= runs[first].length:
        front -= runs[first].length
        first += 1
    runs[first] = SlotRun(runs[first].first + front, runs[first].length - front)
    if first:
        memmove(runs, runs + first, (last + 1 - first) * sizeof(SlotRun))
    block_of(span)[0] = last + 1 - first
