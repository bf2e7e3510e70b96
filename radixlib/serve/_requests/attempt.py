"""One worker's answer to one attempt."""

import asyncio
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import msgspec

from radixlib import Worker
from radixlib.gateway import AnswerWatcher
from radixlib.gateway.verdicts import Verdict
from radixlib.serve._messages import EVENT_STREAM, Headers, HttpError, Reply, WorkerConnectionError, header
from radixlib.serve._requests.call import Call
from radixlib.serve._requests.failures import AttemptError, check_first_events, refusal
from radixlib.serve._requests.forms import with_model
from radixlib.serve._requests.routes import FORM_PATHS, GENERATING_PATHS
from radixlib.serve._requests.wire import WorkerConnection, WorkerConnections
from radixlib.serve._workers.engines.sglang import rank_fields
from radixlib.serve._workers.monitor import Monitor

RANK_HEADER = "X-data-parallel-rank"
MAX_HELD_BYTES = 2**20
MAX_ERROR_BYTES = 2**14  # a longer body of embeddings or scores is an answer, and is not parsed
# A request that has timed out may only be long, so each further worker gets this many times as long.
MORE_PATIENCE = 4
RECHECK_SECONDS = 1


class Upstream(NamedTuple):
    connections: WorkerConnections
    monitors: Mapping[str, Monitor]  # by engine
    token_timeout: float


class Answer:
    """`open` sends the request and holds the answer back until its first token, so that a retry stays unseen.

    `fields` are set in the body. Leaving the `with` block stops a worker that is still generating.
    """

    status: int
    headers: Headers  # those that the client may see
    _connection: WorkerConnection

    def __init__(self, upstream: Upstream, worker: Worker, call: Call, fields: Mapping[str, Any] | None = None) -> None:
        self.worker, self.call = worker, call
        self.watcher = AnswerWatcher()
        self.is_stream = self.is_complete = False
        self.held = b""
        self.edit: Callable[[bytes], bytes] | None = None  # applied to the bytes on their way to the client
        self._connections, self._fields = upstream.connections, fields
        self._monitor = upstream.monitors.get(worker.base_url)
        self._timeout = upstream.token_timeout * call.patience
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

    async def open(self, on_prefilled: Callable[[], object] = lambda: None, *, may_be_empty: bool = False) -> None:
        """`on_prefilled` is called if the prefill is seen to end well before the first token.

        The stream of a worker that only prefills `may_be_empty`.
        """
        waiting = set() if self._monitor is None else self._monitor.on_sleep
        try:
            self._connection = await self._connections.connect(self.worker.base_url)
            self._chunk_due = self._loop.time() + self._timeout
            self._watch()
            waiting.add(self._time_out)
            await self._send()
            await (self._hold_until_first_token(on_prefilled) if self.is_stream else self._hold_whole())
            is_empty = self.is_stream and self.is_complete and not (self.watcher.started or self.watcher.stop_reason)
            if is_empty and self.call.path in GENERATING_PATHS and not may_be_empty:
                raise AttemptError(self.worker, Verdict.BAD_ANSWER, "its stream ended before any token")
            self._chunk_due = math.inf
        except TimeoutError:
            if self._monitor is not None and self._monitor.facts.is_asleep:
                raise AttemptError(self.worker, Verdict.BUSY, "it has gone to sleep") from None
            self.call.patience *= MORE_PATIENCE
            raise AttemptError(self.worker, Verdict.BAD_ANSWER, "it gave no token in time") from None
        except WorkerConnectionError as error:
            if error.is_own_fault:
                raise HttpError(429, "the server has run out of sockets or memory") from None
            raise AttemptError(self.worker, Verdict.UNREACHABLE, f"the connection failed ({error})") from None
        finally:
            waiting.discard(self._time_out)

    async def next_chunk(self) -> bytes:
        """Empty once the stream has ended, well or not."""
        if self.is_complete:
            return b""
        self._chunk_due = self._loop.time() + self._timeout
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
        if all(call.body.get(name) == value for name, value in fields.items()):
            data = call.data
        elif call.path in FORM_PATHS:
            data = with_model(call.data, header(headers, "content-type"), fields["model"])
        else:
            data = msgspec.json.encode({**call.body, **fields})
        self.status, self.headers = await self._connection.send(call.method, call.target, headers, data)
        self.is_stream = self.status == 200 and header(self.headers, "content-type").startswith(EVENT_STREAM)

    async def _hold_until_first_token(self, on_prefilled: Callable[[], object]) -> None:
        watcher, is_generating = self.watcher, self.call.path in GENERATING_PATHS
        # vLLM then sends the role when the prefill ends, and nothing more until the reasoning is over.
        hides_reasoning = self.call.body.get("include_reasoning") is False
        while not (watcher.started or watcher.error or self.is_complete) and len(self.held) < MAX_HELD_BYTES:
            chunk = await self._connection.read_some()
            self.held += chunk
            self.is_complete = watcher.feed(chunk) if chunk else self._ended_well()
            if not chunk and not self.is_complete:
                raise AttemptError(self.worker, Verdict.BAD_ANSWER, "its stream ended before any token")
            if not is_generating and b"data:" in chunk:  # its dialect may be one whose tokens cannot be told
                break
            if hides_reasoning and watcher.id is not None and watcher.error is None:
                on_prefilled()
        check_first_events(self.worker, self.call, self.headers, watcher)

    async def _hold_whole(self) -> None:
        call, watcher = self.call, self.watcher
        self.held, self.is_complete = await self._connection.read_all(), True
        if self.status >= 300:
            raise refusal(self.worker, call, self.status, self.headers, self.held)
        if call.stored_id and call.prompt is None:  # it may be a response that has failed, or has been deleted
            return
        is_answer = not header(self.headers, "content-type").startswith("text/html")
        if call.path in GENERATING_PATHS or len(self.held) <= MAX_ERROR_BYTES:
            watcher.feed(self.held)
            is_answer = watcher.close() or (is_answer and call.path in FORM_PATHS)  # a transcript may be plain text
            check_first_events(self.worker, call, self.headers, watcher)
        if not is_answer:
            raise AttemptError(self.worker, Verdict.BAD_ANSWER, "what it sent is no answer")

    def _watch(self) -> None:
        """One timer serves a whole answer, where a timeout would set a new one for each chunk.

        An engine that is seen to work is left to it. A whole answer may only be long, so it is given up only once its
        engine fails its probes, or is seen to stand still.
        """
        due, monitor = self._chunk_due, self._monitor
        if monitor is not None:
            due = max(due, monitor.worked_at + self._timeout)
        has_failed = monitor is not None and (not monitor.healthy or monitor.stood_still_at >= due)
        if (left := due - self._loop.time()) > 0:
            self._watchdog = self._loop.call_later(min(left, self._timeout), self._watch)
        elif self.call.is_streamed or self.is_stream or has_failed:
            self._time_out()
        else:
            self._watchdog = self._loop.call_later(min(RECHECK_SECONDS, self._timeout), self._watch)

    def _time_out(self) -> None:
        self._connection.time_out()

    def _ended_well(self) -> bool:
        """At the body's end. Some servers send no last event, but a reason to stop shows that nothing is missing."""
        return self.watcher.close() or self.watcher.stop_reason is not None or self.call.path not in GENERATING_PATHS
