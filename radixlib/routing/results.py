"""What a router tells about itself."""

from dataclasses import dataclass

from radixlib.routing._fleet.worker import Worker


@dataclass(frozen=True, slots=True)
class Candidate:
    """An eligible worker as a policy sees it: `matched` tokens of the prompt, open routes, and a score.

    A lower score is better. Its unit is the policy's own, and a policy written in Python scores everyone 0.
    """

    worker: Worker
    matched: int
    load: int
    score: float


@dataclass(frozen=True, slots=True)
class RouterStats:
    """A router's state, and its totals since it was made.

    `available_workers` could take a request now. `draining_workers` were removed and still have open routes, which
    count in `load` and `pending_tokens`. `index_size` is in tokens or characters.
    """

    workers: int
    regular_workers: int
    prefill_workers: int
    decode_workers: int
    healthy_workers: int
    available_workers: int
    draining_workers: int
    open_circuits: int
    half_open_circuits: int
    models: int
    load: int
    pending_tokens: int
    index_size: int
    routes: int
    failures: int
    input_tokens: int
    matched_tokens: int


@dataclass(frozen=True, slots=True)
class WorkerStats:
    """A worker's state, as its own attributes give it, and its totals since it was added.

    `refusals` counts `Route.busy`. `matched_tokens` is how many of the `input_tokens` the router expected to be cached.
    The `reported` fields cover only the routes for which the engine gave its own count, so that the prediction,
    `reported_matched_tokens`, can be set against the truth, `cached_tokens`. `mispredicted_tokens` sums the difference
    of each, either way. `linked_routes` counts the texts that its KV events were linked to.
    """

    worker: Worker
    state: str
    load: int
    pending_tokens: int
    speed: float
    expected_wait: float
    routes: int
    failures: int
    refusals: int
    input_tokens: int
    matched_tokens: int
    reported_input_tokens: int
    reported_matched_tokens: int
    cached_tokens: int
    mispredicted_tokens: int
    linked_routes: int
