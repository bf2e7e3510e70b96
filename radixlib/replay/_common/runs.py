"""What every kind of replay shares: the warm-up, progress, and the names of policies in results."""

import numbers
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

from radixlib import Lease
from radixlib._core.arguments import check_int, check_number
from radixlib.replay.trace import OUTCOMES, Trace

Progress: TypeAlias = Callable[[int], object]

PROGRESS_STEP = 500


def is_optimal(eviction: object) -> bool:
    """Whether this is a spec of `optimal`, which has no options."""
    if isinstance(eviction, Mapping) and len(eviction) == 1:
        eviction = eviction.get("name")
    return isinstance(eviction, str) and re.sub("[-_]", "", eviction.lower()) == "optimal"


def check_capacity(trace: Trace, capacity: object, name: str = "capacity") -> int:
    tokens = check_int(capacity, name, 0)
    if tokens < trace.block_size:
        raise ValueError(f"a {name} of {tokens} tokens is less than one of the trace's blocks ({trace.block_size})")
    return tokens


def warmup_requests(trace: Trace, warmup: object) -> int:
    """How many of the first requests are not counted, from a number of them or a fraction."""
    if isinstance(warmup, numbers.Integral):
        count = check_int(warmup, "warmup", 0)
    else:
        count = int(check_number(warmup, "warmup, as a fraction,", 0, 1) * len(trace))
    if count >= len(trace):
        raise ValueError(f"a warmup of {count:,} requests leaves none of the trace's {len(trace):,} to count")
    return count


def end_turn(lease: Lease, trace: Trace, index: int) -> None:
    """Releases a request's lease, with what the trace knows of how its turn ended."""
    outcome: Any = OUTCOMES[trace._outcomes.item(index)]
    lease.release(outcome, answer_len=None if trace._guessed_answers else trace.output_lengths.item(index))


def in_batches(count: int, progress: Progress | None) -> Iterator[int]:
    """`range(count)`, telling `progress` after each batch how many it held."""
    for start in range(0, count, PROGRESS_STEP):
        batch = range(start, min(start + PROGRESS_STEP, count))
        yield from batch
        if progress:
            progress(len(batch))


def label_of(spec: object) -> str:
    """A policy spec as the command line writes it: `slru`, or `slru:protected_fraction=0.2`."""
    if isinstance(spec, Mapping):
        options = (f"{option}={value}" for option, value in spec.items() if option != "name")
        return ":".join((str(spec.get("name")), *options))
    return spec.lower() if isinstance(spec, str) else type(spec).__name__
