"""From the fields that vLLM and SGLang send to our events."""

from cpython.buffer cimport PyObject_CheckBuffer

from radixlib._core.arguments cimport brief, check_int, check_namespace
from radixlib._core.event_types cimport (
    MAX_GROUP,
    AllBlocksCleared,
    BlockEvent,
    BlockStored,
    new_removed,
    new_stored,
    read_hash,
    read_hashes,
    read_tier,
)
from radixlib._core.ids cimport MAX_LENGTH
from radixlib.integrations.kv_events._msgpack cimport lift_tokens

from radixlib.errors import EventError
from radixlib.integrations.kv_events import _layout
from radixlib.integrations.kv_events._extra_keys import read_extra_keys
from radixlib.integrations.kv_events._layout import fields_of, from_array


# The order of `_layout.WireEvent`.
cdef enum:
    TYPE, HASHES, PARENT, TOKENS, BLOCK_SIZE, LORA_ID, MEDIUM, LORA_NAME, EXTRA_KEYS, GROUP, GROUP_KIND
    LOCALITY, OWNERSHIP, CACHE_SALT, REQUEST_CACHE_SALT, OUR_NAMESPACE, SESSION_ID

cdef object ABSENT = _layout.ABSENT
cdef frozenset FULL_ATTENTION_KINDS = _layout.FULL_ATTENTION_KINDS
cdef dict TIER_INDEXES = {medium: read_tier(tier) for medium, tier in _layout.TIER_OF_MEDIUM.items()}
cdef int EXTERNAL = read_tier("external")


def decode(payload, parse):
    """The time, events, rank and unknown media of a batch. `parse` is msgspec's decoder of `_layout.WireBatch`."""
    cdef list events = [], tokens = [], unknown_media = []
    cdef Py_ssize_t number = 0
    if type(payload) is not bytes:
        if not PyObject_CheckBuffer(payload):
            raise TypeError(f"payload must be bytes, not {type(payload).__name__}")
        payload = memoryview(payload).tobytes()
    payload = lift_tokens(<bytes>payload, tokens)
    try:
        timestamp, items, rank = fields_of(parse(payload))
    except (TypeError, ValueError, OverflowError) as error:
        raise EventError(f"the payload is no batch of KV events: {error}") from None
    try:
        for item, packed in zip(items, tokens):
            event = convert(from_array(item) if type(item) is list else fields_of(item), packed, unknown_media)
            if type(event) is BlockStored and type(item) is list and is_vllms_array(item):
                (<BlockStored>event).counts_copies = True
            if event is not None:
                events.append(event)
            number += 1
    except (TypeError, ValueError) as error:
        raise EventError(f"event {number} of the batch: {error}") from None
    return timestamp, events, rank, tuple(unknown_media)


cdef object convert(tuple fields, bytes tokens, list unknown_media):
    """None for an event that is not about the engine's own blocks in a tier that we know."""
    cdef BlockEvent event
    kind = fields[TYPE]
    if type(kind) is not str:
        raise TypeError(f"its type must be a str, not {brief(kind)}")
    cdef bint is_store = kind == "BlockStored"
    if not is_store and kind != "BlockRemoved":
        return AllBlocksCleared() if kind == "AllBlocksCleared" else None
    medium = text_or_none(fields[MEDIUM], "medium")
    if fields[OWNERSHIP] is not None:
        return None
    tier = TIER_INDEXES.get(medium)
    if tier is None:
        tier = TIER_INDEXES.get(medium.partition(":")[0].strip().upper().replace("-", "_"))  # "cuda:0" too
    if tier is None:
        unknown_media.append(medium)
        return None
    if fields[LOCALITY] == "REMOTE":
        tier = EXTERNAL
    cdef bytes hashes = read_hashes(fields[HASHES])
    event = convert_store(fields, hashes, tokens, tier) if is_store else new_removed(hashes, tier)
    if fields[GROUP] is not None:
        event.group_index = check_int(fields[GROUP], "group_idx", 0, MAX_GROUP)
    return event


cdef BlockStored convert_store(tuple fields, bytes hashes, bytes tokens, int tier):
    cdef Py_ssize_t block_size = check_int(fields[BLOCK_SIZE], "block_size", 0, MAX_LENGTH), count = len(hashes) // 8
    if tokens is None:
        raise ValueError("token_ids must be a list of ints in [0, 2**32), or of pairs of them")
    parent = fields[PARENT]
    if parent is ABSENT:
        raise ValueError("it has no parent_block_hash")
    # vLLM leaves masked blocks out of the hashes but not of the tokens, and does not say which they are.
    if block_size and len(tokens) > 4 * count * block_size and len(tokens) % (4 * block_size) == 0:
        tokens = b""

    adapter = text_or_none(fields[LORA_NAME], "lora_name")
    salt = fields[REQUEST_CACHE_SALT]
    salt = text_or_none(fields[CACHE_SALT] if salt is ABSENT else salt, "cache_salt")
    keys = fields[EXTRA_KEYS]
    if keys is not None and says_more_than(keys, adapter) and len(tokens) == 4 * count * block_size != 0:
        salt, tokens = read_extra_keys(keys, adapter, parent is None, tokens, block_size)
    if adapter is None and fields[LORA_ID] is not None:
        adapter = check_int(fields[LORA_ID], "lora_id")

    cdef BlockStored event = new_stored(hashes, tokens, block_size, tier)
    event.counts_copies = fields[GROUP] is not None or keys is not None  # only vLLM has these fields
    if parent is not None:
        event.parent, event.has_parent = read_hash(parent, "parent_block_hash"), True
    if fields[OUR_NAMESPACE] is not None:
        event.namespace = check_namespace(as_tuples(fields[OUR_NAMESPACE]))
    elif adapter is not None or salt is not None:
        event.namespace = (adapter, salt)
    if type(fields[SESSION_ID]) is str:  # a client chooses it, so no other value may spoil a batch
        event.session_id = fields[SESSION_ID]
    if fields[GROUP_KIND] is not None:
        event.full_attention = text_or_none(fields[GROUP_KIND], "kv_cache_spec_kind") in FULL_ATTENTION_KINDS
    return event


cdef bint is_vllms_array(list event) except -1:
    """SGLang's stores end with their medium, and have signed hashes. vLLM announces each copy of a block on its own."""
    if len(event) != MEDIUM + 1:
        return len(event) <= MEDIUM or event[LORA_NAME] is None or type(event[LORA_NAME]) is str
    first = next(iter(event[HASHES]), 0)
    return type(first) is not int or first >> 63 > 0


cdef bint says_more_than(object extra_keys, object adapter) except -1:
    if type(extra_keys) is not list:
        raise TypeError(f"extra_keys must be a list, not {brief(extra_keys)}")
    for keys in <list>extra_keys:
        if keys is not None and not (type(keys) is list and len(<list>keys) == 1 and (<list>keys)[0] == adapter):
            return True
    return False


cdef inline object text_or_none(object value, str name):
    if value is not None and type(value) is not str:
        raise TypeError(f"{name} must be a str, not {brief(value)}")
    return value


cdef object as_tuples(object value):
    # `lift_tokens` has bounded the depth.
    return tuple([as_tuples(part) for part in value]) if type(value) is list else value
