"""A request's way through the server, from top to bottom: who sent it, where it goes, its attempts, its answer."""

import asyncio
import logging
import time
from collections.abc import Callable
from functools import partial

from radixlib import FairShare, Route, Router
from radixlib.serve._delay import Delay, Timeout
from radixlib.serve._messages import HttpError, Reply
from radixlib.serve._requests import keep_alive
from radixlib.serve._requests.attempt import Answer, Upstream
from radixlib.serve._requests.call import ID_HEADER, Call, id_of, read_call
from radixlib.serve._requests.cors import Cors
from radixlib.serve._requests.demand import Demand
from radixlib.serve._requests.failures import AttemptError, as_event, most_telling_reply
from radixlib.serve._requests.handover import HandOver
from radixlib.serve._requests.keep_alive import KeepAlive
from radixlib.serve._requests.keys import Keys
from radixlib.serve._requests.ledger import Ledger
from radixlib.serve._requests.memory import Holding
from radixlib.serve._requests.metrics import Metrics
from radixlib.serve._requests.placement import Placer
from radixlib.serve._requests.record import CLIENT_GONE, Record
from radixlib.serve._requests.request_log import RequestLog
from radixlib.serve._requests.routes import PATHS, PROMPT_PATHS, is_forwarded
from radixlib.serve._requests.status_pages import StatusPages
from radixlib.serve._requests.wire import Client, WorkerConnections
from radixlib.serve._workers.roster import Roster
from radixlib.serve.options import Options

logger = logging.getLogger("radixlib.serve")

BROKEN_OFF = HttpError(502, "the worker broke off its answer")
EVENT_ENDS = (b"\n\n", b"\n\r\n")


class Handler:
    def __init__(
        self, router: Router, roster: Roster, connections: WorkerConnections, keys: Keys, options: Options
    ) -> None:
        self._router, self._options, self.keys = router, options, keys
        self.placer = Placer(router, roster, options)
        self.line = self.placer.line
        self._cors = Cors(options.cors_allowed_origins)
        self._first_comment = Delay(keep_alive.INTERVAL)
        self._longest_request = Delay(options.request_timeout_secs)
        self._upstream = Upstream(connections, roster.monitors, options, Delay(options.token_timeout_secs))
        self._open, self._budget = FairShare(options.max_open_requests), FairShare(options.max_buffered_size)
        self._drained: asyncio.Event | None = None  # made when draining starts
        self.metrics = metrics = Metrics(router)
        metrics.add_reading("requests_in_flight", "Requests that are open.", lambda: self.in_flight)
        metrics.add_reading("requests_waiting", "Requests that are in the queue.", lambda: self.placer.waiting)
        metrics.add_reading("buffered_bytes", "Of bodies and answers that are held.", lambda: self._budget.used)
        metrics.add_reading("kv_event_losses_total", "Gaps that no replay filled.", roster.subscriptions.count_losses)
        metrics.registry.register(Demand(router, options.selectors, lambda: self.placer.waiting))
        self.ledger = Ledger(metrics)
        self.pages = StatusPages(router, roster, self._metrics_page)

    @property
    def in_flight(self) -> int:
        return self._open.used

    async def handle(self, client: Client) -> None:
        is_counted = is_forwarded(client.method, client.path)
        record = Record(id_of(client), client.path if client.path in PATHS else "other")
        client.own_headers = [(ID_HEADER, record.id), *self._cors.headers_for(client)]
        try:
            if is_counted:
                record.status = await self._admit(client, record)
            elif client.method == "OPTIONS" and "Origin" in client.headers:
                await client.send(self._cors.preflight(client))
            else:
                await client.send(await self.pages.page_for(client, self.keys, is_draining=self._drained is not None))
        except HttpError as error:
            record.status = error.status
            # A client that is turned away for lack of room does not keep a socket either.
            await send(client, error.reply(), then_close=self._drained is not None or error.status == 429)
        finally:
            if is_counted:
                logger.debug("request %s ended with status %d", record.id, record.status)
                record.duration = time.monotonic() - record.arrived
                self.ledger.add(record)

    def drain(self) -> asyncio.Event:
        """Take no more requests. The event is set once those that are open have ended."""
        self._drained = asyncio.Event()
        if not self.in_flight:
            self._drained.set()
        return self._drained

    async def _metrics_page(self) -> Reply:
        self.ledger.settle()
        return await self.metrics.page()

    async def _admit(self, client: Client, record: Record) -> int:
        """Checks who sent it and that there is room, and bounds its time. Returns the status that it ended with."""
        options = self._options
        record.tenant = tenant = self.keys.tenant_of(client.headers)
        if self._drained is not None:
            raise HttpError(503, "the server is shutting down")
        if not self._open.has_room(tenant):
            raise HttpError(429, f"the limit of {self._open.limit:,} requests in flight is reached")
        self._open.add(tenant)  # until its client has the whole answer
        holding = Holding(self._budget, tenant)
        try:
            with Timeout(self._longest_request):
                call = await read_call(client, record, holding, options, self._router.chars_per_token)
                record.is_streamed = call.is_streamed
                stop_keep_alive = KeepAlive(client, self._first_comment).stop if call.is_streamed else lambda: None
                try:
                    reply = await self._attempt(call, client, stop_keep_alive)
                finally:
                    stop_keep_alive()
                    self.line.give_up_place(call)
                if reply is not None:
                    await send(client, reply)
                return 200 if reply is None else reply.status
        except (TimeoutError, ConnectionError) as error:
            if isinstance(error, TimeoutError) and not client.has_answer:
                raise HttpError(504, f"there was no answer within {options.request_timeout_secs:g} seconds") from None
            client.hang_up(at_once=True)
            return 504 if isinstance(error, TimeoutError) else CLIENT_GONE
        finally:
            self._open.add(tenant, -1)
            holding.resize(0)
            if self._drained is not None and not self.in_flight:
                self._drained.set()

    async def _attempt(self, call: Call, client: Client, on_answer: Callable[[], None]) -> Reply | None:
        """Tries workers until one answers. Returns the reply to send, or None once it has been sent."""
        route: Route | None = await self.placer.first_route(call)
        failures: list[AttemptError] = []
        if self.ledger.log is not None:
            describe_for_log(call, self.ledger.log)
        while route is not None:
            call.record.route, call.record.attempts = route, len(failures) + 1
            if logger.isEnabledFor(logging.DEBUG):
                urls = dict.fromkeys([route.worker.url, route.decode_worker.url])
                logger.debug("request %s goes to %s", call.record.id, " and ".join(urls))
            with route:  # whatever ends the request, its load comes back
                try:
                    if route.decode_worker is route.worker or (not call.runs_model and call.path in PATHS):
                        with Answer(self._upstream, route.worker, call, {}, route.session_id) as answer:
                            await answer.open(partial(self._note_prefill, route, answer))
                            on_answer()
                            return await self._answer(route, answer, client)
                    async with HandOver(self._upstream, route, call, self.line.wake).open() as answer:
                        on_answer()
                        return await self._answer(route, answer, client)
                except AttemptError as failure:
                    failures.append(failure.with_traceback(None))
                    self.placer.report(route, failure)
                except HttpError:
                    route.cancel()
                    raise
                finally:
                    self.line.wake()
            route = await self.placer.next_route(call, route, failures)
        return most_telling_reply(failures)

    async def _answer(self, route: Route, answer: Answer, client: Client) -> Reply | None:
        call = answer.call
        call.data = b""  # no retry can follow
        call.holding.resize(len(answer.held))
        self.placer.note_answer(call, answer.worker)
        self._remember(answer)
        if not call.runs_model or call.is_background:
            route.cancel()  # its quick answer says nothing of the worker's speed
        try:
            if answer.is_stream:
                self._note_prefill(route, answer)
                call.record.first_token = seconds = time.monotonic() - call.record.arrived
                self.metrics.note_first_token(call.record, seconds)
            elif answer.is_complete:
                route.release(**answer.counts())
                return answer.whole_reply()
            await pass_on(route, answer, client)
            if not answer.is_stream:  # its id is known only now
                self._remember(answer)
            return None
        finally:
            if call.runs_model:
                note_answer(call.record, answer)

    def _remember(self, answer: Answer) -> None:
        if answer.call.is_stored and answer.watcher.id:
            answer.call.record.response_id = name = answer.call.scoped(answer.watcher.id)
            self._router.remember(name, answer.worker)

    def _note_prefill(self, route: Route, answer: Answer) -> None:
        route.first_token(**answer.counts())
        self.line.wake()


