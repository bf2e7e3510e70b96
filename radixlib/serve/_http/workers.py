"""The connections on which requests go to the workers.

`aiohttp.ClientSession` would take over a third of the server's CPU time for a request, mostly on what a proxy must not
do: redirects, cookies, proxy variables and headers of its own. So this drives aiohttp's client protocol directly.
"""

import asyncio
import ssl
import time
from collections import defaultdict
from functools import lru_cache

import aiohttp
from aiohttp.client_proto import ResponseHandler
from aiohttp.http import HttpProcessingError
from yarl import URL

from radixlib.gateway import forwardable_headers
from radixlib.serve._messages import Headers, WorkerConnectionError

NETWORK_ERRORS = (aiohttp.ClientError, aiohttp.EofStream, HttpProcessingError, OSError)
CONNECT_SECONDS = 5
IDLE_SECONDS = 3  # engines close an idle connection after 5 s, and a request sent at that moment would be lost
LINGER_SECONDS = 1
LIFETIME_SECONDS = 30  # after which a connection takes no more requests, so that a name's new address is followed


class Connection:
    """A `WorkerConnection`."""

    def __init__(self, url: URL, transport: asyncio.Transport, protocol: ResponseHandler, idle: "Idle") -> None:
        self._transport, self._protocol, self._idle = transport, protocol, idle
        self._prefix, self._host = url.raw_path.rstrip("/"), url.raw_authority
        self.body: aiohttp.StreamReader = aiohttp.EMPTY_PAYLOAD  # of the latest answer
        self._expiry: asyncio.TimerHandle | None = None
        self._retires_at = time.monotonic() + LIFETIME_SECONDS
        protocol.set_response_params(read_until_eof=True, auto_decompress=False)

    async def send(self, method: str, target: str, headers: Headers, data: bytes) -> tuple[int, Headers]:
        """`target` and `headers` have passed a parser, so they hold no line break."""
        head = f"{method} {self._prefix}{target} HTTP/1.1\r\nHost: {self._host}\r\nContent-Length: {len(data)}\r\n"
        head += "".join([f"{name}: {value}\r\n" for name, value in headers]) + "\r\n"
        try:
            self._transport.writelines([head.encode(errors="surrogateescape"), data])
            while True:
                message, self.body = await self._protocol.read()
                if message.code >= 200:
                    return message.code, [pair for pair in forwardable_headers(message.headers) if not is_cors(pair[0])]
        except NETWORK_ERRORS as error:
            raise translated(error) from None

    async def read_some(self) -> bytes:
        try:
            return await self.body.readany()
        except NETWORK_ERRORS as error:
            raise translated(error) from None

    async def read_all(self) -> bytes:
        try:
            return await self.body.read()
        except NETWORK_ERRORS as error:
            raise translated(error) from None

    def time_out(self) -> None:
        self._protocol.set_exception(TimeoutError())
        self.body.set_exception(TimeoutError())

    def release(self) -> None:
        """The body's end is usually on its way, and then the connection can be used again."""
        if not self.body.is_eof():
            self._expire_in(LINGER_SECONDS)
        self.body.on_eof(self._become_idle)

    def abort(self) -> None:
        self._idle.pop(self, None)
        self._expire_in(None)
        self._transport.abort()

    def claim(self) -> bool:
        """Whether a connection that was idle can take a request."""
        self._expire_in(None)
        return not (self._transport.is_closing() or self._protocol.should_close or time.monotonic() > self._retires_at)

    def _become_idle(self) -> None:
        if self.body.at_eof() and not self._transport.get_write_buffer_size():
            self._idle[self] = None
            self._expire_in(IDLE_SECONDS)
        else:
            self.abort()

    def _expire_in(self, seconds: float | None) -> None:
        if self._expiry is not None:
            self._expiry.cancel()
        self._expiry = None if seconds is None else asyncio.get_running_loop().call_later(seconds, self.abort)


Idle = dict[Connection, None]  # the latest last


class Connections:
    def __init__(self) -> None:
        self._idle: defaultdict[str, Idle] = defaultdict(dict)

    async def connect(self, base_url: str) -> Connection:
        idle = self._idle[base_url]
        while idle:
            connection, _ = idle.popitem()
            if connection.claim():
                return connection
            connection.abort()
        loop, url = asyncio.get_running_loop(), URL(base_url)
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                transport, protocol = await loop.create_connection(
                    lambda: ResponseHandler(loop), url.raw_host or "", url.port or 0, ssl=tls_for(url.scheme)
                )
        except NETWORK_ERRORS as error:
            raise WorkerConnectionError(error) from None
        return Connection(url, transport, protocol, idle)

    def close(self) -> None:
        for connection in [one for idle in self._idle.values() for one in idle]:
            connection.abort()


def is_cors(name: str) -> bool:
    """vLLM and SGLang let every web page read their answers. Here that is the server's to decide."""
    return name[:15].lower() == "access-control-"


def translated(error: Exception) -> Exception:
    return error if isinstance(error, TimeoutError) else WorkerConnectionError(error)


@lru_cache
def tls_for(scheme: str) -> ssl.SSLContext | None:
    return ssl.create_default_context() if scheme == "https" else None
