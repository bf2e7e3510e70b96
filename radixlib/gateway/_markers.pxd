# Scans of server-sent events: where they end, and which of them a router has to read.

from libc.string cimport memcmp, strlen


cdef extern from *:
    """
    #ifdef __SSE2__
    #include <emmintrin.h>
    #define RX_IS(offset, byte) \\
        _mm_cmpeq_epi8(_mm_loadu_si128((const __m128i *)(text + at + (offset))), _mm_set1_epi8(byte))
    #endif

    /* The first position from `at` >= 2 that holds a quote two bytes after an o, a quote after an e, or a ] after an E.
     * Every word that `is_marker` looks for ends so, and little else does. `size` if there is none. */
    static Py_ssize_t rx_next_word_end(const char *text, Py_ssize_t at, Py_ssize_t size) {
    #ifdef __SSE2__
        for (; at + 16 <= size; at += 16) {
            __m128i quotes = _mm_and_si128(RX_IS(0, '"'), _mm_or_si128(RX_IS(-2, 'o'), RX_IS(-1, 'e')));
            int found = _mm_movemask_epi8(_mm_or_si128(quotes, _mm_and_si128(RX_IS(0, ']'), RX_IS(-1, 'E'))));
            if (found) return at + __builtin_ctz(found);
        }
    #endif
        for (; at < size; at++)
            if (text[at] == '"' ? text[at - 2] == 'o' || text[at - 1] == 'e' : text[at] == ']' && text[at - 1] == 'E')
                return at;
        return size;
    }
    """
    Py_ssize_t next_word_end "rx_next_word_end"(const char* text, Py_ssize_t at, Py_ssize_t size) noexcept nogil


cdef inline Py_ssize_t next_marker(const char* text, Py_ssize_t size, bint stopped) noexcept nogil:
    """Where the first word ends that marks one of an answer's last events; `size` if there is none."""
    cdef Py_ssize_t at = next_word_end(text, 2, size)
    while at < size and not is_marker(text, at, size, stopped):
        at = next_word_end(text, at + 1, size)
    return at


cdef inline bint is_marker(const char* text, Py_ssize_t at, Py_ssize_t size, bint stopped) noexcept nogil:
    """Whether the word that ends at `at` marks one of the last events. In generated text, every quote is escaped."""
    if ends_with(text, at, b'_reason"') or ends_with(text, at, b'"response"') or ends_with(text, at, b'"error"'):
        return not is_null(text, at + 1, size)
    if ends_with(text, at, b'"stop_type"'):
        return True
    if ends_with(text, at, b'"usage"'):  # engines can be asked to put it in every event
        return stopped and not is_null(text, at + 1, size)
    return ends_with(text, at, b"[DONE]") or ends_with(text, at, b'"message_stop"')


cdef inline bint ends_with(const char* text, Py_ssize_t at, const char* word) noexcept nogil:
    cdef Py_ssize_t length = strlen(word)
    return at + 1 >= length and memcmp(text + at + 1 - length, word, length) == 0


cdef inline bint is_null(const char* text, Py_ssize_t at, Py_ssize_t size) noexcept nogil:
    """Whether the key that ends before `at` has the value null."""
    while at < size and (text[at] == c":" or text[at] == c" "):
        at += 1
    return at < size and text[at] == c"n"


cdef inline bint ends_event(const char* text, Py_ssize_t at) noexcept nogil:
    """Whether the byte at `at` is the last of a blank line, with lines that end in LF, CRLF or CR."""
    if text[at] == c"\n":
        return at >= 1 and (text[at - 1] == c"\n" or (at >= 2 and text[at - 1] == c"\r" and text[at - 2] == c"\n"))
    return text[at] == c"\r" and at >= 1 and text[at - 1] == c"\r"


cdef inline Py_ssize_t next_border(const char* text, Py_ssize_t at, Py_ssize_t size) noexcept nogil:
    """Where the event that goes on at `at` ends; `size` if it does not."""
    while at < size and not ends_event(text, at):
        at += 1
    return min(at + 1, size)


cdef inline Py_ssize_t last_border(const char* text, Py_ssize_t start, Py_ssize_t end) noexcept nogil:
    """Where the last event to end between `start` and `end` does so; 0 if none does."""
    while end > start:
        if ends_event(text, end - 1):
            return end
        end -= 1
    return 0
