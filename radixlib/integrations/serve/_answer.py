"""One worker's answer to one attempt."""

import asyncio
import enum
import math
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, Self

import aiohttp
import msgspec
from aiohttp import web
from yarl import URL

from radixlib import Worker
from radixlib.gateway import AnswerWatcher, forwardable_headers
from radixlib.integrations.serve._call import Call
from radixlib.integrations.serve._errors import HttpError

NETWORK_ERRORS = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, TimeoutError)
RANK_HEADER = "X-data-parallel-rank"
CONNECT_SECONDS = 5
LINGER_SECONDS = 1
MAX_HELD_BYTES = 2**20
MAX_RETRY_AFTER = 3600


class Cause(enum.Enum):
    BAD_REQUEST = enum.auto()  # no worker would take it
    BUSY = enum.auto()
    UNREACHABLE = enum.auto()
    BAD_ANSWER = enum.auto()  # the worker's fault or the request's; another worker will show which
    ELSEWHERE = enum.auto()  # it does not have the stored response that the request names


CAUSES = {400: Cause.BAD_REQUEST, 413: Cause.BAD_REQUEST, 415: Cause.BAD_REQUEST, 422: Cause.BAD_REQUEST}
CAUSES |= {429: Cause.BUSY, 503: Cause.BUSY}


class AttemptError(Exception):
    """An attempt that gave no token. Its text is safe to log; `reply` is what the worker said, if anything."""

    def __init__(self, worker: Worker, cause: Cause, what: str, reply: web.Response | None = None) -> None:
        super().__init__(what)
        self.worker, self.cause, self.reply = worker, cause, reply

    @property
    def retry_after(self) -> int | None:
        seconds = "" if self.reply is None else self.reply.headers.get("Retry-After", "")
        return min(int(seconds), MAX_RETRY_AFTER) if seconds.isdecimal() and len(seconds) < 10 else None


class Upstream:
    """The connections to the workers. It follows no redirect and no proxy variable, and keeps no cookie."""

    def __init__(self, token_timeout: float) -> None:
        self.token_timeout = token_timeout
        self.session = aiohttp.ClientSession(
            # Engines close an idle connection after 5 s, and a request sent at that moment would be lost.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=3),
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=["Accept-Encoding"],
            auto_decompress=False,
        )


@lru_cache(maxsize=4096)
def address(base_url: str, path: str) -> URL:
    return URL(base_url.rstrip("/") + path)


