"""An attempt on split pools: the prefill worker hands its KV to the decode worker, whose answer the client gets."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from radixlib import Route
from radixlib.gateway.verdicts import Verdict
from radixlib.serve._messages import HttpError
from radixlib.serve._requests.attempt import Answer, Upstream
from radixlib.serve._requests.call import Call
from radixlib.serve._requests.failures import AttemptError
from radixlib.serve._requests.routes import HAND_OVER_PATHS
from radixlib.serve._workers.engines import sglang


@asynccontextmanager
async def hand_over(
    upstream: Upstream, route: Route, call: Call, on_prefilled: Callable[[], None]
) -> AsyncIterator[Answer]:
    """The decode worker's answer, opened. Until then, either side's failure ends both."""
    if call.path not in HAND_OVER_PATHS:
        raise HttpError(400, f"{call.path} needs regular workers, and these are split into prefill and decode")
    for_prefill, for_decode = sglang.handover_fields(route.worker, call.path, call.content.body)
    merges = sglang.needs_prompt_logprobs(call.path, call.content.body)
    call.headers = [pair for pair in call.headers if not pair[0].lower().startswith(sglang.OVERRIDE_HEADERS)]

    async def run_prefill() -> None:
        await prefill.open(may_be_empty=True, holds_all=merges)
        while await prefill.next_chunk():
            pass
        if not prefill.is_complete:
            raise AttemptError(prefill.worker, Verdict.BAD_ANSWER, "its answer was cut short")
        route.first_token(**prefill.counts())
        on_prefilled()

    with (
        Answer(upstream, route.worker, call, for_prefill, route.session_id) as prefill,
        Answer(upstream, route.decode_worker, call, for_decode) as decode,
    ):
        prefilling, decoding = tasks = [*map(asyncio.create_task, (run_prefill(), decode.open(holds_all=merges)))]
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
