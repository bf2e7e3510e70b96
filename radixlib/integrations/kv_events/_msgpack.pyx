"""One pass over a batch before msgspec sees it, for two things that msgspec does not offer.

It holds the batch to our limits before anything is built, and reads token ids, which are nearly all of its bytes,
without making an object of each.
"""

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcmp, memcpy

from radixlib._core.memory cimport allocate, deallocate

from radixlib.errors import EventError


cdef enum:
    MAX_BYTES = 134217728     # 128 MiB
    MAX_EVENTS = 1048576
    MAX_CONTAINERS = 8388608  # each costs a byte to send, and a Python object to decode
    MAX_NESTING = 32
    EVENT_DEPTH = 3           # the batch, its list of events, an event
    TOKENS_PLACE = 3          # in an event that is an array
    NIL = 0xC0

cdef struct Container:
    int64_t unread
    int64_t size
    bint is_map

# By first byte: the whole size of a value where that byte fixes it, else 0.
cdef uint8_t FIXED_SIZE[256]
# By first byte: the bytes of the length that follows it.
cdef uint8_t LENGTH_BYTES[256]
# By first byte: whether it starts an unsigned int of at most 32 bits.
cdef uint8_t IS_PLAIN_ID[256]


cdef int fill_tables() except -1:
    for first in [*range(0x80), 0xC0, 0xC2, 0xC3, *range(0xE0, 0x100)]:
        FIXED_SIZE[first] = 1
    for first in range(0xA0, 0xC0):
        FIXED_SIZE[first] = 1 + first - 0xA0
    for first, size in enumerate([5, 9, 2, 3, 5, 9, 2, 3, 5, 9, 3, 4, 6, 10, 18], 0xCA):  # floats, ints, extensions
        FIXED_SIZE[first] = size
    for first, size in [*enumerate([1, 2, 4, 1, 2, 4], 0xC4), *enumerate([1, 2, 4, 2, 4, 2, 4], 0xD9)]:
        LENGTH_BYTES[first] = size
    for first in [*range(0x80), 0xCC, 0xCD, 0xCE]:
        IS_PLAIN_ID[first] = True
    return 0


fill_tables()


cdef inline uint64_t big_endian(const uint8_t* data, int size) noexcept:
    cdef uint64_t value = 0
    cdef int i
    for i in range(size):
        value = value << 8 | data[i]
    return value


cdef inline uint64_t length_at(const uint8_t* data) noexcept:
    return big_endian(data + 1, LENGTH_BYTES[data[0]]) if LENGTH_BYTES[data[0]] else data[0] & 0x0F


cdef bytes lift_tokens(bytes batch, list tokens):
    if len(batch) > MAX_BYTES:
        raise EventError(f"a batch of {len(batch):,} bytes is over the limit of {MAX_BYTES:,}")
    cdef uint8_t* rest = <uint8_t*>allocate(len(batch))
    cdef const char* data = batch
    try:
        return PyBytes_FromStringAndSize(<char*>rest, walk(<const uint8_t*>data, len(batch), rest, tokens))
    finally:
        deallocate(rest)


cdef Py_ssize_t walk(const uint8_t* data, int64_t size, uint8_t* rest, list tokens) except -1:
    """Copies all but the token ids to `rest`, and returns how many bytes that is."""
    cdef Container opened[MAX_NESTING + 1]
    cdef Container* inside = opened
    cdef int64_t at = 0, previous = 0, copied_to = 0, written = 0, containers = 0, length
    cdef const uint8_t* after = NULL
    cdef bint in_events = False
    cdef uint8_t first
    inside[0] = Container(1, 1, False)
    while inside.unread or inside != opened:
        if inside.unread == 0:
            inside -= 1
            continue
        if at >= size or at + LENGTH_BYTES[data[at]] >= size:
            raise EventError("the batch is cut short")
        first = data[at]
        inside.unread -= 1
        if FIXED_SIZE[first]:
            previous, at = at, at + FIXED_SIZE[first]
            continue
        if first == 0xC1:
            raise EventError(f"the batch is not msgpack: byte {at} starts no value")
        length = length_at(data + at)
        if 0xC4 <= first <= 0xDB:  # bytes, an extension with its type, or text
            previous, at = at, at + 1 + LENGTH_BYTES[first] + length + (0xC7 <= first <= 0xC9)
            continue

        if inside - opened == 1:
            in_events = inside.size - inside.unread == 2
            if length > MAX_EVENTS:
                raise EventError(f"a batch of {length:,} events is over the limit of {MAX_EVENTS:,}")
        elif in_events and inside - opened == EVENT_DEPTH - 1:
            tokens.append(None)
        elif in_events and inside - opened == EVENT_DEPTH and holds_tokens(inside, data + previous, at - previous):
            packed = unpack_tokens(data + at, data + size, &after)
            if packed is not None:
                tokens[len(tokens) - 1] = packed
                memcpy(rest + written, data + copied_to, at - copied_to)
                written += at - copied_to + 1
                rest[written - 1] = NIL
                previous = at
                at = copied_to = after - data
                continue
        containers += 1
        if inside - opened == MAX_NESTING:
            raise EventError(f"the batch is nested deeper than the limit of {MAX_NESTING}")
        if containers > MAX_CONTAINERS:
            raise EventError(f"the batch has more than the limit of {MAX_CONTAINERS:,} arrays and maps")
        inside += 1
        inside[0] = Container(2 * length, 2 * length, True) if is_map(first) else Container(length, length, False)
        previous, at = at, at + 1 + LENGTH_BYTES[first]
    if at != size:
        raise EventError("the batch is cut short" if at > size else "the batch has bytes after its end")
    memcpy(rest + written, data + copied_to, size - copied_to)
    return written + size - copied_to


