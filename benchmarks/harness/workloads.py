"""The prompts that the benchmarks replay: Mooncake's conversation trace, or generated chats where it is missing."""

import itertools
import json
import os
import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike, NDArray

TRACES = Path(os.environ.get("RADIXLIB_TRACES") or Path(__file__).resolve().parents[3] / "shared" / "traces")
CONVERSATION_TRACE = TRACES / "mooncake" / "conversation_trace.jsonl"

BLOCK_TOKENS = 512
CHARS_PER_TOKEN = 4
VOCABULARY = 150_000

CACHE_REQUESTS = 3_000
CACHE_CAPACITY = 3_000_000

ROUTER_REQUESTS = 2_000
ROUTER_WORKERS = 64
WORKER_CAPACITY = 250_000
OPEN_ROUTES_PER_WORKER = 2


@dataclass(frozen=True)
class Request:
    length: int
    block_ids: list[int]


class Workload:
    """Requests whose block ids stand for seeded content.

    Each prompt is built when it is asked for, so it is as warm in the processor's cache as one that a server has just
    parsed, and the workload never holds tens of millions of Python ints.
    """

    def __init__(self, requests: list[Request], source: str) -> None:
        self.source = source
        rows: dict[int, int] = {}
        self._prompts = [
            (request.length, np.array([rows.setdefault(block, len(rows)) for block in request.block_ids]))
            for request in requests
        ]
        self._block_count = len(rows)
        self.input_tokens = sum(request.length for request in requests)

    def __len__(self) -> int:
        return len(self._prompts)

    def __str__(self) -> str:
        return f"{len(self):,} requests of {self.source}, mean {self.input_tokens / len(self):,.0f} tokens"

    def percent(self, tokens: float) -> float:
        """`tokens` as a share of all input tokens."""
        return 100 * tokens / self.input_tokens

    def arrays(self, dtype: DTypeLike = np.int32) -> Iterator[NDArray]:
        """Each prompt as a NumPy array of token ids."""
        for length, rows in self._prompts:
            yield self._token_blocks[rows].ravel()[:length].astype(dtype, copy=False)

    def lists(self) -> Iterator[list[int]]:
        """The prompts of `arrays` as lists."""
        return (tokens.tolist() for tokens in self.arrays())

    def texts(self) -> Iterator[str]:
        """Each prompt as printable ASCII, four characters to a token."""
        for length, rows in self._prompts:
            yield self._text_blocks[rows].ravel()[: length * CHARS_PER_TOKEN].tobytes().decode("ascii")

    def prompts(self, form: str) -> Iterator:
        """The prompts in the named form: "list", "text" or a NumPy integer type."""
        return self.lists() if form == "list" else self.texts() if form == "text" else self.arrays(form)

    @cached_property
    def _token_blocks(self) -> NDArray[np.int32]:
        return np.random.default_rng(0).integers(VOCABULARY, size=(self._block_count, BLOCK_TOKENS), dtype=np.int32)

    @cached_property
    def _text_blocks(self) -> NDArray[np.uint8]:
        shape = (self._block_count, BLOCK_TOKENS * CHARS_PER_TOKEN)
        return np.random.default_rng(1).integers(ord(" "), ord("~") + 1, size=shape, dtype=np.uint8)


@cache
def conversations(count: int) -> Workload:
    """The first `count` requests. `str()` of the result says whether they are the trace's or generated."""
    if CONVERSATION_TRACE.is_file():
        with CONVERSATION_TRACE.open(encoding="utf-8-sig") as lines:
            rows = map(json.loads, itertools.islice(filter(str.strip, lines), count))
            requests = [Request(row["input_length"], row["hash_ids"]) for row in rows]
        return Workload(requests, "Mooncake's conversation trace")
    if os.environ.get("RADIXLIB_TRACES"):
        raise FileNotFoundError(f"RADIXLIB_TRACES is set, but there is no {CONVERSATION_TRACE}")
    requests = list(itertools.islice(_generated_chats(), count))
    return Workload(requests, "generated chats (set RADIXLIB_TRACES to replay Mooncake's trace)")


def cache_workload() -> Workload:
    return conversations(CACHE_REQUESTS)


def router_workload() -> Workload:
    return conversations(ROUTER_REQUESTS)


def _generated_chats() -> Iterator[Request]:
    """Long prompts behind one system block. Two in five continue a recent chat."""
    rng = random.Random(0)
    fresh_ids = itertools.count(1)
    chats: list[list[int]] = []
    while True:
        if chats and rng.random() < 0.4:
            history, new_tokens = rng.choice(chats[-600:]), rng.expovariate(1 / 1_500)
        else:
            history, new_tokens = [0], min(rng.lognormvariate(8.9, 1.0), 100_000)
        length = len(history) * BLOCK_TOKENS + int(new_tokens) + 1
        block_ids = history + [next(fresh_ids) for _ in range(int(new_tokens) // BLOCK_TOKENS + 1)]
        chats.append(block_ids[: length // BLOCK_TOKENS])
        yield Request(length, block_ids)
