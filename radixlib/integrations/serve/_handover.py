"""SGLang's hand-over from a prefill worker to a decode worker.

Both get the same request at once, with the prefill worker's address and a random room in which the two meet. The KV
goes directly between them, and the client gets the decode worker's answer.
"""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

import msgspec
from yarl import URL

from radixlib import Route, Worker
from radixlib.integrations.serve._answer import Answer, AttemptError, Cause, Upstream
from radixlib.integrations.serve._call import GENERATING_PATHS, Call
from radixlib.integrations.serve._errors import HttpError

# SGLang can be set to take these over the body's fields, which would let a client send a worker to any host.
OVERRIDE_HEADERS = ("x-override-bootstrap-", "x-override-routed-", "x-override-disagg-")
MAX_CHOICES = 1024


@asynccontextmanager
async def hand_over(
    upstream: Upstream, route: Route, call: Call, on_prefilled: Callable[[], None]
) -> AsyncIterator[Answer]:
    """The decode worker's answer, opened. Until then, either side's failure ends both."""
    try:
        fields = handover_fields(route.worker, call)
    except HttpError:
        route.cancel()
        raise
    call = replace(call, headers=[pair for pair in call.headers if not pair[0].lower().startswith(OVERRIDE_HEADERS)])
    origin = {} if route.worker.rank is None else {"disagg_prefill_dp_rank": route.worker.rank}

    async def run_prefill() -> None:
        await prefill.open()
        while prefill.is_stream and await prefill.next_chunk():
            pass
        if prefill.is_stream and not prefill.is_complete:
            raise AttemptError(prefill.worker, Cause.BAD_ANSWER, "its stream was cut short")
        route.first_token(prefill.watcher.cached_tokens)
        on_prefilled()

    with (
        Answer(upstream, route.worker, call, fields) as prefill,
        Answer(upstream, route.decode_worker, call, fields | origin) as decode,
    ):
        prefilling, decoding = tasks = asyncio.create_task(run_prefill()), asyncio.create_task(decode.open())
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            if prefilling.done():
                prefilling.result()
            await decoding
            if call.path == "/generate" and call.body.get("return_logprob"):
                await prefilling
                decode.edit = PromptLogprobs(prefill.held, decode.is_stream)
            yield decode
        finally:
            for task in tasks:
                if not task.cancel() and not task.cancelled():
                    task.exception()  # both sides may have failed, and one report is enough


def handover_fields(prefill: Worker, call: Call) -> dict[str, Any]:
    if call.path not in GENERATING_PATHS:
        raise HttpError(400, f"{call.path} needs regular workers, and these are split into prefill and decode")
    host, port = URL(prefill.base_url).host_subcomponent, prefill.bootstrap_port
    size = batch_size(call)
    if size is None:
        return {"bootstrap_host": host, "bootstrap_port": port, "bootstrap_room": secrets.randbits(63)}
    rooms = [secrets.randbits(63) for _ in range(size)]
    return {"bootstrap_host": [host] * size, "bootstrap_port": [port] * size, "bootstrap_room": rooms}


def batch_size(call: Call) -> int | None:
    """Each prompt of a batch meets in a room of its own, and so does each of a chat's `n` answers."""
    if call.path == "/v1/chat/completions":
        choices = call.body.get("n")
        if isinstance(choices, int) and choices > MAX_CHOICES:
            raise HttpError(400, f"n must be at most {MAX_CHOICES:,}")
        return choices if isinstance(choices, int) and choices > 1 else None
    for field in ("text", "input_ids", "prompt"):
        prompts = call.body.get(field)
        if isinstance(prompts, list) and prompts and not isinstance(prompts[0], int):
            return len(prompts)
    return None


class PromptLogprobs:
    """Puts the prompt's log probabilities, which only the prefill worker knows, into the decode worker's answer."""

    def __init__(self, prefill_answer: bytes, is_stream: bool) -> None:
        self._is_stream = is_stream
        self._unfinished_line = b""
        documents = [line[5:] for line in prefill_answer.splitlines()] if is_stream else [prefill_answer]
        self._known = {
            index: info["input_token_logprobs"] for document in documents for index, info in parse(document)[1].items()
        }

    def __call__(self, chunk: bytes) -> bytes:
        if not self._is_stream:
            return self._merge(chunk)
        *lines, self._unfinished_line = (self._unfinished_line + chunk).split(b"\n")
        return b"".join(line[:6] + self._merge(line[6:]) + b"\n" for line in lines)

    def _merge(self, document: bytes) -> bytes:
        answer, infos = parse(document)
        for index, info in infos.items():
            info["input_token_logprobs"][:0] = self._known.get(index, [])
        return msgspec.json.encode(answer) if infos else document


def parse(document: bytes) -> tuple[Any, dict[int, Any]]:
    """An answer of `/generate`, and by its place in the batch each `meta_info` that has the prompt's figures."""
    try:
        answer = msgspec.json.decode(document)
        infos = {
            one.get("index", place): one["meta_info"]
            for place, one in enumerate(answer if isinstance(answer, list) else [answer])
        }
        return answer, {index: info for index, info in infos.items() if isinstance(info["input_token_logprobs"], list)}
    except (msgspec.DecodeError, AttributeError, KeyError, TypeError):
        return None, {}
