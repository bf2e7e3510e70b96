"""A request's way through the server: its attempts, and the answer's way back to the client."""

import logging
import time

from aiohttp import web

from radixlib import Route, Router
from radixlib.integrations.serve._answer import Answer, AttemptError, Upstream
from radixlib.integrations.serve._call import Call
from radixlib.integrations.serve._errors import HttpError
from radixlib.integrations.serve._handover import hand_over
from radixlib.integrations.serve._metrics import Metrics
from radixlib.integrations.serve._placement import Placer

logger = logging.getLogger("radixlib.serve")


class Forwarder:
    def __init__(self, router: Router, placer: Placer, upstream: Upstream, metrics: Metrics) -> None:
        self._router, self._placer, self._upstream, self._metrics = router, placer, upstream, metrics
        self._wake_queue = placer.line.wake

    async def forward(self, request: web.BaseRequest, call: Call, stream: web.StreamResponse) -> web.StreamResponse:
        """The reply to `call`: `stream`, already written, if the worker streams."""
        route: Route | None = await self._placer.first_route(call)
        failures: list[AttemptError] = []
        while route is not None:
            with route:  # whatever ends the request, its load comes back
                try:
                    if route.decode_worker is route.worker:
                        with Answer(self._upstream, route.worker, call) as answer:
                            await answer.open()
                            return await self._relay(request, route, answer, stream)
                    async with hand_over(self._upstream, route, call, self._wake_queue) as answer:
                        return await self._relay(request, route, answer, stream)
                except AttemptError as failure:
                    failures.append(failure.with_traceback(None))
                    self._placer.report(route, failure)
                finally:
                    self._wake_queue()
            route = await self._placer.next_route(call, route, failures)
        return most_telling_reply(failures)

    async def _relay(
        self, request: web.BaseRequest, route: Route, answer: Answer, stream: web.StreamResponse
    ) -> web.StreamResponse:
        call, watcher = answer.call, answer.watcher
        if call.path == "/v1/responses" and watcher.id and call.body.get("store") is not False:
            self._router.remember(watcher.id, answer.worker)
        if call.prompt is None or call.body.get("background"):
            route.cancel()  # its quick answer says nothing of the worker's speed
        if not answer.is_stream:
            route.release(watcher.cached_tokens)
            return answer.whole_reply()

        route.first_token(watcher.cached_tokens)
        self._metrics.first_token.observe(time.monotonic() - call.arrived)
        self._wake_queue()
        stream.headers.extend(answer.headers)
        await stream.prepare(request)
        chunk, edit = answer.held, answer.edit
        while not answer.is_complete:
            await stream.write(chunk if edit is None else edit(chunk))  # a slow client holds the worker back here
            written, chunk = chunk, await answer.next_chunk()
            if not chunk and not answer.is_complete:
                logger.warning("%s broke off an answer", answer.worker.url)
                route.fail(answer.worker)
                await break_off(request, stream, can_explain=written.endswith(b"\n\n") and watcher.error is None)
                return stream
        if watcher.error is not None:
            route.suspect(answer.worker)
        route.release(watcher.cached_tokens)  # the worker has finished, however slowly the client reads
        await stream.write_eof(chunk if edit is None else edit(chunk))
        return stream


async def break_off(request: web.BaseRequest, stream: web.StreamResponse, can_explain: bool) -> None:
    """Closes the connection in mid-body, so that half an answer does not look whole."""
    if can_explain:
        await stream.write(b"event: error\ndata: %b\n\n" % HttpError(502, "the worker broke off its answer").body())
    if request.transport is not None:
        request.transport.close()


def most_telling_reply(failures: list[AttemptError]) -> web.Response:
    """That the request is bad, else that the fleet is busy, else any worker's reply."""
    replies = [(failure.cause.value, failure.reply) for failure in reversed(failures) if failure.reply is not None]
    if not replies:
        raise HttpError(502, f"no worker answered in {len(failures)} attempt(s); with the last, {failures[-1]}")
    return min(replies, key=lambda pair: pair[0])[1]
