"""Where each attempt at a request goes."""

import asyncio
import logging
import math
import re
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from radixlib import CapacityError, FairShare, NoWorkerError, Route, Router, Worker
from radixlib.gateway.arguments import separation_of
from radixlib.gateway.retries import Failure
from radixlib.gateway.verdicts import Verdict, report
from radixlib.serve._messages import HttpError
from radixlib.serve._requests.call import Call
from radixlib.serve._requests.failures import AttemptError, UnknownModelError
from radixlib.serve._requests.queue import WaitingLine
from radixlib.serve._requests.record import Record
from radixlib.serve._requests.routes import HAND_OVER_PATHS
from radixlib.serve._workers.catalog import ANY_WORKER
from radixlib.serve._workers.engines.vllm_handover import can_hand_over
from radixlib.serve._workers.roster import Roster
from radixlib.serve.options import Options

logger = logging.getLogger("radixlib.serve")

TOO_LONG = re.compile(rb"context|too long|longer than|max\w*.(model.)?len", re.IGNORECASE)
SHORT_WAIT_SECONDS = 0.02
TOKEN_BYTES = 4


class Placer:
    def __init__(self, router: Router, roster: Roster, options: Options) -> None:
        self._router, self._roster = router, roster
        self._queues, self._retry_policy = options.queue, options.retry_policy
        self.line = WaitingLine(router, options)
        self._options, self._waiting_for_workers = options, FairShare(options.queue_size)

    @property
    def waiting(self) -> int:
        return len(self.line) + self._waiting_for_workers.used

    async def first_route(self, call: Call) -> Route:
        stored_id, tenancy = call.stored_id, call.tenancy
        if tenancy and stored_id and not (tenancy.has_made(stored_id) or self._router.recall(call.scoped(stored_id))):
            raise HttpError(404, "no worker is known to have that response")
        try:
            return await self._route_among_known(call)
        except HttpError as error:
            awaits_workers = self._queues and not self._roster.is_staffed.is_set()
            if error.status != 503 or not (awaits_workers or self._roster.has_newcomers):
                raise
        call.parsed = None
        if self._queues:
            await self._wait_for_workers(call)
        await self._roster.wait_for_first_look()
        return await self._route_among_known(call)

    async def _wait_for_workers(self, call: Call) -> None:
        """So that a fleet can scale from zero."""
        if not self._waiting_for_workers.has_room(call.record.tenant):
            raise HttpError(429, "the queue is full")
        self._waiting_for_workers.add(call.record.tenant)
        try:
            with suppress(TimeoutError), counting_as_wait(call.record):
                await asyncio.wait_for(self._roster.is_staffed.wait(), self._options.longest_wait(call.is_streamed))
        finally:
            self._waiting_for_workers.add(call.record.tenant, -1)

    async def _route_among_known(self, call: Call) -> Route:
        try:
            wanted = self._route_arguments(call)
        except HttpError as error:
            # A worker that a reload has just added may serve it, or one may just have loaded it.
            call.parsed = None
            await self._roster.wait_for_first_look()
            if error.status == 404:
                await self._roster.refresh_models()
            wanted = self._route_arguments(call)
        try:
            if self._queues and call.runs_model and "worker" not in wanted:
                return await self._wait_for_route(call, wanted)
            return self._router.route(**wanted)
        except NoWorkerError as error:
            raise HttpError(429 if error.overloaded else 503, str(error)) from None
        except CapacityError:
            raise HttpError(429, "the queue is full") from None
        except (TypeError, ValueError) as error:
            raise HttpError(400, f"bad request body: {error}") from None

    def report(self, route: Route, failure: AttemptError) -> None:
        report(route, failure.verdict, failure.retry_after, failure.worker)
        if failure.verdict in (Verdict.UNREACHABLE, Verdict.BAD_ANSWER):
            logger.warning("an attempt on %s failed: %s", failure.worker.url, failure)
        if failure.verdict is Verdict.UNREACHABLE:
            self._roster.probe_soon(failure.worker)

    def note_answer(self, call: Call, worker: Worker) -> None:
        if call.choice.unlisted_name is not None:
            self._roster.note_unlisted_name(call.choice.unlisted_name, worker)

    async def next_route(self, call: Call, failed: Route, failures: Sequence[AttemptError]) -> Route | None:
        last = failures[-1]
        made = [Failure(one.worker.url, one.verdict, one.retry_after) for one in failures]
        if isinstance(last, UnknownModelError) and not await self._is_listed_by_now(call):
            return None
        if last.verdict is Verdict.BAD_REQUEST and self._fits_elsewhere(call, last):
            made[-1] = Failure(last.worker.url, Verdict.LACKING)
        for wait, avoid in self._retry_policy.retries(made):
            if wait is not None:
                call.parsed = None
                await asyncio.sleep(wait)
            with suppress(NoWorkerError):
                retry_of = failed if wait is None else None
                return self._router.route(**self._route_arguments(call, avoid + call.too_short), retry_of=retry_of)
        return None

    async def _is_listed_by_now(self, call: Call) -> bool:
        """A worker does not know the model. Then only one that lists it is worth asking."""
        self._roster.note_not_loaded(call.choice.adapter)
        await self._roster.refresh_models()
        self._route_arguments(call)
        return call.choice.unlisted_name is None

    def _fits_elsewhere(self, call: Call, failure: AttemptError) -> bool:
        """Whether the prompt is too long for that worker, and another has a longer context."""
        monitor = self._roster.monitors.get(failure.worker.base_url)
        if monitor is None or failure.reply is None or not TOO_LONG.search(failure.reply.body):
            return False
        if (context := monitor.facts.context) is None:
            return False
        call.too_short = self._roster.workers_with_context_up_to(context)
        return not call.choice.fields.keys() <= set(call.too_short)

    async def _wait_for_route(self, call: Call, wanted: dict[str, Any]) -> Route:
        """A worker that joins during the wait may serve another model. The request then waits anew."""
        while True:
            catalog, route = self._roster.catalog, await self._wait_in_line(call, wanted)
            if catalog is self._roster.catalog:
                return route
            try:
                wanted = self._route_arguments(call)
            except HttpError:
                route.cancel()
                raise
            if {route.worker.url, route.decode_worker.url}.isdisjoint(wanted["exclude"]):
                return route
            route.cancel()
            self.line.give_up_place(call)

    async def _wait_in_line(self, call: Call, wanted: dict[str, Any]) -> Route:
        """The queue keeps the prompt, so that counts. The parsed body is kept only for a turn that comes at once."""
        prompt, size = wanted.pop("prompt"), call.holding.size
        call.holding.grow(sys.getsizeof(prompt) if isinstance(prompt, str) else TOKEN_BYTES * len(prompt))
        ticket = self.line.join(call, prompt, **wanted)
        del prompt
        dropping = asyncio.get_running_loop().call_later(SHORT_WAIT_SECONDS, setattr, call, "parsed", None)
        try:
            with counting_as_wait(call.record):
                return await self.line.route_of(call, ticket)
        finally:
            dropping.cancel()
            call.holding.resize(size)

    def _route_arguments(self, call: Call, avoid: tuple[str, ...] = ()) -> dict[str, Any]:
        (body, prompt), catalog = call.content, self._roster.catalog
        owner = None if call.stored_id is None else self._router.recall(call.scoped(call.stored_id))
        if call.stored_id is not None and not body.get("model"):
            call.choice = ANY_WORKER if owner is not None else catalog.any_worker()
        else:
            call.choice = catalog.resolve(body, call.path)
        model, adapter, exclude, *_ = call.choice
        call.record.model = call.choice.listed_name
        if owner in exclude:
            raise HttpError(400, "the previous response is on a worker that does not serve this model")
        wanted = {"prompt": prompt, "streamed": call.is_streamed}
        if call.choice.decoders_prefill and call.path in HAND_OVER_PATHS:
            is_possible = can_hand_over(call.path, body)
            wanted["max_local_prefill"] = self._options.max_local_prefill_tokens if is_possible else math.inf
        if owner is not None:
            return wanted | {"worker": owner, "exclude": avoid}
        wanted |= {"model": model, "exclude": exclude + avoid, "session_id": call.session_id}
        wanted["routing_key"] = call.routing_key and call.scoped(call.routing_key)
        return wanted | separation_of({"cache_salt": call.salt}, adapter)


@contextmanager
def counting_as_wait(record: Record) -> Iterator[None]:
    started = time.monotonic()
    try:
        yield
    finally:
        record.queue_wait = (record.queue_wait or 0) + time.monotonic() - started
