"""One worker's answer to one attempt."""

import asyncio
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import msgspec

from radixlib import Worker
from radixlib.gateway import AnswerWatcher
from radixlib.gateway.verdicts import Verdict, verdict_of
from radixlib.serve._messages import Headers, HttpError, Reply, WorkerConnectionError, header
from radixlib.serve._requests.call import Call
from radixlib.serve._requests.wire import WorkerConnection, WorkerConnections
from radixlib.serve._workers.engines.sglang import rank_fields

RANK_HEADER = "X-data-parallel-rank"
MAX_HELD_BYTES = 2**20
MAX_RETRY_AFTER = 3600


class AttemptError(Exception):
    """An attempt that gave no token. Its text is safe to log; `reply` is what the worker said, if anything."""

    def __init__(self, worker: Worker, verdict: Verdict, what: str, reply: Reply | None = None) -> None:
        super().__init__(what)
        self.worker, self.verdict, self.reply = worker, verdict, reply

    @property
    def retry_after(self) -> int | None:
        seconds = "" if self.reply is None else header(self.reply.headers, "retry-after")
        return min(int(seconds), MAX_RETRY_AFTER) if seconds.isdecimal() and len(seconds) < 10 else None


class Upstream(NamedTuple):
    connections: WorkerConnections
    token_timeout: float


class Answer:
    """`open` sends the request and holds the answer back until its first token, so that a retry stays unseen.

    `fields` are set in the body. Leaving the `with` block stops a worker that is still generating.
    """

    status: int
    headers: Headers  # those that the client may see
    _content_type: str
    _connection: WorkerConnection

    def __init__(self, upstream: Upstream, worker: Worker, call: Call, fields: Mapping[str, Any] | None = None) -> None:
        self.worker, self.call = worker, call
        self.watcher = AnswerWatcher()
        self.is_stream = self.is_complete = False
        self.held = b""
        self.edit: Callable[[bytes], bytes] | None = None  # applied to the bytes on their way to the client
        (self._connections, self._token_timeout), self._fields = upstream, fields
        self._loop = asyncio.get_running_loop()
        self._chunk_due = math.inf  # the time by which the first token, or the next chunk, must come
        self._watchdog: asyncio.TimerHandle | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._watchdog is None:  # it never had a connection
            return
        self._watchdog.cancel()
        if self.is_complete:
            self._connection.release()
        else:
            self._connection.abort()

    async def open(self) -> None:
        try:
            self._connection = await self._connections.connect(self.worker.base_url)
            if self.call.body.get("stream") is True:  # otherwise nothing comes until the whole answer is ready
                self._chunk_due = self._loop.time() + self._token_timeout
            self._watch()
            await self._send()
            await (self._hold_until_first_token() if self.is_stream else self._hold_whole())
            self._chunk_due = math.inf
        except TimeoutError:
            raise AttemptError(self.worker, Verdict.BAD_ANSWER, "it gave no token in time") from None
        except WorkerConnectionError as error:
            raise AttemptError(self.worker, Verdict.UNREACHABLE, f"the connection failed ({error})") from None

    async def next_chunk(self) -> bytes:
        """Empty once the stream has ended, well or not."""
        if self.is_complete:
            return b""
        self._chunk_due = self._loop.time() + self._token_timeout
        try:
            chunk = await self._connection.read_some()
        except (WorkerConnectionError, TimeoutError):
            return b""
        self._chunk_due = math.inf
        self.is_complete = self.watcher.feed(chunk) if chunk else self._ended_well()
        return chunk

    def whole_reply(self) -> Reply:
        body = self.held if self.edit is None else self.edit(self.held)
        return Reply(self.status, self.headers, body)

    async def _send(self) -> None:
        call, rank = self.call, self.worker.rank
        headers, fields = call.headers, {**call.choice.fields.get(self.worker.url, {}), **(self._fields or {})}
        if rank is not None:
            headers = [*(pair for pair in headers if pair[0].lower() != RANK_HEADER.lower()), (RANK_HEADER, str(rank))]
            fields |= rank_fields(call.path, rank)
        is_edited = any(call.body.get(name) != value for name, value in fields.items())
        data = msgspec.json.encode({**call.body, **fields}) if is_edited else call.data
        self.status, self.headers = await self._connection.send(call.method, call.target, headers, data)
        self._content_type = header(self.headers, "content-type")
        self.is_stream = self.status == 200 and self._content_type.startswith("text/event-stream")

    async def _hold_until_first_token(self) -> None:
        watcher = self.watcher
        while not (watcher.started or watcher.error or self.is_complete) and len(self.held) < MAX_HELD_BYTES:
            chunk = await self._connection.read_some()
            self.held += chunk
            self.is_complete = watcher.feed(chunk) if chunk else self._ended_well()
            if not chunk and not self.is_complete:
                raise AttemptError(self.worker, Verdict.BAD_ANSWER, "its stream ended before any token")
        if watcher.error is not None and not watcher.started:
            raise AttemptError(self.worker, Verdict.BAD_ANSWER, "its stream began with an error", self.whole_reply())

    async def _hold_whole(self) -> None:
        self.held, self.is_complete = await self._connection.read_all(), True
        if (status := self.status) >= 300:
            if status >= 400 and self._content_type.startswith("application/json"):
                reply = self.whole_reply()
            else:
                reply = HttpError(status if status >= 400 else 502, f"the worker answered {status}").reply()
            verdict = Verdict.ELSEWHERE if status == 404 and self.call.stored_id else verdict_of(status)
            raise AttemptError(self.worker, verdict, f"it answered {status}", reply)
        if self.call.path != "/v1/embeddings":  # megabytes of numbers, with nothing to learn from
            self.watcher.feed(self.held)
            self.watcher.close()

    def _watch(self) -> None:
        """One timer serves a whole answer, where a timeout would set a new one for each chunk."""
        left = self._chunk_due - self._loop.time()
        if left > 0:
            self._watchdog = self._loop.call_later(min(left, self._token_timeout), self._watch)
        else:
            self._connection.time_out()

    def _ended_well(self) -> bool:
        """At the body's end. Some servers send no last event, but a reason to stop shows that nothing is missing."""
        return self.watcher.close() or self.watcher.stop_reason is not None
