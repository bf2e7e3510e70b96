"""A request's way through the router: its attempts, and what the router is told of each."""

import argparse
import asyncio
import logging
import random
from typing import Any

from aiohttp import web

from radixlib import CapacityError, NoWorkerError, Route, RouteQueue, Router
from radixlib.integrations.serve._answer import Answer, AttemptError, Cause, Upstream
from radixlib.integrations.serve._call import Call
from radixlib.integrations.serve._errors import HttpError
from radixlib.integrations.serve._handover import hand_over
from radixlib.integrations.serve._queue import WaitingLine
from radixlib.integrations.serve._roster import Roster

logger = logging.getLogger("radixlib.serve")


class Forwarder:
    def __init__(self, router: Router, roster: Roster, upstream: Upstream, options: argparse.Namespace) -> None:
        self._router, self._roster, self._upstream, self._options = router, roster, upstream, options
        self._attempts = 1 if options.disable_retries else options.retry_max_retries
        self.line: WaitingLine | None = None
        if options.queue:
            self.line = WaitingLine(
                RouteQueue(router, max_length=options.queue_size, max_wait=options.queue_timeout_secs)
            )

    async def forward(self, request: web.BaseRequest, call: Call, stream: web.StreamResponse) -> web.StreamResponse:
        """The reply to `call`: `stream`, already written, if the worker streams."""
        wanted = self._route_arguments(call)
        route: Route | None = await self._first_route(call, wanted)
        failures: list[AttemptError] = []
        while route is not None:
            with route:  # whatever ends the request, its load comes back
                try:
                    if route.decode_worker is route.worker:
                        with Answer(self._upstream, route.worker, call) as answer:
                            await answer.open()
                            return await self._relay(request, route, answer, stream)
                    async with hand_over(self._upstream, route, call, self._wake) as answer:
                        return await self._relay(request, route, answer, stream)
                except AttemptError as failure:
                    failures.append(failure.with_traceback(None))
                    self._report(route, failure)
                finally:
                    self._wake()
            route = await self._retry(call, wanted, route, failures)
        return last_word(failures)

    async def _first_route(self, call: Call, wanted: dict[str, Any]) -> Route:
        try:
            if self.line is None or call.prompt is None or "worker" in wanted:
                return self._router.route(call.prompt if call.prompt is not None else "", **wanted)
            return await self.line.route(call.prompt, **wanted)
        except NoWorkerError as error:
            raise HttpError(429 if error.overloaded else 503, str(error)) from None
        except CapacityError:
            raise HttpError(429, "the queue is full") from None
        except (TypeError, ValueError) as error:
            raise HttpError(400, f"bad request body: {error}") from None

    def _wake(self) -> None:
        if self.line is not None:
            self.line.wake()

    def _route_arguments(self, call: Call) -> dict[str, Any]:
        if call.stored_id is not None and (owner := self._router.recall(call.stored_id)) is not None:
            return {"worker": owner, "exclude": ()}
        model, adapter, exclude = self._roster.catalog.resolve(call.text("model"), call.text("lora_path"))
        # A salt keeps tenants' caches apart on the engine, so it must keep them apart here.
        salt = call.text("cache_salt")
        namespace = (adapter, salt) if adapter or salt else None
        wanted = {"model": model, "namespace": namespace, "routing_key": call.routing_key, "adapter": adapter}
        return {**wanted, "exclude": exclude}

    async def _relay(
        self, request: web.BaseRequest, route: Route, answer: Answer, stream: web.StreamResponse
    ) -> web.StreamResponse:
        watcher = answer.watcher
        if answer.call.path == "/v1/responses" and watcher.id and answer.call.body.get("store") is not False:
            self._router.remember(watcher.id, answer.worker)
        if answer.call.prompt is None or answer.call.body.get("background"):
            route.cancel()  # its quick answer says nothing of the worker's speed
        if not answer.is_stream:
            route.release(watcher.cached_tokens)
            return answer.whole_reply()

        route.first_token(watcher.cached_tokens)
        self._wake()
        stream.headers.extend(answer.reply_headers())
        await stream.prepare(request)
        chunk, edit = answer.held, answer.edit
        while not watcher.done:
            await stream.write(
                chunk if edit is None else edit(chunk)
            )  # waits for a slow client, and so does the worker
            ends_event, chunk = chunk.endswith(b"\n\n"), await answer.next_chunk()
            if not chunk and not watcher.done:
                logger.warning("%s broke off an answer", answer.worker.url)
                route.fail(answer.worker)
                if ends_event and watcher.error is None:
                    error = HttpError(502, "the worker broke off its answer")
                    await stream.write(b"event: error\ndata: %b\n\n" % error.body())
                if request.transport is not None:
                    request.transport.close()  # so that half an answer does not look whole
                return stream
        route.release(watcher.cached_tokens)  # the worker has finished, however slowly the client reads
        await stream.write_eof(chunk if edit is None else edit(chunk))
        return stream

    def _report(self, route: Route, failure: AttemptError) -> None:
        if failure.cause in (Cause.BAD_REQUEST, Cause.ELSEWHERE):
            route.cancel()
        elif failure.cause is Cause.BUSY:
            route.busy(failure.retry_after, failure.worker)
        else:
            logger.warning("an attempt on %s failed: %s", failure.worker.url, failure)
            route.suspect(failure.worker)
            if failure.cause is Cause.UNREACHABLE:
                self._roster.probe_soon(failure.worker)

    async def _retry(
        self, call: Call, wanted: dict[str, Any], failed: Route, failures: list[AttemptError]
    ) -> Route | None:
        """A worker that has not been tried, at once. Failing that, after a wait, one that was busy or unreachable."""
        attempts = sum(failure.cause is not Cause.ELSEWHERE for failure in failures)
        if attempts >= max(self._attempts, 1) or failures[-1].cause is Cause.BAD_REQUEST:
            return None
        if (route := self._route_without(call, wanted, failures, failed)) is not None:
            return route
        lasting = [failure for failure in failures if failure.cause in (Cause.BAD_ANSWER, Cause.ELSEWHERE)]
        if len(lasting) == len(failures):
            return None
        options, repeats = self._options, len(failures) - len({failure.worker for failure in failures})
        wait = min(
            options.retry_initial_backoff_ms * options.retry_backoff_multiplier**repeats, options.retry_max_backoff_ms
        )
        await asyncio.sleep(wait / 1000 * (1 + random.uniform(-1, 1) * options.retry_jitter_factor))
        return self._route_without(call, wanted, lasting, None)

    def _route_without(
        self, call: Call, wanted: dict[str, Any], failures: list[AttemptError], retry_of: Route | None
    ) -> Route | None:
        exclude = [*wanted["exclude"], *(failure.worker.url for failure in failures)]
        prompt = call.prompt if call.prompt is not None else ""
        try:
            return self._router.route(prompt, **{**wanted, "exclude": exclude}, retry_of=retry_of)
        except (NoWorkerError, ValueError):  # the latter if the worker that it is pinned to has been removed
            return None


def last_word(failures: list[AttemptError]) -> web.Response:
    """What tells the client most: that its request is bad, else that the fleet is busy, else any worker's reply."""
    replies = [(failure.cause.value, failure.reply) for failure in reversed(failures) if failure.reply is not None]
    if not replies:
        raise HttpError(502, f"no worker answered in {len(failures)} attempt(s); with the last, {failures[-1]}")
    return min(replies, key=lambda pair: pair[0])[1]
