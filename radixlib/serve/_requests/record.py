"""What is known of a request, for the metrics and the request log."""

import time
from dataclasses import dataclass, field

from radixlib import Route

CLIENT_GONE = 499  # as nginx counts it


@dataclass(slots=True)
class Record:
    id: str
    path: str  # "other" unless it is a fixed route
    arrived: float = field(default_factory=time.monotonic)
    status: int = CLIENT_GONE
    tenant: str = ""
    model: str | None = None  # if a worker lists it
    is_streamed: bool = False
    attempts: int = 0
    route: Route | None = None  # of the last attempt
    # Seconds. The last two count from the arrival.
    queue_wait: float | None = None
    first_token: float | None = None
    duration: float = 0
    # Of the answer. The counts are the engine's own.
    has_answer: bool = False
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    estimated_output_tokens: int | None = None
    stop_reason: str | None = None
    # Only for the log, which gets digests of them.
    prompt: tuple[int | None, bytes] | None = None  # its characters, and its blocks' ids
    session: str | None = None
    response_id: str | None = None
    previous_response_id: str | None = None
