"""Finds the few events of an answer that a router learns from, and passes over the rest."""

import json

cimport cython
from cpython.bytearray cimport PyByteArray_AS_STRING, PyByteArray_GET_SIZE, PyByteArray_Resize
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_GET_SIZE
from libc.string cimport memcpy

from radixlib.gateway._dialects cimport News, read_event
from radixlib.gateway._markers cimport last_border, next_border, next_marker
from radixlib.gateway._thinning cimport KEPT_BYTES, Thinning, start_thinning, thin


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
    Of a long answer it keeps only an outline, so megabytes of log probabilities cost little time and no memory.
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
    cdef Thinning thinning  # of a whole answer
    cdef bint overflowed  # it outgrew MAX_HELD, so only its last bytes are held
    cdef Py_ssize_t parsed

    def __cinit__(self):
        self.held, self.thinning = bytearray(), start_thinning()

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
        if self.layout == WHOLE:
            thin(&self.thinning, text, size, self.held)
        elif before == 0:  # as a rule a chunk holds whole events, and nothing is copied
            end = last_border(text, 0, size)
            self.hold(text + end, size - end)
            self.read_events(text, end)
        else:
            self.hold(text, size)
            end = last_border(self.held, before, before + size)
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
                at += next_marker(text + start, size - start, self.stop_reason is not None)
                if at == size:
                    break
                start += last_border(text + start, 0, at - start)
            end = start + next_border(text + start, at - start, size - start)
            self.read_data(text[start:end])
            start = end
        return 0

    cdef int read_data(self, bytes event) except -1:
        data = b"\n".join([line[5:] for line in event.splitlines() if line.startswith(b"data:")]).strip()
        cdef Thinning thinning = start_thinning()
        cdef bytearray thinned
        if data == b"[DONE]":
            self.done = True
        elif len(data) > KEPT_BYTES:
            thinned = bytearray()
            thin(&thinning, <bytes>data, len(data), thinned)
            self.read_json(bytes(thinned))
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
