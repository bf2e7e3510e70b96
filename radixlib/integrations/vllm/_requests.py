"""What both managers read from a vLLM request."""

import re
from typing import Any

from vllm.v1.request import RequestStatus

from radixlib import Outcome

_ANSWERED = (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED)
_MOST_URGENT = 2**63 - 1
_TOOL_CALL_TOKEN = re.compile(r"(tool|function).?call|<\|(call|python_tag)\|>", re.IGNORECASE)


def priority_of(request: Any) -> int:
    """In vLLM a lower number is more urgent, and a client may send any."""
    return max(-_MOST_URGENT, min(_MOST_URGENT, -int(request.priority)))


def answer_len_of(request: Any) -> int | None:
    """None if no turn has ended: the request was preempted or aborted, or has failed."""
    return request.num_output_tokens if request.status in _ANSWERED else None


def tool_call_tokens(tokenizer: Any) -> frozenset[int]:
    """The ids with which the model marks a tool call. vLLM's own parser of tool calls is in another process."""
    if tokenizer is None:
        return frozenset()
    special = dict(zip(tokenizer.all_special_tokens, tokenizer.all_special_ids, strict=True))
    named = special | tokenizer.get_added_vocab()
    return frozenset(token for text, token in named.items() if _TOOL_CALL_TOKEN.search(text))


def outcome_of(request: Any, tool_calls: frozenset[int]) -> Outcome | None:
    """None if the answer was cut short, or if the model has no token by which to tell."""
    if not tool_calls or request.status != RequestStatus.FINISHED_STOPPED:
        return None
    return "end_of_turn" if tool_calls.isdisjoint(request.output_token_ids[:]) else "tool_call"


def was_preempted(request: Any) -> bool:
    """For a request whose blocks are being freed.

    vLLM shares a block when it schedules it. Its priority policy can then preempt the request in the same step, so
    that shared blocks beyond `num_computed_tokens` never get their KV. They must leave the cache.
    """
    return bool(request.status == RequestStatus.RUNNING)
