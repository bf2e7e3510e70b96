"""One answer of a worker, as httptools parses it."""

cimport cython

from httptools import HttpParserError, HttpParserUpgrade, HttpResponseParser


cdef Py_ssize_t MAX_HEAD_BYTES = 1 << 18  # and of anything else between two bytes of the body


class BadAnswerError(Exception):
    """What the worker sent is not one whole HTTP answer."""


@cython.final
cdef class AnswerParser:
    """The `on_` methods are httptools' callbacks."""

    cdef readonly int status  # 0 until the head is whole
    cdef readonly list headers
    cdef readonly list pieces  # of the body, for the reader to take
    cdef readonly bint is_whole
    cdef readonly bint allows_another
    cdef readonly bint is_between_chunks  # whole chunks may then be taken from the socket, and the parser goes on after
    cdef object parser
    cdef bint has_framing  # without which the body ends when the connection does
    cdef Py_ssize_t headway  # bytes since the last piece of the body

    def __cinit__(self):
        self.parser, self.headers, self.pieces = HttpResponseParser(self), [], []

    def feed(self, bytes data not None):
        if self.parser is None:
            raise BadAnswerError
        self.headway += len(data)
        try:
            self.parser.feed_data(data)
        except (HttpParserError, HttpParserUpgrade):
            self.allows_another = False
            raise BadAnswerError from None
        if self.headway > MAX_HEAD_BYTES:
            raise BadAnswerError
        self.is_between_chunks &= data.endswith(b"\n\r\n")  # or a part of the next chunk's length has come too

    def feed_end(self):
        self.is_whole |= bool(self.status) and not self.has_framing
        self.close()

    def close(self):
        """The parser refers to this object, so both would wait for the garbage collector."""
        self.parser = None

    def on_message_begin(self):
        if self.is_whole:
            raise BadAnswerError

    def on_header(self, bytes name not None, bytes value not None):
        if not self.status:
            self.has_framing |= name.lower() in (b"content-length", b"transfer-encoding")
            self.headers.append((name.decode("latin-1"), value.decode("utf-8", "surrogateescape").rstrip(" \t")))

    def on_headers_complete(self):
        cdef int status = self.parser.get_status_code()
        if status >= 200:
            self.status, self.allows_another = status, self.parser.should_keep_alive()
        else:
            self.headers.clear()

    def on_body(self, piece):
        self.pieces.append(piece)
        self.headway, self.is_between_chunks = 0, False

    def on_chunk_complete(self):
        self.is_between_chunks = True

    def on_message_complete(self):
        self.is_whole, self.is_between_chunks = bool(self.status), False