cdef inline bint is_map(uint8_t container) noexcept:
    return container < 0x90 or container >= 0xDE


cdef inline bint holds_tokens(const Container* event, const uint8_t* before, int64_t before_size) noexcept:
    """Whether the value of `event` that was just begun, which follows `before`, is its token ids."""
    if not event.is_map:
        return event.size - event.unread == TOKENS_PLACE + 1
    if event.unread % 2 or not (before[0] == 0xA9 or 0xD9 <= before[0] <= 0xDB):
        return False
    return before_size == 10 + LENGTH_BYTES[before[0]] and memcmp(before + before_size - 9, b"token_ids", 9) == 0


cdef bytes unpack_tokens(const uint8_t* data, const uint8_t* end, const uint8_t** after):
    """Of a bigram, the first token counts."""
    cdef Py_ssize_t count = length_at(data), done = 0
    cdef uint32_t second
    if is_map(data[0]) or count > end - data:
        return None
    data += 1 + LENGTH_BYTES[data[0]]
    cdef bytes packed = PyBytes_FromStringAndSize(NULL, 4 * count)
    cdef uint32_t* tokens = <uint32_t*>PyBytes_AS_STRING(packed)
    while True:
        done += read_plain_ids(&data, end, tokens + done, count - done)
        if done == count:
            after[0] = data
            return packed
        if data < end and data[0] == 0x92:
            data += 1
            if not (read_id(&data, end, tokens + done) and read_id(&data, end, &second)):
                return None
        elif not read_id(&data, end, tokens + done):
            return None
        done += 1


cdef inline Py_ssize_t read_plain_ids(
    const uint8_t** cursor, const uint8_t* end, uint32_t* tokens, Py_ssize_t count
) noexcept:
    """The widths of ids follow no pattern, so there is no branch on them, and one load serves two steps."""
    cdef const uint8_t* data = cursor[0]
    cdef Py_ssize_t done = 0
    cdef uint64_t first = data[0] if data < end else NIL, word, tagged, size
    while done < count and end - data >= 8 and IS_PLAIN_ID[first]:
        word = (
            <uint64_t>data[0] << 56 | <uint64_t>data[1] << 48 | <uint64_t>data[2] << 40 | <uint64_t>data[3] << 32
            | <uint64_t>data[4] << 24 | <uint64_t>data[5] << 16 | <uint64_t>data[6] << 8 | <uint64_t>data[7]
        )
        tagged = first >> 7
        size = 1 + (tagged << (first & 3))
        tokens[done] = <uint32_t>(word << 8 * tagged >> 64 - 8 * (size - tagged))
        first = word << 8 * size >> 56
        data += size
        done += 1
    cursor[0] = data
    return done


cdef bint read_id(const uint8_t** cursor, const uint8_t* end, uint32_t* token) noexcept:
    """False for a value that is cut short, is no int, or is out of range."""
    cdef const uint8_t* data = cursor[0]
    cdef uint64_t value
    if data >= end or FIXED_SIZE[data[0]] > end - data:
        return False
    if data[0] < 0x80:
        value = data[0]
    elif 0xCC <= data[0] <= 0xCF or (0xD0 <= data[0] <= 0xD3 and data[1] < 0x80):
        value = big_endian(data + 1, FIXED_SIZE[data[0]] - 1)
    else:
        return False
    token[0], cursor[0] = <uint32_t>value, data + FIXED_SIZE[data[0]]
    return value >> 32 == 0
