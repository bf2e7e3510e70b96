"""An attempt on split pools: the prefill worker hands its KV to the decode worker, whose answer the client gets."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

from yarl import URL

from radixlib import Route
from radixlib.gateway.verdicts import Verdict
from radixlib.serve._messages import HttpError, WorkerConnectionError
from radixlib.serve._requests.attempt import Answer, Upstream
from radixlib.serve._requests.call import Call
from radixlib.serve._requests.failures import AttemptError
from radixlib.serve._requests.routes import HAND_OVER_PATHS
from radixlib.serve._workers.engines import sglang, vllm_handover
from radixlib.serve._workers.engines.base import SHAPE_ERRORS
from radixlib.serve._workers.monitor import Monitor

# With a ticket whose lease has run out (30 s by default), vLLM answers from the KV of another request.
TICKET_SECONDS = 2
NO_TICKET = "this vLLM gave no ticket for its KV, so the decode worker repeats its work; give it --kv-transfer-config"


class HandOver:
    """`on_prefilled` is called once the prefill worker's part is over."""

    def __init__(self, upstream: Upstream, route: Route, call: Call, on_prefilled: Callable[[], None]) -> None:
        self._upstream, self._route, self._call, self._on_prefilled = upstream, route, call, on_prefilled

    def open(self) -> AbstractAsyncContextManager[Answer]:
        """The decode worker's answer, opened. Until then, either side's failure ends both."""
        call, prefill = self._call, self._route.worker
        if call.path not in HAND_OVER_PATHS:
            raise HttpError(400, f"{call.path} needs regular workers, and these are split into prefill and decode")
        if (monitor := self._upstream.monitors.get(prefill.base_url)) is None:  # since the queue chose it
            raise AttemptError(prefill, Verdict.LACKING, "it has been removed")
        connector = self._upstream.options.kv_connector
        if monitor.facts.engine.name != "vllm" and (connector is None or monitor.facts.engine.name == "sglang"):
            call.headers = [pair for pair in call.headers if not pair[0].lower().startswith(sglang.OVERRIDE_HEADERS)]
            fields = sglang.handover_fields(prefill, call.path, call.content.body)
            return self._at_once(*fields, merges=sglang.needs_prompt_logprobs(call.path, call.content.body))
        if not vllm_handover.can_hand_over(call.path, call.content.body):
            return self._decode_alone()
        # vLLM tells of NIXL but not of Mooncake, which alone has a bootstrap port.
        connector = connector or monitor.facts.kv_connector or (prefill.bootstrap_port and "mooncake") or "nixl"
        return self._by_mooncake(monitor) if connector == "mooncake" else self._by_ticket(monitor)

    @asynccontextmanager
    async def _at_once(
        self, for_prefill: Mapping[str, Any], for_decode: Mapping[str, Any], *, merges: bool = False
    ) -> AsyncIterator[Answer]:
        with self._of_prefill(for_prefill) as prefill, self._of_decode(for_decode) as decode:
            both = self._prefill(prefill, holds_all=merges), decode.open(holds_all=merges)
            prefilling, decoding = tasks = [*map(asyncio.create_task, both)]
            try:
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                if prefilling.done():
                    prefilling.result()
                await decoding
                if merges:
                    await prefilling
                    decode.edit = sglang.PromptLogprobs(prefill.take_held(), decode.is_stream)
                yield decode
            finally:
                for task in tasks:
                    if not task.cancel() and not task.cancelled():
                        task.exception()  # both sides may have failed, and one report is enough

    @asynccontextmanager
    async def _by_ticket(self, monitor: Monitor) -> AsyncIterator[Answer]:
        """A ticket is used once and at once. A retry starts from the prefill."""
        call = self._call
        fields = vllm_handover.prefill_fields(call.path, call.content.body, vllm_handover.NO_REMOTE)
        with self._of_prefill(fields) as prefill:
            await self._prefill(prefill, holds_all=True)
        expiry = asyncio.get_running_loop().time() + TICKET_SECONDS
        if not (ticket := vllm_handover.ticket_of(prefill.take_held())):
            monitor.warn_once(NO_TICKET)
        with self._of_decode({vllm_handover.TICKET: ticket} if ticket else {}) as decode:
            if ticket:
                decode.send_by = expiry
            try:
                await decode.open()
            except AttemptError as failure:
                if ticket and failure.verdict is Verdict.BAD_ANSWER and await monitor.is_gone():
                    raise AttemptError(prefill.worker, Verdict.UNREACHABLE, "it went before its KV was read") from None
                raise
            yield decode

    @asynccontextmanager
    async def _by_mooncake(self, monitor: Monitor) -> AsyncIterator[Answer]:
        """The engine's id is read each time, since a restart changes it."""
        call, worker = self._call, self._route.worker
        port = worker.bootstrap_port or vllm_handover.MOONCAKE_PORT
        address = f"http://{URL(worker.base_url).host_subcomponent}:{port}"
        try:
            _, registry = await monitor.get_page(f"{address}/query")
            engine_id = vllm_handover.mooncake_engine_id(registry, worker.rank)
        except (WorkerConnectionError, *SHAPE_ERRORS):
            what = f"Mooncake does not list it on port {port}; if it uses NIXL, give --kv-connector nixl"
            raise AttemptError(worker, Verdict.BAD_ANSWER, what) from None
        fields = vllm_handover.mooncake_fields(call.path, call.content.body, address, engine_id)
        async with self._at_once(*fields) as decode:
            yield decode

    @asynccontextmanager
    async def _decode_alone(self) -> AsyncIterator[Answer]:
        with self._of_decode({}) as decode:
            await decode.open()
            yield decode

    async def _prefill(self, prefill: Answer, *, holds_all: bool) -> None:
        await prefill.open(may_be_empty=True, holds_all=holds_all)
        while await prefill.next_chunk():
            pass
        if not prefill.is_complete:
            raise AttemptError(prefill.worker, Verdict.BAD_ANSWER, "its answer was cut short")
        self._route.first_token(**prefill.counts())
        self._on_prefilled()

    def _of_prefill(self, fields: Mapping[str, Any]) -> Answer:
        return Answer(self._upstream, self._route.worker, self._call, fields, self._route.session_id)

    def _of_decode(self, fields: Mapping[str, Any]) -> Answer:
        return Answer(self._upstream, self._route.decode_worker, self._call, fields)
