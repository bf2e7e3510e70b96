"""The connections on which requests go to the workers.

`aiohttp.ClientSession` would take over a third of the server's CPU time for a request, mostly on what a proxy must not
do: redirects, cookies, proxy variables and headers of its own. Nor could it lend a stream to the relay.
"""

import asyncio
import ssl
import time
from collections import defaultdict
from functools import lru_cache
from typing import cast

from yarl import URL

from radixlib.gateway import forwardable_headers
from radixlib.serve._delay import Delay
from radixlib.serve._http.answers import AnswerParser, BadAnswerError
from radixlib.serve._http.relay import Loan, Relay
from radixlib.serve._messages import Headers, WorkerConnectionError
from radixlib.serve._requests.wire import Client

IDLE_SECONDS = 3  # engines close an idle connection after 5 s, and a request sent at that moment would be lost
LINGER_SECONDS = 1
LIFETIME_SECONDS = 30  # after which a connection takes no more requests, so that a name's new address is followed
MAX_UNREAD_BYTES = 2**16
# After a stream has come back from the relay, it stays for so many reads. A loan costs about as much as four do.
READS_BETWEEN_LOANS = 8


class Connection(asyncio.Protocol):
    """A `WorkerConnection`."""

    _transport: asyncio.Transport
    _answer: AnswerParser

    def __init__(self, url: URL, idle: "Idle", pool: "Connections") -> None:
        self._prefix, self._host, self._idle = url.raw_path.rstrip("/"), url.raw_authority, idle
        self._pool, self._relay = pool, None if url.scheme == "https" else pool.relay
        self._loop = asyncio.get_running_loop()
        self._retires_at = time.monotonic() + LIFETIME_SECONDS
        self._expiry: Delay | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._error: Exception | None = None
        self._is_asked = self._is_released = False
        self._unread_bytes = self._reads_until_loan = self.relayed_chunks = 0
        self._loan: tuple[Relay, Loan, Client] | None = None
        self._relayed_at = 0.0

    def send(self, method: str, target: str, headers: Headers, data: bytes) -> None:
        """`target` and `headers` have passed a parser, so they hold no line break."""
        head = f"{method} {self._prefix}{target} HTTP/1.1\r\nHost: {self._host}\r\nContent-Length: {len(data)}\r\n"
        head += "".join([f"{name}: {value}\r\n" for name, value in headers]) + "\r\n"
        self._answer, self._is_asked, self._is_released, self._reads_until_loan = AnswerParser(), True, False, 0
        self.relayed_chunks = 0
        if not self._transport.is_closing():
            self._transport.writelines([head.encode(errors="surrogateescape"), data])

    async def read_head(self) -> tuple[int, Headers]:
        answer = self._answer
        while not answer.status:
            await self._news()
        headers = [pair for pair in forwardable_headers(answer.headers) if not is_servers_own(pair[0])]
        answer.headers.clear()
        return answer.status, headers

    async def read_some(self, client: Client | None = None, has_stop_reason: bool = False) -> bytes:
        answer = self._answer
        try:
            while not (answer.pieces or answer.is_whole):
                news = self._news()
                if client is not None and self._relay is not None and self._reads_until_loan <= 0:
                    # Not at once, since uvloop sends what was written only at the end of this pass.
                    self._loop.call_soon(self._lend, news, client, has_stop_reason)
                await news
        finally:
            if self._loan is not None:
                self._take_back()
        data = b"".join(answer.pieces)
        answer.pieces.clear()
        if self._unread_bytes > MAX_UNREAD_BYTES:
            self._set_reading(True)
        self._unread_bytes, self._reads_until_loan = 0, self._reads_until_loan - 1
        return data

    @property
    def relayed_at(self) -> float:
        return max(self._relayed_at, 0 if self._loan is None else self._loan[0].read_at(self._loan[1]))

    def time_out(self) -> None:
        self._fail(TimeoutError())

    def release(self) -> None:
        """The body's end is usually on its way, and then the connection can be used again."""
        self._is_released = True
        if self._answer.is_whole or self._error is not None:
            self._become_idle()
        else:
            self._expire_after(self._pool.lingering)

    def abort(self) -> None:
        self._idle.pop(self, None)
        self._expire_after(None)
        self._transport.abort()

    def claim(self) -> bool:
        """Whether a connection that was idle can take a request."""
        self._expire_after(None)
        return not (self._transport.is_closing() or time.monotonic() > self._retires_at)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if not self._is_asked:
            return self._fail(WorkerConnectionError(BadAnswerError()))
        try:
            self._answer.feed(data)
        except BadAnswerError as error:
            return self._fail(WorkerConnectionError(error))
        self._unread_bytes += len(data)
        if self._is_released and (self._answer.is_whole or self._answer.pieces):
            self._become_idle()
        elif self._unread_bytes > MAX_UNREAD_BYTES and self._answer.pieces:
            self._set_reading(False)
        self._wake()

    def connection_lost(self, error: Exception | None) -> None:
        if self._is_asked:
            self._answer.feed_end() if error is None and self._error is None else self._answer.close()
        self._fail(WorkerConnectionError(error or ConnectionAbortedError()))

    def _news(self) -> asyncio.Future[None]:
        if self._error is not None:
            error, self._error = self._error, WorkerConnectionError(ConnectionAbortedError())  # or it would keep frames
            raise error
        self._waiter = self._loop.create_future()
        return self._waiter

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def _set_reading(self, is_reading: bool) -> None:
        if not self._transport.is_closing():
            self._transport.resume_reading() if is_reading else self._transport.pause_reading()

    def _fail(self, error: Exception) -> None:
        """What has come until now can still be read."""
        self._error = self._error or error
        self.abort()
        self._wake()

    def _lend(self, news: asyncio.Future[None], client: Client, has_stop_reason: bool) -> None:
        """Only while the reader still waits for `news`, so that it is there to take the stream back."""
        if news.done() or self._relay is None or not self._answer.is_between_chunks or self._transport.is_closing():
            return
        if (socket := client.idle_socket()) is None:
            return
        own = self._transport.get_extra_info("socket").fileno()
        self._reads_until_loan = READS_BETWEEN_LOANS
        if (loan := self._relay.lend(own, socket, has_stop_reason, self._take_back)) is not None:
            self._loan = self._relay, loan, client
            self._set_reading(False)

    def _take_back(self) -> None:
        assert self._loan is not None
        (relay, loan, client), self._loan = self._loan, None
        try:
            unsent, unread, self._relayed_at, chunks = relay.take_back(loan)
        except MemoryError as error:
            return self._fail(WorkerConnectionError(error))
        self.relayed_chunks += chunks
        if unsent:
            client.write_chunks(unsent)
        self._set_reading(True)
        if unread:
            self.data_received(unread)

    def _become_idle(self) -> None:
        answer, self._is_asked = self._answer, False
        answer.close()
        is_clean = answer.is_whole and answer.allows_another and not answer.pieces and self._error is None
        if is_clean and not self._transport.get_write_buffer_size():
            self._idle[self], self._unread_bytes = None, 0
            self._expire_after(self._pool.idling)
        else:
            self.abort()

    def _expire_after(self, delay: Delay | None) -> None:
        if self._expiry is not None:
            self._expiry.cancel(self.abort)
        self._expiry = delay
        if delay is not None:
            delay.start(self.abort)


