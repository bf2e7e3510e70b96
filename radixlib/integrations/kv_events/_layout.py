"""The wire layout of KV events: the fields that we read, of every version of vLLM and SGLang."""

from typing import Any

from radixlib._extras import needs_extra
from radixlib.events import Tier

with needs_extra("events"):
    import msgspec

fields_of = msgspec.structs.astuple

ABSENT = msgspec.UNSET
# As the engines, their connectors, LMCache, Dynamo and llm-d name them, in any letter case.
_MEDIA: dict[Tier, str] = {
    "gpu": "GPU DEVICE HBM CUDA NPU XPU TPU",
    "cpu": "CPU CPU_PINNED CPU_TIER1 HOST HOST_PINNED DRAM LOCAL_CPU",
    "disk": "STORAGE DISK CPU_TIER2 SSD NVME FS LOCAL_DISK",
    "external": "EXTERNAL REMOTE NETWORK SHARED SHARED_STORAGE OBJ OBJECT_STORE",
}
TIER_OF_MEDIUM: dict[str | None, Tier] = {name: tier for tier, names in _MEDIA.items() for name in names.split()}
TIER_OF_MEDIUM[None] = "gpu"
FULL_ATTENTION_KINDS = frozenset({"full_attention", "mla_attention", "sink_full_attention"})


class WireEvent(msgspec.Struct, gc=False):
    """An event sent as a map. Fields are checked later, since an event type that we skip may use their names."""

    type: Any
    block_hashes: Any = None
    parent_block_hash: Any = ABSENT
    token_ids: Any = None  # lifted out before msgspec reads the batch
    block_size: Any = None
    lora_id: Any = None
    medium: Any = None
    lora_name: Any = None
    extra_keys: Any = None
    group_idx: Any = None
    kv_cache_spec_kind: Any = None
    locality: Any = None
    ownership: Any = None
    cache_salt: Any = None
    request_cache_salt: Any = ABSENT
    radixlib_namespace: Any = None
    session_id: Any = None


class WireBatch(msgspec.Struct, array_like=True, gc=False):
    ts: float
    events: list[WireEvent | list[Any]]
    dp_rank: int | None = None


_DEFAULTS = fields_of(WireEvent(None))
# What vLLM put after `medium`. A value of another type there is some other engine's or version's field.
_STORED_TAIL = (str, list, int, str)


def from_array(event: list[Any]) -> tuple[Any, ...]:
    """The fields of an event sent as an array, in the order of `WireEvent`."""
    if len(event) > 2 and event[0] == "BlockRemoved":
        group = event[3] if len(event) > 3 and type(event[3]) is int else None
        return fields_of(WireEvent(event[0], event[1], medium=event[2], group_idx=group))
    if len(event) > 7:
        tail = zip(event[7:], _STORED_TAIL, strict=False)
        event = event[:7] + [value if type(value) is kind else None for value, kind in tail]
    return tuple(event) + _DEFAULTS[len(event) :]
