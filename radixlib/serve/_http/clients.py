"""The clients' side: a listening socket, and one request on it."""

import asyncio
import logging
import ssl
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextlib import suppress
from typing import Any

from aiohttp import HttpVersion11, web
from aiohttp.http import HttpProcessingError

from radixlib.serve._messages import Headers, HttpError, Reply
from radixlib.serve._requests.memory import Holding
from radixlib.serve._requests.wire import Client

BACKLOG = 2048
MAX_HEADER_BYTES = 2**16
# A body may take this many seconds, and one more for each so many bytes that have come.
UPLOAD_SECONDS, UPLOAD_BYTES_A_SECOND = 30, 10_000


def quotes_no_request(record: logging.LogRecord) -> bool:
    """aiohttp logs a malformed request with its bytes, which may be a key or a prompt."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | web.RequestPayloadError))


http_logger = logging.getLogger("radixlib.serve.http")
http_logger.addFilter(quotes_no_request)


class Stream(web.StreamResponse):
    _send_headers_immediately = False  # the first chunk is at hand, and aiohttp can send both in one write


class HttpClient:
    """A `Client`."""

    def __init__(self, request: web.BaseRequest) -> None:
        self._request = request
        self.method, self.path, self.target = request.method, request.path, request.rel_url.raw_path_qs
        self.headers: Mapping[str, str] = request.headers
        self.has_answer = False
        self.own_headers: Headers = ()
        self.response: web.StreamResponse | None = None

    async def read_body(self, limit: int, holding: Holding) -> bytes:
        request = self._request
        if (length := request.content_length or 0) <= limit:
            holding.check(length)  # it counts only as it comes, or stalled uploads would fill all
            if request.headers.get("Expect", "").lower() == "100-continue" and request.transport is not None:
                request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            try:
                body = await self._read_beyond(limit, holding)
            except web.RequestPayloadError as error:
                raise HttpError(400, f"bad request body: {error}") from None
            except TimeoutError:
                raise HttpError(408, "the request's body came too slowly") from None
            if len(body) <= limit:
                return body
        raise HttpError(413, f"the body is over the limit of {limit:,} bytes")

    async def _read_beyond(self, limit: int, holding: Holding) -> bytes:
        """All of it, or a little more than `limit`."""
        content, parts, size, started = self._request.content, [], 0, time.monotonic()
        while size <= limit and not content.at_eof():
            if not (part := content.read_nowait()):
                behind = max(0, time.monotonic() - started - size / UPLOAD_BYTES_A_SECOND)
                async with asyncio.timeout(UPLOAD_SECONDS - behind):
                    part = await content.readany()
            parts.append(part)
            size += len(part)
            holding.grow(len(part) if size <= limit else 0)
        return b"".join(parts)

    async def send(self, reply: Reply, *, then_close: bool = False) -> None:
        headers = [*reply.headers, *self.own_headers]
        self.response = response = web.Response(status=reply.status, headers=headers, body=reply.body)
        if then_close or not self._request.content.is_eof():
            response.force_close()
        await response.prepare(self._request)
        self.has_answer = True
        await response.write_eof()

    async def start_stream(self, headers: Headers, status: int = 200) -> None:
        self.response = self._stream = Stream(status=status, headers=[*headers, *self.own_headers])
        if self._request.version < HttpVersion11:  # which has no chunks, so only the close can end the body
            self._stream.force_close()
        await self._stream.prepare(self._request)
        self.has_answer = True

    def write(self, chunk: bytes) -> Coroutine[Any, Any, None]:
        return self._stream.write(chunk)

    def idle_socket(self) -> int | None:
        transport = self._request.transport
        if transport is None or transport.is_closing() or transport.get_write_buffer_size():
            return None
        if self._request.version < HttpVersion11 or self._request.secure:
            return None
        return int(transport.get_extra_info("socket").fileno())

    def write_chunks(self, chunks: bytes) -> None:
        if (transport := self._request.transport) is not None and not transport.is_closing():
            transport.write(chunks)

    async def end_stream(self, chunk: bytes) -> None:
        await self._stream.write_eof(chunk)

    def hang_up(self, *, at_once: bool) -> None:
        if (transport := self._request.transport) is not None:
            transport.abort() if at_once else transport.close()


class Listener:
    """Gives each request to `handle`, and cancels that call if the client goes."""

    def __init__(self, handle: Callable[[Client], Awaitable[None]]) -> None:
        self._handle = handle
        # Without `handler_cancellation`, a client that has gone would keep its worker busy until the next write.
        server = web.Server(
            self._respond,
            handler_cancellation=True,
            access_log=None,
            logger=http_logger,
            max_field_size=MAX_HEADER_BYTES,
        )
        self._runner = web.ServerRunner(server, shutdown_timeout=0.1)
        self.url: str | None = None

    async def start(self, host: str, port: int, tls: ssl.SSLContext | None = None) -> None:
        await self._runner.setup()
        self._site = web.TCPSite(self._runner, host, port, backlog=BACKLOG, ssl_context=tls)
        await self._site.start()
        host, port, *_ = self._runner.addresses[0]
        self.url = ("http" if tls is None else "https") + (
            f"://[{host}]:{port}" if ":" in host else f"://{host}:{port}"
        )

    async def stop_accepting(self) -> None:
        await self._site.stop()

    async def close(self) -> None:
        await self._runner.cleanup()

    async def _respond(self, request: web.BaseRequest) -> web.StreamResponse:
        client = HttpClient(request)
        with suppress(ConnectionError):
            await self._handle(client)
        return web.Response() if client.response is None else client.response  # with none, the client has gone