class Answer:
    """`open` sends the request and holds the answer back until its first token, so that a retry stays unseen.

    `fields` are set in the body. Leaving the `with` block stops a worker that is still generating.
    """

    def __init__(self, upstream: Upstream, worker: Worker, call: Call, fields: Mapping[str, Any] | None = None) -> None:
        self.upstream, self.worker, self.call, self.fields = upstream, worker, call, fields
        self.watcher = AnswerWatcher()
        self.response: aiohttp.ClientResponse | None = None
        self.is_stream = self.is_complete = False
        self.held = b""
        self.edit: Callable[[bytes], bytes] | None = None  # applied to the bytes on their way to the client
        self._loop = asyncio.get_running_loop()
        self._chunk_due = math.inf  # the time by which the chunk that is being waited for must come
        self._watchdog: asyncio.TimerHandle | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._watchdog is not None:
            self._watchdog.cancel()
        if self.response is None or self.response.closed:
            return
        if self.watcher.done:  # the body's end is usually on its way, and then the connection can be used again
            self._loop.call_later(LINGER_SECONDS, self.response.close)
        else:
            self.response.close()

    async def open(self) -> None:
        try:
            if self.call.body.get("stream") is True:
                async with asyncio.timeout(self.upstream.token_timeout):
                    await self._read_start(await self._send())
            else:  # nothing comes until the whole answer is ready, which may take long
                await self._read_start(await self._send())
        except NETWORK_ERRORS as error:
            if isinstance(error, TimeoutError) and not isinstance(error, aiohttp.ConnectionTimeoutError):
                raise AttemptError(self.worker, Cause.BAD_ANSWER, "it gave no token in time") from None
            raise AttemptError(
                self.worker, Cause.UNREACHABLE, f"the connection failed ({type(error).__name__})"
            ) from None

    async def next_chunk(self) -> bytes:
        """Empty once the stream has ended, well or not."""
        if self.response is None or self.is_complete:
            return b""
        self._chunk_due = self._loop.time() + self.upstream.token_timeout
        if self._watchdog is None:
            self._watch(self.response)
        try:
            chunk = await self.response.content.readany()
        except NETWORK_ERRORS:
            return b""
        self._chunk_due = math.inf
        self.is_complete = self.watcher.feed(chunk) if chunk else self._ended_well()
        return chunk

    def reply_headers(self) -> Any:
        return () if self.response is None else forwardable_headers(self.response.headers)

    def whole_reply(self) -> web.Response:
        status = 200 if self.response is None else self.response.status
        body = self.held if self.edit is None else self.edit(self.held)
        return web.Response(status=status, body=body, headers=self.reply_headers())

    def _watch(self, response: aiohttp.ClientResponse) -> None:
        """One timer serves a whole stream. aiohttp's own read timeout would set a new one for each chunk."""
        left = self._chunk_due - self._loop.time()
        if left > 0:
            self._watchdog = self._loop.call_later(min(left, self.upstream.token_timeout), self._watch, response)
        else:
            response.content.set_exception(TimeoutError())

    def _ended_well(self) -> bool:
        """At the body's end. Some servers send no last event, but a reason to stop shows that nothing is missing."""
        return self.watcher.close() or self.watcher.stop_reason is not None

    async def _send(self) -> aiohttp.ClientResponse:
        call, rank = self.call, self.worker.rank
        headers, fields = call.headers, self.fields
        if rank is not None:
            headers = [*(pair for pair in headers if pair[0].lower() != RANK_HEADER.lower()), (RANK_HEADER, str(rank))]
            if call.path == "/generate":  # the one route of SGLang's that does not read the header
                fields = {**(fields or {}), "routed_dp_rank": rank}
        base_url = self.worker.base_url
        self.response = await self.upstream.session.request(
            call.method,
            address(base_url, call.path) if call.target == call.path else base_url.rstrip("/") + call.target,
            data=msgspec.json.encode({**call.body, **fields}) if fields else call.data or None,
            headers=headers,
            allow_redirects=False,
        )
        return self.response

    async def _read_start(self, response: aiohttp.ClientResponse) -> None:
        status, watcher = response.status, self.watcher
        self.is_stream = status == 200 and response.headers.get("Content-Type", "").startswith("text/event-stream")
        if self.is_stream:
            while not (watcher.started or watcher.error or self.is_complete) and len(self.held) < MAX_HELD_BYTES:
                chunk = await response.content.readany()
                self.held += chunk
                self.is_complete = watcher.feed(chunk) if chunk else self._ended_well()
                if not chunk and not self.is_complete:
                    raise AttemptError(self.worker, Cause.BAD_ANSWER, "its stream ended before any token")
            if watcher.error is not None and not watcher.started:
                raise AttemptError(self.worker, Cause.BAD_ANSWER, "its stream began with an error", self.whole_reply())
            return
        self.held = await response.read()
        if status >= 300:
            what = f"it answered {status}"
            reply = self.whole_reply() if response.content_type == "application/json" else None
            if reply is None or status < 400:
                reply = HttpError(status if status >= 400 else 502, f"the worker answered {status}").response()
            cause = Cause.ELSEWHERE if status == 404 and self.call.stored_id else CAUSES.get(status, Cause.BAD_ANSWER)
            raise AttemptError(self.worker, cause, what, reply)
        if self.call.path != "/v1/embeddings":  # megabytes of numbers, with nothing to learn from
            watcher.feed(self.held)
            watcher.close()
