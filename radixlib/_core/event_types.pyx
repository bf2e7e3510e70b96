"""KV events as packed, checked values. `radixlib.events` is their public home."""

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize, PyBytes_GET_SIZE
from cpython.long cimport PyLong_AsLongLongAndOverflow, PyLong_AsUnsignedLongLong
from cpython.number cimport PyIndex_Check, PyNumber_Index

from radixlib._core.arguments cimport brief, check_flag, check_int, check_namespace
from radixlib._core.ids cimport MAX_LENGTH, TOKEN_BITS, Ids
from radixlib._core.kernels cimport digest_blocks

from radixlib.errors import EventError


cdef tuple TIERS = ("gpu", "cpu", "disk", "external")
# Only this module has it, so no Python call makes an event whose fields are not filled in.
cdef object FILLED_BY_CALLER = object()


cdef class KVEvent:
    """A change to what one engine's KV cache holds."""

    def __eq__(self, other):
        return self.__reduce__() == other.__reduce__() if type(other) is type(self) else NotImplemented

    def __hash__(self):
        return hash(repr(self))

    def __repr__(self):
        return f"{type(self).__name__}({', '.join([f'{name}={value!r}' for name, value in fields_of(self).items()])})"

    def __reduce__(self):
        return rebuild, (type(self), fields_of(self))


cdef class BlockEvent(KVEvent):
    def __cinit__(self):
        self.hashes = b""
        self.group_index = NO_GROUP

    @property
    def block_hashes(self):
        """The engine's names for the blocks, as unsigned 64-bit ints."""
        return [hashes_of(self)[i] for i in range(self.count)]

    @property
    def tier(self):
        """Where the blocks are: "gpu", "cpu", "disk" or "external"."""
        return TIERS[self.tier_index]

    @property
    def group(self):
        """The KV cache group of a hybrid model's layers, or None."""
        return self.group_index if self.group_index != NO_GROUP else None


