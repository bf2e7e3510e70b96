"""The KV events of vLLM and SGLang, as they travel: msgpack batches. Needs the `events` extra."""

import hashlib
import marshal
import time
from collections.abc import Iterable
from typing import Any

from radixlib._core.arguments import check_int, check_number
from radixlib._core.event_types import check_events
from radixlib._extras import needs_extra
from radixlib._types import Namespace
from radixlib.events import BlockRemoved, BlockStored, EventsMissed, KVEvent

with needs_extra("events"):
    import msgspec

from radixlib.integrations.kv_events._decode import decode
from radixlib.integrations.kv_events._layout import WireBatch

__all__ = ["EventBatch", "decode_batch", "encode_batch"]

_MEDIUM_OF_TIER = {"gpu": "GPU", "cpu": "CPU", "disk": "STORAGE", "external": "EXTERNAL"}
_SURELY_READABLE_BYTES = 8 << 20  # too few to pass any limit, since each event, array and map takes some
_parse = msgspec.msgpack.Decoder(WireBatch).decode


class EventBatch(msgspec.Struct, frozen=True):
    """One message of an engine: its clock in seconds, its events in order, and its data-parallel rank if it says.

    `unknown_media` has the medium of each event that was skipped because that names no tier that we know.
    """

    timestamp: float
    events: list[KVEvent]
    dp_rank: int | None
    unknown_media: tuple[str, ...] = ()


def decode_batch(payload: bytes | bytearray | memoryview) -> EventBatch:
    """Decode the payload frame of any version of vLLM or SGLang.

    Unknown fields, event types, media and owners are skipped. A malformed payload, or one over the limits of 128 MiB,
    2**20 events and 32 levels of nesting, raises `EventError`.
    """
    return EventBatch(*decode(payload, _parse))


def encode_batch(events: Iterable[KVEvent], *, dp_rank: int | None = None, timestamp: float | None = None) -> bytes:
    """The payload frame for `events`, in vLLM's map layout. `timestamp` defaults to now.

    A namespace `(adapter, salt)` travels as vLLM's does. Any other looks like a salt to other readers, and comes back
    from `decode_batch` as it was. Events that are over the limits of one batch raise `EventError`; send them in slices.
    """
    timestamp = time.time() if timestamp is None else check_number(timestamp, "timestamp")
    dp_rank = None if dp_rank is None else check_int(dp_rank, "dp_rank")
    payload = msgspec.msgpack.encode([timestamp, [_wire_fields(event) for event in check_events(events)], dp_rank])
    if len(payload) > _SURELY_READABLE_BYTES:
        decode_batch(payload)
    return payload


def _wire_fields(event: KVEvent) -> dict[str, Any]:
    fields: dict[str, Any] = {"type": "AllBlocksCleared" if isinstance(event, EventsMissed) else type(event).__name__}
    if isinstance(event, BlockStored | BlockRemoved):
        fields.update(block_hashes=event.block_hashes, medium=_MEDIUM_OF_TIER[event.tier])
        if event.group is not None:
            fields["group_idx"] = event.group
    if isinstance(event, BlockStored):
        fields.update(parent_block_hash=event.parent_block_hash, token_ids=event.token_ids, block_size=event.block_size)
        fields.update(lora_id=None, lora_name=None)
        if event.session_id is not None and _is_encodable(event.session_id):
            fields["session_id"] = event.session_id
        if not event.full_attention:
            fields["kv_cache_spec_kind"] = "unknown"
        if event.namespace is not None and fields["block_hashes"]:
            _add_namespace(fields, event.namespace)
    return fields


def _add_namespace(fields: dict[str, Any], namespace: Namespace) -> None:
    encodable = _is_encodable(namespace)
    match namespace:
        case (str() | None as adapter, str() | None as salt) if encodable:
            pass
        case _:
            adapter, salt = None, hashlib.sha256(marshal.dumps(namespace, 2)).hexdigest()
            if encodable:
                fields["radixlib_namespace"] = namespace
    keys = [[adapter] if adapter is not None else None] * len(fields["block_hashes"])
    if salt is not None and fields["parent_block_hash"] is None:
        keys[0] = [*(keys[0] or ()), salt]
    fields.update(lora_name=adapter, extra_keys=keys)


def _is_encodable(namespace: Namespace) -> bool:
    """Msgpack has no int beyond 64 bits, and no lone surrogate."""
    try:
        msgspec.msgpack.encode(namespace)
    except (OverflowError, UnicodeEncodeError):
        return False
    return True
