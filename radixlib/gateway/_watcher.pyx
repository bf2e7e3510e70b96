"""Finds the few events of an answer that a router learns from, and passes over the rest."""

import json

cimport cython
from cpython.bytearray cimport PyByteArray_AS_STRING, PyByteArray_GET_SIZE, PyByteArray_Resize
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_GET_SIZE
from libc.string cimport memcmp, memcpy, strlen

from radixlib.gateway._dialects cimport News, read_event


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


cdef object parse_json = json.JSONDecoder().raw_decode

cdef enum:
    MAX_HELD = 1 << 26  # bytes of one event, or of a whole answer

cdef enum Layout:
    NOT_KNOWN
    EVENTS
    WHOLE


@cython.final
@cython.no_gc
cdef class AnswerWatcher:
    """AnswerWatcher()\n--\n\nFollows one answer, streamed or whole, as a proxy passes its bytes on.

    It knows the chat, completions, Responses, Anthropic, SGLang and llama.cpp dialects by their content.
    Where the chunks begin and end makes no difference. Bytes that it cannot read are passed over, and never raise.
    """

    cdef readonly bint started
    """Whether a generated token has come: text, reasoning or a tool call, but not a role or a comment."""
    cdef readonly bint done
    """Whether the answer has come to its end."""
    cdef readonly object id
    """The response's id, or None."""
    cdef readonly object stop_reason
    """Why the answer stopped, in the engine's word, or None."""
    cdef readonly object error
    """The message of an error that the engine reported inside the answer, or None."""
    cdef readonly object error_status
    """The HTTP status that this error stands for, or None if it does not say."""
    cdef readonly object prompt_tokens
    """The engine's count of the prompt's tokens, the cached ones included, or None."""
    cdef readonly object cached_tokens
    """How many of them the engine had in its cache, or None."""
    cdef readonly object output_tokens
    """The engine's count of the answer's tokens, or None."""

    cdef Layout layout
    cdef bytearray held  # the event, or the whole answer, that has not ended yet
    cdef bint overflowed  # it outgrew MAX_HELD, so only its last bytes are held
    cdef Py_ssize_t parsed

    def __cinit__(self):
        self.held = bytearray()

    def __init__(self):
        pass

    def feed(self, chunk, /):
        """Take the next bytes, and return `done`. A stream is done with the blank line after its last event."""
        if type(chunk) is not bytes:
            try:
                chunk = memoryview(chunk).tobytes()
            except TypeError:
                raise TypeError(f"chunk must be bytes, not {type(chunk).__name__}") from None
        with cython.critical_section(self):
            if self.layout == NOT_KNOWN:
                chunk = self.tell_layout(chunk)
            if not self.done:
                self.take(chunk)
            return self.done

    def close(self):
        """The body has ended: read what is left, and return `done`. A whole answer is read only now."""
        with cython.critical_section(self):
            rest, self.held = bytes(self.held), bytearray()
            if rest and not self.done and not self.overflowed:
                if self.layout == WHOLE:
                    self.done = self.read_json(rest)
                else:
                    self.read_events(rest, len(rest))
            return self.done

    @property
    def _parsed(self):
        """How many events were parsed, for tests."""
        return self.parsed

    def __repr__(self):
        state = "done" if self.done else "started" if self.started else "waiting"
        return f"<AnswerWatcher {state}: id={self.id!r}, stop_reason={self.stop_reason!r}>"

    cdef bytes tell_layout(self, bytes chunk):
        """The chunk without the white space or byte-order mark that may open a body."""
        chunk = chunk.lstrip(b" \t\r\n\xef\xbb\xbf")
        if chunk:
            self.layout = WHOLE if chunk.startswith((b"{", b"[")) else EVENTS
        return chunk

    cdef int take(self, bytes chunk) except -1:
        cdef const char* text = PyBytes_AS_STRING(chunk)
        cdef Py_ssize_t size = PyBytes_GET_SIZE(chunk), before = PyByteArray_GET_SIZE(self.held), end
        cdef bytearray joined
        if self.layout == EVENTS and before == 0:  # as a rule a chunk holds whole events, and nothing is copied
            end = last_border(text, 0, size)
            self.hold(text + end, size - end)
            self.read_events(text, end)
        else:
            self.hold(text, size)
            end = last_border(self.held, before, before + size) if self.layout == EVENTS else 0
            if end:
                joined, self.held = self.held, self.held[end:]
                before = next_border(joined, before, end) if self.overflowed else 0
                self.overflowed = False
                self.read_events(PyByteArray_AS_STRING(joined) + before, end - before)
        if PyByteArray_GET_SIZE(self.held) > MAX_HELD:
            self.held, self.overflowed = self.held[len(self.held) - 2:], True
        return 0

    cdef inline int hold(self, const char* text, Py_ssize_t size) except -1:
        cdef Py_ssize_t before = PyByteArray_GET_SIZE(self.held)
        if size:
            PyByteArray_Resize(self.held, before + size)
            memcpy(PyByteArray_AS_STRING(self.held) + before, text, size)
        return 0

    cdef int read_events(self, const char* text, Py_ssize_t size) except -1:
        """Parses each event up to the first token, and from then on only those that hold a marker."""
        cdef Py_ssize_t start = 0, end, at
        while start < size and not self.done:
            at = start
            if self.started:
                at = next_word_end(text, start + 2, size)
                while at < size and not is_marker(text + start, at - start, size - start, self.stop_reason is not None):
                    at = next_word_end(text, at + 1, size)
                if at == size:
                    break
                start += last_border(text + start, 0, at - start)
            end = start + next_border(text + start, at - start, size - start)
            self.read_data(text[start:end])
            start = end
        return 0

    cdef int read_data(self, bytes event) except -1:
        data = b"\n".join([line[5:] for line in event.splitlines() if line.startswith(b"data:")]).strip()
        if data == b"[DONE]":
            self.done = True
        elif data:
            self.read_json(data)
        return 0

    cdef bint read_json(self, bytes data) except -1:
        self.parsed += 1
        cdef str text = data.decode("utf-8", "replace")
        try:
            value, end = parse_json(text)
        except (ValueError, RecursionError):
            return False
        if text[end:].strip():
            return False
        cdef News news = read_event(value)
        self.started |= news.has_token
        self.done |= news.is_last
        self.id = self.id or news.id
        self.stop_reason = news.stop_reason or self.stop_reason
        if self.error is None:
            self.error, self.error_status = news.error, news.error_status
        if news.prompt_tokens is not None:
            self.prompt_tokens = news.prompt_tokens
        if news.cached_tokens is not None:
            self.cached_tokens = news.cached_tokens
        if news.output_tokens is not None:
            self.output_tokens = news.output_tokens
        return True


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
