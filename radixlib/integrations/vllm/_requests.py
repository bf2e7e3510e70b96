"""What both managers read from a vLLM request."""

from typing import Any

from vllm.logger import init_logger
from vllm.v1.request import RequestStatus

# Under vLLM's name, or its logging configuration would hide the lines.
logger = init_logger("vllm.radixlib")

QUEUED = (RequestStatus.WAITING, RequestStatus.PREEMPTED)
_MOST_URGENT = 2**63 - 1


def priority_of(request: Any) -> int:
    """In vLLM a lower number is more urgent, and a client may send any."""
    return max(-_MOST_URGENT, min(_MOST_URGENT, -int(request.priority)))


def was_preempted(request: Any) -> bool:
    """For a request whose blocks are being freed.

    vLLM shares a block when it schedules it. Its priority policy can then preempt the request in the same step, so
    that shared blocks beyond `num_computed_tokens` never get their KV. They must leave the cache.
    """
    return bool(request.status == RequestStatus.RUNNING)
