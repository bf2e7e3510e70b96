"""Time to first token of hot prompts after a scan, on the tiny engine with a real model."""

import random
import sys
from collections.abc import Iterator
from functools import cache, partial

from benchmarks.harness.measure import now
from benchmarks.harness.rows import Faster, Row, Sample, main

PROMPT_TOKENS = 912
HOT_PROMPTS = 2
CAPACITY = 5 * PROMPT_TOKENS
SCANNED_DOCUMENTS = 3 * CAPACITY // PROMPT_TOKENS


def _documents() -> Iterator[list[int]]:
    rng = random.Random(0)
    while True:
        yield rng.choices(range(50_000), k=PROMPT_TOKENS)


@cache
def _model() -> object:
    from docs.examples.tiny_engine import load_model

    return load_model()


def hot_prompts_after_scan(eviction: str) -> Sample:
    """Ask the hot prompts twice, scan three times the cache's capacity in one-off documents, and ask again."""
    from docs.examples.tiny_engine import Engine, Request

    # One chunk a prompt, which is the quickest way to compute it cold.
    engine = Engine(_model(), capacity=CAPACITY, chunk=PROMPT_TOKENS, eviction=eviction)
    documents = _documents()
    hot = [next(documents) for _ in range(HOT_PROMPTS)]
    for prompt in (*hot, *hot, *(next(documents) for _ in range(SCANNED_DOCUMENTS))):
        engine.run([Request(prompt, max_new_tokens=1)])
    costs, cached = [], 0
    for prompt in hot:
        request = Request(prompt, max_new_tokens=1)
        start = now()
        engine.run([request])
        costs.append((now() - start) / 1e6)
        cached += request.cached
    return Sample(costs, 100 * cached / (HOT_PROMPTS * PROMPT_TOKENS))


TITLE = "A scan on a real model"
WORK = "Hit rates, %"
ROWS = [
    Row(
        "scan",
        "First token of a hot prompt under `slru`",
        "Under `lru`",
        partial(hot_prompts_after_scan, "slru"),
        partial(hot_prompts_after_scan, "lru"),
        Faster(7.6),
        unit="ms",
        tolerance=None,
    )
]

if __name__ == "__main__":
    sys.exit(main(["benchmarks.cache.scan"]))
