"""One answer of a worker, as httptools parses it."""

from httptools import HttpParserError, HttpParserUpgrade, HttpResponseParser

MAX_HEAD_BYTES = 2**18  # and of anything else between two bytes of the body


class BadAnswerError(Exception):
    """What the worker sent is not one whole HTTP answer."""


class AnswerParser:
    """The `on_` methods are httptools' callbacks."""

    def __init__(self) -> None:
        self._parser: HttpResponseParser | None = HttpResponseParser(self)
        self.status = 0  # until the head is whole
        self.headers: list[tuple[str, str]] = []
        self.pieces: list[bytes] = []  # of the body, for the reader to take
        self.is_whole = self.allows_another = False
        # Then whole chunks may be taken from the socket, and the parser goes on after them.
        self.is_between_chunks = False
        self._has_framing = False  # without which the body ends when the connection does
        self._headway = 0  # bytes since the last piece of the body

    def feed(self, data: bytes) -> None:
        if self._parser is None:
            raise BadAnswerError
        self._headway += len(data)
        try:
            self._parser.feed_data(data)
        except (HttpParserError, HttpParserUpgrade):
            self.allows_another = False
            raise BadAnswerError from None
        if self._headway > MAX_HEAD_BYTES:
            raise BadAnswerError
        self.is_between_chunks &= data.endswith(b"\n\r\n")  # or a part of the next chunk's length has come too

    def feed_end(self) -> None:
        self.is_whole |= bool(self.status) and not self._has_framing
        self.close()

    def close(self) -> None:
        """The parser refers to this object, so both would wait for the garbage collector."""
        self._parser = None

    def on_message_begin(self) -> None:
        if self.is_whole:
            raise BadAnswerError

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:
            self._has_framing |= name.lower() in (b"content-length", b"transfer-encoding")
            self.headers.append((name.decode("latin-1"), value.decode(errors="surrogateescape").rstrip(" \t")))

    def on_headers_complete(self) -> None:
        assert self._parser is not None
        if (status := self._parser.get_status_code()) >= 200:
            self.status, self.allows_another = status, self._parser.should_keep_alive()
        else:
            self.headers.clear()

    def on_body(self, piece: bytes) -> None:
        self.pieces.append(piece)
        self._headway, self.is_between_chunks = 0, False

    def on_chunk_complete(self) -> None:
        self.is_between_chunks = True

    def on_message_complete(self) -> None:
        self.is_whole, self.is_between_chunks = bool(self.status), False