def describe_for_log(call: Call, log: RequestLog) -> None:
    record, session = call.record, call.routing_key or call.session_id
    record.session = session and call.scoped(session)
    if call.path in PROMPT_PATHS:
        record.previous_response_id = call.stored_id and call.scoped(call.stored_id)
        scope = record.model or call.choice.model, call.choice.adapter, call.salt
        record.prompt = log.describe(call.content.prompt, scope)


def note_answer(record: Record, answer: Answer) -> None:
    watcher = answer.watcher
    record.has_answer, record.stop_reason = True, watcher.stop_reason
    record.prompt_tokens, record.output_tokens = watcher.prompt_tokens, watcher.output_tokens
    record.cached_tokens, record.estimated_output_tokens = watcher.cached_tokens, answer.estimated_output_tokens()


async def send(client: Client, reply: Reply, *, then_close: bool = False) -> None:
    """As an event, if keep-alives have begun a stream."""
    await (client.end_stream(as_event(reply)) if client.has_answer else client.send(reply, then_close=then_close))


async def pass_on(route: Route, answer: Answer, client: Client) -> None:
    """A stream, or a whole answer that is too long to hold."""
    if not client.has_answer:
        await client.start_stream(answer.headers, answer.status)
    chunk, edit, watcher = answer.take_held(), answer.edit, answer.watcher
    while not answer.is_complete:
        await client.write(chunk if edit is None else edit(chunk))  # a slow client holds the worker back here
        is_between_events = answer.is_stream and chunk.endswith(EVENT_ENDS)
        del chunk
        answer.call.holding.resize(0)
        chunk = await answer.next_chunk(client if is_between_events and watcher.started and edit is None else None)
        if not chunk and not answer.is_complete:
            logger.warning("%s broke off an answer", answer.worker.url)
            route.fail(answer.worker)
            if is_between_events and watcher.error is None:  # so there is room to explain
                await client.write(BROKEN_OFF.event())
            client.hang_up(at_once=False)
            return
    if watcher.error is not None:
        route.suspect(answer.worker)
    route.release(**answer.counts())  # the worker has finished, however slowly the client reads
    await client.end_stream(chunk if edit is None else edit(chunk))