@cython.final
cdef class BlockStored(BlockEvent):
    """BlockStored(block_hashes, parent_block_hash=None, token_ids=(), block_size=0, *, namespace=None, tier='gpu', \
group=None, full_attention=True, session_id=None)\n--\n
    Consecutive blocks of `block_size` tokens were stored after the block `parent_block_hash`, or at the root.

    A hash is a 64-bit int, signed or not, or bytes. `token_ids` may be empty for a further copy of known blocks.
    `namespace` counts only at the root: later blocks take their parent's. `full_attention` says whether the layers
    of `group` keep every block of a prefix, as sliding-window and recurrent layers do not. `session_id` is
    that of the request which stored them.
    """

    def __cinit__(
        self, block_hashes, parent_block_hash=None, token_ids=(), block_size=0,
        *, namespace=None, tier="gpu", group=None, full_attention=True, session_id=None,
    ):
        self.tokens = b""
        if block_hashes is FILLED_BY_CALLER:
            return
        fill_blocks(self, block_hashes, tier, group)
        if parent_block_hash is not None:
            self.parent, self.has_parent = read_hash(parent_block_hash, "parent_block_hash"), True
        self.namespace = check_namespace(namespace)
        self.full_attention = check_flag(full_attention, "full_attention")
        if session_id is not None and type(session_id) is not str:
            raise TypeError(f"session_id must be a str or None, not {brief(session_id)}")
        self.session_id = session_id
        fill_tokens(self, read_tokens(token_ids), check_int(block_size, "block_size", 0, MAX_LENGTH))

    @property
    def parent_block_hash(self):
        """The hash of the block before the first, or None at the root."""
        return self.parent if self.has_parent else None

    @property
    def token_ids(self):
        """The tokens of all the blocks, in order."""
        return [tokens_of(self)[i] for i in range(len(self.tokens) // 4)]


@cython.final
cdef class BlockRemoved(BlockEvent):
    """BlockRemoved(block_hashes, *, tier='gpu', group=None)\n--\n
    Blocks left one tier. They may still be in another.
    """

    def __cinit__(self, block_hashes, *, tier="gpu", group=None):
        if block_hashes is not FILLED_BY_CALLER:
            fill_blocks(self, block_hashes, tier, group)


@cython.final
cdef class AllBlocksCleared(KVEvent):
    """The engine holds nothing any more, in any tier."""


@cython.final
cdef class EventsMissed(KVEvent):
    """A subscriber's own word that it may have missed events, so that the engine may hold anything or nothing."""


def rebuild(kind, fields):
    return kind(**fields)


cdef dict fields_of(KVEvent event):
    names = ()
    if type(event) is BlockStored:
        names = (
            "block_hashes", "parent_block_hash", "token_ids", "block_size", "namespace", "tier", "group",
            "full_attention",
        ) + ("session_id",) * (event.session_id is not None)
    elif type(event) is BlockRemoved:
        names = ("block_hashes", "tier", "group")
    return {name: getattr(event, name) for name in names}


cdef int fill_blocks(BlockEvent event, object hashes, object tier, object group) except -1:
    event.hashes = read_hashes(hashes)
    event.count = len(event.hashes) // 8
    event.tier_index = read_tier(tier)
    if group is not None:
        event.group_index = check_int(group, "group", 0, MAX_GROUP)
    return 0


cdef int fill_tokens(BlockStored event, bytes tokens, Py_ssize_t block_size) except -1:
    if len(tokens) and len(tokens) // 4 != event.count * block_size:
        raise EventError(f"{len(tokens) // 4} token_ids do not fill {event.count} blocks of block_size {block_size}")
    event.tokens, event.block_size = tokens, block_size
    return 0


cdef BlockStored new_stored(bytes hashes, bytes tokens, Py_ssize_t block_size, int tier):
    cdef BlockStored event = BlockStored.__new__(BlockStored, FILLED_BY_CALLER)
    event.hashes, event.count, event.tier_index, event.full_attention = hashes, len(hashes) // 8, tier, True
    fill_tokens(event, tokens, block_size)
    return event


cdef BlockRemoved new_removed(bytes hashes, int tier):
    cdef BlockRemoved event = BlockRemoved.__new__(BlockRemoved, FILLED_BY_CALLER)
    event.hashes, event.count, event.tier_index = hashes, len(hashes) // 8, tier
    return event


cdef uint64_t read_hash(object value, str name) except? 0:
    cdef uint64_t digest = 0
    cdef int overflow
    if type(value) is not int:
        if isinstance(value, bytes):
            digest_blocks(PyBytes_AS_STRING(value), PyBytes_GET_SIZE(value), 1, &digest)
            return digest
        if not PyIndex_Check(value) or isinstance(value, bool):
            raise TypeError(f"{name} must be an int or bytes, not {brief(value)}")
        value = PyNumber_Index(value)
    digest = <uint64_t>PyLong_AsLongLongAndOverflow(value, &overflow)
    if overflow == 0:
        return digest
    try:
        return PyLong_AsUnsignedLongLong(value)
    except OverflowError:
        raise EventError(f"{name} must fit in 64 bits, not {brief(value)}") from None


cdef bytes read_hashes(object values):
    if not isinstance(values, (list, tuple, range)) and not hasattr(values, "__array__"):
        raise TypeError(f"block_hashes must be a list, not {brief(values)}")
    if len(values) > MAX_LENGTH:
        raise EventError(f"block_hashes is longer than the limit of {MAX_LENGTH:,}")
    cdef tuple items = tuple(values)
    cdef bytes packed = PyBytes_FromStringAndSize(NULL, 8 * len(items))
    cdef Py_ssize_t i
    for i in range(len(items)):
        (<uint64_t*>PyBytes_AS_STRING(packed))[i] = read_hash(items[i], "a block hash")
    return packed


cdef bytes read_tokens(object values):
    cdef Ids ids = Ids.__new__(Ids, "token_ids", TOKEN_BITS)
    ids.read(values, False)
    return PyBytes_FromStringAndSize(<const char*>ids.data, 4 * ids.length)


cdef int read_tier(object name) except -1:
    if not isinstance(name, str):
        raise TypeError(f"tier must be a str, not {brief(name)}")
    if name not in TIERS:
        raise ValueError(f"tier must be one of {', '.join(TIERS)}, not {brief(name)}")
    return TIERS.index(name)


cpdef list check_events(object events):
    if type(events) is not list and not hasattr(events, "__iter__"):
        raise TypeError(f"events must be a list of KV events, not {type(events).__name__}")
    cdef list checked = list(events)
    for event in checked:
        if type(event) not in (BlockStored, BlockRemoved, AllBlocksCleared, EventsMissed):
            raise TypeError(f"events must be BlockStored, BlockRemoved or AllBlocksCleared, not {brief(event)}")
    return checked
