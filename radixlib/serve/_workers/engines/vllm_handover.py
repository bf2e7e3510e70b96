"""The fields of vLLM's hand-over, in which the prefill worker is asked for one token and keeps the prompt's KV.

Under NIXL its answer has a ticket, with which the decode worker fetches that KV. Under Mooncake both get the request at
once, and meet by its transfer id.
"""

import uuid
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import UNSET

TICKET = "kv_transfer_params"
MOONCAKE_PORT = 8998
FOR_PREFILL = {"do_remote_decode": True, "do_remote_prefill": False}
NO_REMOTE = dict.fromkeys(["remote_engine_id", "remote_block_ids", "remote_host", "remote_port"])

Fields = dict[str, Any]


class _PrefillAnswer(msgspec.Struct):
    kv_transfer_params: Fields | None = None


class _Registered(msgspec.Struct):
    engine_id: str


def can_hand_over(path: str, body: Mapping[str, Any]) -> bool:
    """KV can be fetched only once, and it does not hold the prompt's log probabilities."""
    prompts, tools = body.get("prompt"), body.get("tools")
    is_batch = isinstance(prompts, list) and len(prompts) > 1 and not isinstance(prompts[0], int)
    if is_batch or body.get("n") not in (None, 1) or body.get("use_beam_search") or body.get("prompt_embeds"):
        return False
    if body.get("prompt_logprobs") is not None or body.get("echo"):
        return False
    if path != "/v1/responses":
        return True
    # vLLM runs a built-in tool itself, and then asks its engine again with the same fields.
    kinds = [tool.get("type") for tool in tools if isinstance(tool, dict)] if isinstance(tools, list) else []
    is_kept_there = body.get("previous_response_id") or body.get("background")
    return all(kind == "function" for kind in kinds) and not is_kept_there


def prefill_fields(path: str, body: Mapping[str, Any], transfer: Fields) -> Fields:
    fields = {TICKET: FOR_PREFILL | transfer, "stream": False, "stream_options": UNSET}
    if path == "/v1/responses":
        return fields | {"max_output_tokens": 1, "store": False}
    limits = ["max_tokens", "min_tokens", *filter(body.get, ["max_completion_tokens"])]
    return fields | dict.fromkeys(limits, 1)


def ticket_of(answer: bytes) -> Fields | None:
    try:
        return msgspec.json.decode(answer, type=_PrefillAnswer).kv_transfer_params
    except msgspec.DecodeError:
        return None


def mooncake_fields(path: str, body: Mapping[str, Any], address: str, engine_id: str) -> tuple[Fields, Fields]:
    """For the prefill worker's body, and for the decode worker's."""
    transfer = {"transfer_id": f"xfer-{uuid.uuid4()}"}
    source = {"remote_bootstrap_addr": address, "remote_engine_id": engine_id}
    for_decode = {"do_remote_decode": False, "do_remote_prefill": True, **transfer, **source}
    return prefill_fields(path, body, transfer), {TICKET: for_decode}


def mooncake_engine_id(registry: bytes, rank: int | None) -> str:
    """From `/query` on the prefill worker's bootstrap port."""
    engines = msgspec.json.decode(registry, type=dict[int, _Registered])
    return engines[min(engines) if rank is None else rank].engine_id
