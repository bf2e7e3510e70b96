"""One worker's answer to one attempt."""

import asyncio
import enum
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import aiohttp
import msgspec
from aiohttp import web

from radixlib import Worker
from radixlib.gateway import AnswerWatcher, forwardable_headers
from radixlib.integrations.serve._call import Call
from radixlib.integrations.serve._connections import NETWORK_ERRORS, Connection, Connections
from radixlib.integrations.serve._errors import HttpError

RANK_HEADER = "X-data-parallel-rank"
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


class Upstream(NamedTuple):
    connections: Connections
    token_timeout: float


class Answer:
    """`open` sends the request and holds the answer back until its first token, so that a retry stays unseen.

    `fields` are set in the body. Leaving the `with` block stops a worker that is still generating.
    """

    status: int
    headers: Any  # those that the client may see
    _content_type: str
    _body: aiohttp.StreamReader

    def __init__(self, upstream: Upstream, worker: Worker, call: Call, fields: Mapping[str, Any] | None = None) -> None:
        self.worker, self.call = worker, call
        self.watcher = AnswerWatcher()
        self.is_stream = self.is_complete = False
        self.held = b""
        self.edit: Callable[[bytes], bytes] | None = None  # applied to the bytes on their way to the client
        (self._connections, self._token_timeout), self._fields = upstream, fields
        self._connection: Connection | None = None
        self._loop = asyncio.get_running_loop()
        self._chunk_due = math.inf  # the time by which the first token, or the next chunk, must come
        self._watchdog: asyncio.TimerHandle | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._watchdog is not None:
            self._watchdog.cancel()
        if self._connection is None:
            return
        if self.is_complete:
            self._connection.release()
        else:
            self._connection.abort()

    async def open(self) -> None:
        try:
            self._connection = await self._connections.connect(self.worker.base_url)
            if self.call.body.get("stream") is True:  # otherwise nothing comes until the whole answer is ready
                self._chunk_due = self._loop.time() + self._token_timeout
            self._watch(self._connection)
            await self._send(self._connection)
            await (self._hold_until_first_token() if self.is_stream else self._hold_whole())
            self._chunk_due = math.inf
        except NETWORK_ERRORS as error:
            if isinstance(error, TimeoutError) and not isinstance(error, aiohttp.ConnectionTimeoutError):
                raise AttemptError(self.worker, Cause.BAD_ANSWER, "it gave no token in time") from None
            what = f"the connection failed ({type(error).__name__})"
            raise AttemptError(self.worker, Cause.UNREACHABLE, what) from None

    async def next_chunk(self) -> bytes:
        """Empty once the stream has ended, well or not."""
        if self.is_complete:
            return b""
        self._chunk_due = self._loop.time() + self._token_timeout
        try:
            chunk = await self._body.readany()
        except NETWORK_ERRORS:
            return b""
        self._chunk_due = math.inf
        self.is_complete = self.watcher.feed(chunk) if chunk else self._ended_well()
        return chunk

    def whole_reply(self) -> web.Response:
        body = self.held if self.edit is None else self.edit(self.held)
        return web.Response(status=self.status, body=body, headers=self.headers)

    async def _send(self, connection: Connection) -> None:
        call, rank = self.call, self.worker.rank
        headers, fields = call.headers, {**call.choice.fields.get(self.worker.url, {}), **(self._fields or {})}
        if rank is not None:
            headers = [*(pair for pair in headers if pair[0].lower() != RANK_HEADER.lower()), (RANK_HEADER, str(rank))]
            if call.path == "/generate":  # the one route of SGLang's that does not read the header
                fields["routed_dp_rank"] = rank
        is_edited = any(call.body.get(name) != value for name, value in fields.items())
        data = msgspec.json.encode({**call.body, **fields}) if is_edited else call.data
        head = await connection.send(call.method, call.target, headers, data)
        self.status, self.headers, self._body = head.code, forwardable_headers(head.headers), connection.body
        self._content_type = head.headers.get("Content-Type", "")
        self.is_stream = self.status == 200 and self._content_type.startswith("text/event-stream")

    async def _hold_until_first_token(self) -> None:
        watcher = self.watcher
        while not (watcher.started or watcher.error or self.is_complete) and len(self.held) < MAX_HELD_BYTES:
            chunk = await self._body.readany()
            self.held += chunk
            self.is_complete = watcher.feed(chunk) if chunk else self._ended_well()
            if not chunk and not self.is_complete:
                raise AttemptError(self.worker, Cause.BAD_ANSWER, "its stream ended before any token")
        if watcher.error is not None and not watcher.started:
            raise AttemptError(self.worker, Cause.BAD_ANSWER, "its stream began with an error", self.whole_reply())

    async def _hold_whole(self) -> None:
        self.held, self.is_complete = await self._body.read(), True
        if (status := self.status) >= 300:
            if status >= 400 and self._content_type.startswith("application/json"):
                reply = self.whole_reply()
            else:
                reply = HttpError(status if status >= 400 else 502, f"the worker answered {status}").response()
            cause = Cause.ELSEWHERE if status == 404 and self.call.stored_id else CAUSES.get(status, Cause.BAD_ANSWER)
            raise AttemptError(self.worker, cause, f"it answered {status}", reply)
        if self.call.path != "/v1/embeddings":  # megabytes of numbers, with nothing to learn from
            self.watcher.feed(self.held)
            self.watcher.close()

    def _watch(self, connection: Connection) -> None:
        """One timer serves a whole answer, where a timeout would set a new one for each chunk."""
        left = self._chunk_due - self._loop.time()
        if left > 0:
            self._watchdog = self._loop.call_later(min(left, self._token_timeout), self._watch, connection)
        else:
            connection.time_out()

    def _ended_well(self) -> bool:
        """At the body's end. Some servers send no last event, but a reason to stop shows that nothing is missing."""
        return self.watcher.close() or self.watcher.stop_reason is not None
