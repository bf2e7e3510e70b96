"""Dynamo's router index: hash a prompt, match it, and store the blocks that the chosen worker lacks."""

import itertools
import json
from collections import OrderedDict, defaultdict
from collections.abc import Sequence

from benchmarks.harness.measure import now
from benchmarks.harness.rows import Sample
from benchmarks.harness.workloads import WORKER_CAPACITY, router_workload

BLOCK_TOKENS = 64


def _chained(content_hashes: list[int]) -> list[int]:
    """An engine names a block by its content and all before it."""
    return list(itertools.accumulate(content_hashes, lambda parent, content: hash((parent, content)) % 2**64))


def match_and_insert(workers: Sequence[int], form: str = "list", time_hashing: bool = True) -> Sample:
    """Record each prompt on the worker given for it. Writing the events, and evicting to capacity, are not timed.

    Only the hashing reads the tokens, so without it the tree pays for no conversion of them from Python.
    """
    from dynamo._core import RadixTree, compute_block_hash_for_seq

    tree, event_ids = RadixTree(), itertools.count()
    held_by: dict[int, OrderedDict[int, None]] = defaultdict(OrderedDict)

    def event(**data: dict) -> bytes:
        return json.dumps({"event_id": next(event_ids), "data": data}).encode()

    workload, costs, hits = router_workload(), [], 0
    for tokens, worker in zip(workload.prompts(form), workers, strict=True):
        start = now()
        contents = compute_block_hash_for_seq(tokens, BLOCK_TOKENS)
        if not time_hashing:
            start = now()
        scores = tree.find_matches(contents).scores
        cost = now() - start
        hits += max(scores.values(), default=0) * BLOCK_TOKENS

        names, held = _chained(contents), held_by[worker]
        known = sum(name in held for name in names)
        if blocks := [{"block_hash": n, "tokens_hash": c} for n, c in zip(names, contents, strict=True)][known:]:
            stored = event(stored={"parent_hash": names[known - 1] if known else None, "blocks": blocks})
            start = now()
            tree.apply_event(worker, stored)
            cost += now() - start
        costs.append(cost / 1e3)

        # From the end, so that a prompt's tail is older than its head.
        for name in reversed(names):
            held[name] = None
            held.move_to_end(name)
        if evicted := [held.popitem(last=False)[0] for _ in range(len(held) - WORKER_CAPACITY // BLOCK_TOKENS)]:
            tree.apply_event(worker, event(removed={"block_hashes": evicted}))
    return Sample(costs, workload.percent(hits))
