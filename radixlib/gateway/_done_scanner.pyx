"""Byte scans of a response stream."""

cimport cython
from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_CheckBuffer, PyObject_GetBuffer
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_GET_SIZE
from libc.string cimport memchr, memcmp, memcpy, memset


cdef enum:
    # The end line with a line break on each side has 14 bytes, so at most 13 can lie on one side of a chunk border.
    OVERLAP = 13


@cython.final
cdef class DoneScanner:
    """DoneScanner()\n--\n\nFinds the `data: [DONE]` line that ends one stream of server-sent events."""

    cdef char recent[OVERLAP]  # the last bytes of the stream so far
    cdef bint done

    def __cinit__(self):
        memset(self.recent, c"\n", OVERLAP)

    def feed(self, chunk, /):
        """Take the next bytes. True once the end line and its line break have arrived, and from then on."""
        cdef Py_buffer view
        if type(chunk) is bytes:
            return self.scan(PyBytes_AS_STRING(chunk), PyBytes_GET_SIZE(chunk))
        if not PyObject_CheckBuffer(chunk):
            raise TypeError(f"chunk must be bytes, not {type(chunk).__name__}")
        if not memoryview(chunk).c_contiguous:
            chunk = memoryview(chunk).tobytes()
        PyObject_GetBuffer(chunk, &view, PyBUF_SIMPLE)
        cdef bint done = self.scan(<const char*>view.buf, view.len)
        PyBuffer_Release(&view)
        return done

    def __repr__(self):
        return f"<DoneScanner {'done' if self.done else 'waiting'}>"

    cdef bint scan(self, const char* chunk, Py_ssize_t size) noexcept:
        cdef char seam[2 * OVERLAP]
        cdef Py_ssize_t head = min(size, <Py_ssize_t>OVERLAP)
        with cython.critical_section(self):
            if size and not self.done:
                memcpy(seam, self.recent, OVERLAP)
                memcpy(seam + OVERLAP, chunk, head)
                self.done = has_end_line(seam, OVERLAP + head) or has_end_line(chunk, size)
                memcpy(self.recent, chunk + size - OVERLAP if size > OVERLAP else seam + head, OVERLAP)
            return self.done


cdef inline bint is_line_break(char byte) noexcept nogil:
    return byte == c"\n" or byte == c"\r"


cdef bint has_end_line(const char* text, Py_ssize_t size) noexcept nogil:
    """Hops from one N to the next with libc's vectorised memchr: that letter is rare in JSON."""
    cdef Py_ssize_t letter = 8, field
    cdef const char* found
    while letter + 4 < size:
        found = <const char*>memchr(text + letter + 1, c"N", size - letter - 4)
        if found == NULL:
            break
        letter = found - text
        if memcmp(found - 3, b"[DONE]", 6) == 0 and is_line_break(found[3]):
            field = letter - 8 - (text[letter - 4] == c" ")  # the space after the colon is optional
            if field > 0 and memcmp(text + field, b"data:", 5) == 0 and is_line_break(text[field - 1]):
                return True
    return False
