"""Two scans of msgpack that msgspec does not offer: limits before anything is built, and ints without objects."""

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.stdint cimport int64_t, uint32_t, uint64_t

from radixlib.errors import EventError


cdef enum:
    MAX_BYTES = 134217728     # 128 MiB
    MAX_EVENTS = 1048576
    MAX_CONTAINERS = 8388608  # each costs a byte to send, and a Python object to decode
    MAX_NESTING = 32

# By first byte: the whole size of a value where that byte fixes it, else 0.
cdef uint8_t FIXED_SIZE[256]
# By first byte: the bytes of the length that follows it.
cdef uint8_t LENGTH_BYTES[256]


cdef int fill_tables() except -1:
    for first in [*range(0x80), 0xC0, 0xC2, 0xC3, *range(0xE0, 0x100)]:
        FIXED_SIZE[first] = 1
    for first in range(0xA0, 0xC0):
        FIXED_SIZE[first] = 1 + first - 0xA0
    for first, size in enumerate([5, 9, 2, 3, 5, 9, 2, 3, 5, 9, 3, 4, 6, 10, 18], 0xCA):  # floats, ints, extensions
        FIXED_SIZE[first] = size
    for first, size in [*enumerate([1, 2, 4, 1, 2, 4], 0xC4), *enumerate([1, 2, 4, 2, 4, 2, 4], 0xD9)]:
        LENGTH_BYTES[first] = size
    return 0


fill_tables()


cdef inline uint64_t big_endian(const uint8_t* data, int size) noexcept:
    cdef uint64_t value = 0
    cdef int i
    for i in range(size):
        value = value << 8 | data[i]
    return value


cdef int check_payload(const uint8_t* data, Py_ssize_t size) except -1:
    cdef int64_t unread_above[MAX_NESTING]
    cdef int64_t unread = 1, at = 0, containers = 0, length
    cdef int depth = 0
    cdef uint8_t first
    if size > MAX_BYTES:
        raise EventError(f"a batch of {size:,} bytes is over the limit of {MAX_BYTES:,}")
    while True:
        while unread and at < size and FIXED_SIZE[data[at]]:
            at += FIXED_SIZE[data[at]]
            unread -= 1
        if unread == 0:
            if depth == 0:
                break
            depth -= 1
            unread = unread_above[depth]
            continue
        if at >= size or at + LENGTH_BYTES[data[at]] >= size:
            at = size + 1
            break
        first = data[at]
        if first == 0xC1:
            raise EventError(f"the batch is not msgpack: byte {at} starts no value")
        length = big_endian(data + at + 1, LENGTH_BYTES[first]) if LENGTH_BYTES[first] else first & 0x0F
        at += 1 + LENGTH_BYTES[first]
        unread -= 1
        if 0xC4 <= first <= 0xDB:  # bytes, an extension with its type, or text
            at += length + (0xC7 <= first <= 0xC9)
            continue
        containers += 1
        if depth == MAX_NESTING:
            raise EventError(f"the batch is nested deeper than the limit of {MAX_NESTING}")
        if containers > MAX_CONTAINERS:
            raise EventError(f"the batch has more than the limit of {MAX_CONTAINERS:,} arrays and maps")
        if depth == 1 and length > MAX_EVENTS:
            raise EventError(f"a batch of {length:,} events is over the limit of {MAX_EVENTS:,}")
        unread_above[depth] = unread
        depth += 1
        unread = 2 * length if first < 0x90 or first >= 0xDE else length
    if at != size:
        raise EventError("the batch is cut short" if at > size else "the batch has bytes after its end")
    return 0


cdef bytes unpack_tokens(const uint8_t* data, Py_ssize_t size):
    cdef const uint8_t* end = data + size
    cdef Py_ssize_t count, i
    cdef uint64_t token
    cdef uint8_t first
    cdef bint bigram
    if size == 0 or not (0x90 <= data[0] <= 0x9F or 0xDC <= data[0] <= 0xDD):
        return None
    count = big_endian(data + 1, LENGTH_BYTES[data[0]]) if LENGTH_BYTES[data[0]] else data[0] & 0x0F
    data += 1 + LENGTH_BYTES[data[0]]
    cdef bytes packed = PyBytes_FromStringAndSize(NULL, 4 * count)
    cdef uint32_t* tokens = <uint32_t*>PyBytes_AS_STRING(packed)
    for i in range(count):
        first = data[0]
        # The widths of ids follow no pattern, so the usual ones are told apart by arithmetic, not by a branch.
        if <uint8_t>(first - 0xCC) < 3 and end - data > 4:
            token = <uint32_t>data[1] << 24 | data[2] << 16 | data[3] << 8 | data[4]
            tokens[i] = <uint32_t>token >> (32 - (8 << (first & 3)))
            data += 1 + (1 << (first & 3))
            continue
        bigram = first == 0x92
        data += bigram
        token = read_id(data)
        data += FIXED_SIZE[data[0]]
        if token >> 32 or (bigram and read_id(data) >> 32):
            return None
        if bigram:
            data += FIXED_SIZE[data[0]]
        tokens[i] = <uint32_t>token
    return packed


cdef inline uint64_t read_id(const uint8_t* data) noexcept:
    """All ones for a value that is no int, or is negative."""
    if data[0] < 0x80:
        return data[0]
    if 0xCC <= data[0] <= 0xCF or (0xD0 <= data[0] <= 0xD3 and data[1] < 0x80):
        return big_endian(data + 1, FIXED_SIZE[data[0]] - 1)
    return <uint64_t>-1
