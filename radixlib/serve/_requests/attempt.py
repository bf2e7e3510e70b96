"""One worker's answer to one attempt."""

import asyncio
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

from radixlib import Worker
from radixlib.gateway import AnswerWatcher
from radixlib.gateway.verdicts import Verdict
from radixlib.serve._delay import Delay
from radixlib.serve._messages import EVENT_STREAM, Headers, HttpError, Reply, WorkerConnectionError, header
from radixlib.serve._requests.call import Call
from radixlib.serve._requests.failures import AttemptError, check_first_events, refusal
from radixlib.serve._requests.outgoing import request_for
from radixlib.serve._requests.routes import FORM_PATHS, GENERATING_PATHS
from radixlib.serve._requests.wire import Client, WorkerConnection, WorkerConnections
from radixlib.serve._workers.engines.base import Facts
from radixlib.serve._workers.monitor import Monitor
from radixlib.serve.options import Options

MAX_HELD_BYTES = 2**20
MAX_ERROR_BYTES = 2**14  # a longer body of embeddings or scores is an answer, and is not parsed
# A request that has timed out may only be long, so each further worker gets this many times as long.
MORE_PATIENCE = 4
RECHECK_SECONDS = 1


class Upstream(NamedTuple):
    connections: WorkerConnections
    monitors: Mapping[str, Monitor]  # by engine
    options: Options
    first_check: Delay  # of an answer, after the token timeout


