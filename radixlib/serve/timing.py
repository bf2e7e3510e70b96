"""One engine, asked directly and timed, for `radixlib calibrate`."""

import asyncio
from typing import NamedTuple, Self

import msgspec

from radixlib import RadixError
from radixlib.gateway import AnswerWatcher
from radixlib.serve._http.pages import PageClient
from radixlib.serve._http.workers import Connections
from radixlib.serve._messages import JSON, WorkerConnectionError
from radixlib.serve._requests.outgoing import RANK_HEADER
from radixlib.serve._workers.engines import read_models
from radixlib.serve._workers.engines.base import SHAPE_ERRORS, Facts

PAGE_SECONDS = 30
REQUEST_SECONDS = 900


class Timing(NamedTuple):
    prompt_tokens: int
    cached_tokens: int
    sent: float
    token_times: list[float]  # of the events that brought tokens
    output_tokens: int


class TimedEngine:
    """Use it in an `async with` block. What goes wrong raises `RadixError`."""

    def __init__(self, url: str, key: str | None) -> None:
        self.url, self.facts = url.rstrip("/"), Facts()
        self._headers = [JSON, *[("Authorization", f"Bearer {key}")] * (key is not None)]
        self._pages, self._connections = PageClient(key, PAGE_SECONDS), Connections(PAGE_SECONDS)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._connections.close()
        await self._pages.close()

    async def read_facts(self) -> Facts:
        try:
            facts = await read_models(self._fetch, self.facts)
            for reader in facts.engine.pages(is_in_use=True):
                facts = await reader(self._fetch, facts)
        except WorkerConnectionError as error:
            raise RadixError(f"the engine cannot be reached ({error})") from None
        except SHAPE_ERRORS as error:
            raise RadixError(f"one of the engine's pages has an unknown shape: {error!r}") from None
        self.facts = facts
        return facts

    async def complete(self, model: str, prompt: str, tokens: int) -> Timing:
        body = {"model": model, "prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "temperature": 0}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        try:
            async with asyncio.timeout(REQUEST_SECONDS):
                sent, status, chunks = await self._stream(msgspec.json.encode(body))
        except (WorkerConnectionError, TimeoutError) as error:
            raise RadixError(f"a request to the engine failed ({str(error) or 'it took too long'})") from None
        watcher = AnswerWatcher()
        watcher.feed(b"".join(chunk for _, chunk in chunks))
        watcher.close()
        if status != 200 or watcher.error is not None:
            raise RadixError(f"the engine answered a request with {status}: {(watcher.error or 'no message')[:300]}")
        try:
            return timing_of(sent, chunks)
        except SHAPE_ERRORS:
            raise RadixError("the engine must stream its tokens, and count them in `usage`") from None

    async def _stream(self, body: bytes) -> tuple[float, int, list[tuple[float, bytes]]]:
        """Nothing is parsed until the end, since other streams are being timed meanwhile."""
        connection, clock = await self._connections.connect(self.url), asyncio.get_running_loop().time
        try:
            sent, one_rank, chunks = clock(), [(RANK_HEADER, "0")] * (len(self.facts.ranks) > 1), []
            connection.send("POST", "/v1/completions", self._headers + one_rank, body)
            status, _ = await connection.read_head()
            while chunk := await connection.read_some():
                chunks.append((clock(), chunk))
            return sent, status, chunks
        finally:
            connection.abort()

    async def _fetch(self, path: str) -> bytes | None:
        status, body = await self._pages.get(self.url + path)
        if status in (401, 403):
            raise RadixError("the engine wants a key; give it with --api-key")
        return body if status == 200 else None


def timing_of(sent: float, chunks: list[tuple[float, bytes]]) -> Timing:
    events, rest = [], b""
    for time, chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        events += [
            (time, msgspec.json.decode(line[5:])) for line in lines if line.startswith(b"data:") and b"{" in line
        ]
    usage = [event["usage"] for _, event in events if event.get("usage")][-1]
    choices = [(time, choice) for time, event in events for choice in event.get("choices", [])[:1]]
    # A token's text may be empty, but so is that of a last event which only gives the reason to stop.
    times = [time for time, choice in choices if choice.get("text") or not choice.get("finish_reason")] or [
        choices[0][0]
    ]
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    if not 0 <= cached < usage["prompt_tokens"] or usage["completion_tokens"] < 1:
        raise ValueError(usage)
    return Timing(usage["prompt_tokens"], cached, sent, times, usage["completion_tokens"])