Idle = dict[Connection, None]  # the latest last


class Connections:
    def __init__(self, connect_seconds: float) -> None:
        self._connect_seconds = connect_seconds
        self._idle: defaultdict[str, Idle] = defaultdict(dict)
        self.relay: Relay | None = None
        self.lingering, self.idling = Delay(LINGER_SECONDS), Delay(IDLE_SECONDS)

    async def connect(self, base_url: str) -> Connection:
        idle = self._idle[base_url]
        while idle:
            connection, _ = idle.popitem()
            if connection.claim():
                return connection
            connection.abort()
        loop, url = asyncio.get_running_loop(), URL(base_url)
        try:
            async with asyncio.timeout(self._connect_seconds):
                _, connection = await loop.create_connection(
                    lambda: Connection(url, idle, self),
                    url.raw_host or "",
                    url.port or 0,
                    ssl=tls_for(url.scheme),
                )
        except OSError as error:
            raise WorkerConnectionError(error) from None
        return connection

    def close(self) -> None:
        for connection in [one for idle in self._idle.values() for one in idle]:
            connection.abort()
        if self.relay is not None:
            self.relay.close()


def is_servers_own(name: str) -> bool:
    """The request's id, and which web pages may read the answer. vLLM and SGLang let all do so."""
    return name.lower().startswith(("access-control-", "x-request-id"))


@lru_cache
def tls_for(scheme: str) -> ssl.SSLContext | None:
    return ssl.create_default_context() if scheme == "https" else None