class Answer:
    """`open` sends the request and holds the answer back until its first token, so that a retry stays unseen.

    `fields` are set in the body, and `tag` is a route's. Leaving the `with` block stops the worker's generation.
    """

    status: int
    headers: Headers  # those that the client may see
    _connection: WorkerConnection

    def __init__(
        self, upstream: Upstream, worker: Worker, call: Call, fields: Mapping[str, Any], tag: str | None = None
    ) -> None:
        self.worker, self.call = worker, call
        self.watcher = AnswerWatcher()
        self.is_stream = self.is_complete = False
        self.held = bytearray()
        self._events = 0
        self.edit: Callable[[bytes], bytes] | None = None  # applied to the bytes on their way to the client
        self.send_by = math.inf  # by the loop's clock; the request is not sent later
        self._connections, self._monitor = upstream.connections, upstream.monitors.get(worker.base_url)
        self._request = request_for(
            worker, Facts() if self._monitor is None else self._monitor.facts, call, fields, tag
        )
        self._timeout = upstream.options.token_timeout_secs * call.patience
        self._loop = asyncio.get_running_loop()
        self._chunk_due = math.inf  # the time by which the first token, or the next chunk, must come
        self._may_be_silent = not call.is_streamed  # until its whole answer is ready
        self._first_check, self._is_connected = upstream.first_check, False
        self._watchdog: asyncio.TimerHandle | None = None  # for later checks

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._is_connected:
            return
        self._first_check.cancel(self._watch)
        if self._watchdog is not None:
            self._watchdog.cancel()
        if self.is_complete:
            self._connection.release()
        else:
            self._connection.abort()

    async def open(
        self, on_prefilled: Callable[[], object] = lambda: None, *, may_be_empty: bool = False, holds_all: bool = False
    ) -> None:
        """`on_prefilled` is called if the prefill is seen to end well before the first token.

        The stream of a worker that only prefills `may_be_empty`. Unless it `holds_all`, a long answer is held in part.
        """
        waiting = set() if self._monitor is None else self._monitor.on_sleep
        self.call.parsed = None
        try:
            self._connection = await self._connections.connect(self.worker.base_url)
            self._is_connected, self._chunk_due = True, self._loop.time() + self._timeout
            self._first_check.start(self._watch)
            if self._loop.time() > self.send_by:
                raise AttemptError(self.worker, Verdict.UNREACHABLE, "it took too long to connect")
            waiting.add(self._time_out)
            self._connection.send(self.call.method, self.call.target, *self._request)
            del self._request
            self.status, self.headers = await self._connection.read_head()
            self.is_stream = self.status == 200 and header(self.headers, "content-type").startswith(EVENT_STREAM)
            if self.is_stream:
                self._may_be_silent = False
                await self._hold_until_first_token(on_prefilled, math.inf if holds_all else MAX_HELD_BYTES)
            else:  # a client whose stream has begun gets a whole answer as one event
                await self._hold_whole(math.inf if holds_all or self.call.is_streamed else MAX_HELD_BYTES)
            is_empty = self.is_stream and self.is_complete and not (self.watcher.started or self.watcher.stop_reason)
            if is_empty and self.call.path in GENERATING_PATHS and not may_be_empty:
                raise AttemptError(self.worker, Verdict.BAD_ANSWER, "its stream ended before any token")
            self._chunk_due, self._may_be_silent = math.inf, False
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

    async def next_chunk(self, client: Client | None = None) -> bytes:
        """Empty once the answer has ended, well or not. Events without news may go straight to `client` meanwhile."""
        if self.is_complete:
            return b""
        watcher, self._chunk_due = self.watcher, self._loop.time() + self._timeout
        try:
            chunk = await self._connection.read_some(client, watcher.stop_reason is not None)
        except (WorkerConnectionError, TimeoutError):
            return b""
        self._chunk_due = math.inf
        if not chunk:
            self.is_complete = self._ended_well()
        elif self.is_stream or self.call.path in GENERATING_PATHS:
            self.is_complete = watcher.feed(chunk) and self.is_stream
            self._events += chunk.count(b"data:")
        return chunk

    def counts(self) -> dict[str, int | None]:
        """The engine's own, for a route. With a stored response, it counts more than the router has seen."""
        prompt_tokens = self.watcher.prompt_tokens if self.call.stored_id is None else None
        return {"cached_tokens": self.watcher.cached_tokens, "prompt_tokens": prompt_tokens}

    def estimated_output_tokens(self) -> int | None:
        """An event is as a rule a token, apart from the first and the last."""
        return max(self._events + self._connection.relayed_chunks - 2, 1) if self.is_stream else None

    def take_held(self) -> bytes:
        held, self.held = bytes(self.held), bytearray()
        return held

    def whole_reply(self) -> Reply:
        return Reply(self.status, self.headers, self.take_held() if self.edit is None else self.edit(self.take_held()))

    async def _hold_more(self) -> bytes:
        """An ordinary answer is never refused for lack of room, since its work has been done."""
        chunk, holding = await self._connection.read_some(), self.call.holding
        if len(self.held) > MAX_HELD_BYTES:
            holding.check(len(chunk))
        holding.resize(holding.size + len(chunk))
        self.held += chunk
        return chunk

    async def _hold_until_first_token(self, on_prefilled: Callable[[], object], most: float) -> None:
        watcher, is_generating = self.watcher, self.call.path in GENERATING_PATHS
        while not (watcher.started or watcher.error or self.is_complete) and len(self.held) <= most:
            chunk = await self._hold_more()
            self.is_complete = watcher.feed(chunk) if chunk else self._ended_well()
            self._events += chunk.count(b"data:")
            if not chunk and not self.is_complete:
                raise AttemptError(self.worker, Verdict.BAD_ANSWER, "its stream ended before any token")
            if not is_generating and b"data:" in chunk:  # its dialect may be one whose tokens cannot be told
                break
            # vLLM then sends the role when the prefill ends, and nothing more until the reasoning is over.
            if self.call.hides_reasoning and watcher.id is not None and watcher.error is None:
                on_prefilled()
        check_first_events(self.worker, self.call, self.headers, watcher)

    async def _hold_whole(self, most: float) -> None:
        call, watcher = self.call, self.watcher
        is_read = call.path in GENERATING_PATHS or self.status >= 300
        while not self.is_complete and len(self.held) <= most:
            chunk = await self._hold_more()
            self.is_complete = not chunk
            if is_read or len(self.held) <= MAX_ERROR_BYTES:
                watcher.feed(chunk)
        if self.status >= 300:
            raise await self._refusal()
        if call.stored_id and not call.runs_model:  # it may be a response that has failed, or has been deleted
            return
        is_answer = not header(self.headers, "content-type").startswith("text/html")
        if self.is_complete and (is_read or len(self.held) <= MAX_ERROR_BYTES):
            is_answer = watcher.close() or (is_answer and call.path in FORM_PATHS)  # a transcript may be plain text
            check_first_events(self.worker, call, self.headers, watcher)
        if not is_answer:
            raise AttemptError(self.worker, Verdict.BAD_ANSWER, "what it sent is no answer")

    async def _refusal(self) -> AttemptError:
        """An error may quote the whole request. Of one that is too long to hold, the client gets the message."""
        if self.is_complete:
            return refusal(self.worker, self.call, self.status, self.headers, self.take_held())
        while chunk := await self._connection.read_some():
            self.watcher.feed(chunk)
        self.watcher.close()
        message = self.watcher.error or f"the worker answered {self.status}"
        return refusal(self.worker, self.call, self.status, self.headers, HttpError(self.status, message).body())

    def _watch(self) -> None:
        """One timer serves a whole answer, where a timeout would set a new one for each chunk.

        An engine that is seen to work is left to it. A whole answer may only be long, so it is given up only once its
        engine fails its probes, or is seen to stand still.
        """
        due, monitor = max(self._chunk_due, self._connection.relayed_at + self._timeout), self._monitor
        if monitor is not None:
            due = max(due, monitor.worked_at + self._timeout)
        has_failed = monitor is not None and (not monitor.healthy or monitor.stood_still_at >= due)
        if (left := due - self._loop.time()) > 0:
            self._watchdog = self._loop.call_later(min(left, self._timeout), self._watch)
        elif has_failed or not self._may_be_silent:
            self._time_out()
        else:
            self._watchdog = self._loop.call_later(min(RECHECK_SECONDS, self._timeout), self._watch)

    def _time_out(self) -> None:
        self._connection.time_out()

    def _ended_well(self) -> bool:
        """At the body's end. Some servers send no last event, but a reason to stop shows that nothing is missing."""
        return self.watcher.close() or self.watcher.stop_reason is not None or self.call.path not in GENERATING_PATHS
