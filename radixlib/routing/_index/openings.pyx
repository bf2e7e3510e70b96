"""Matching prompts whose first block is known only by its digest."""

from libc.stdint cimport uint32_t

from radixlib._core.kernels cimport mix
from radixlib._core.tree cimport ROOT, Position


# No token or character has this bit.
cdef uint64_t SEALED = 1ULL << 63


cdef uint64_t opening_digest(Symbols symbols) noexcept:
    cdef const uint64_t* data = <const uint64_t*>symbols.data
    cdef uint64_t chain = 0
    cdef Py_ssize_t i
    if data[0] & SEALED:
        return data[0]
    for i in range(opening_length(symbols)):
        chain = extended(chain, data[i])
    return mix(chain) | SEALED


cdef void seal(Symbols symbols, uint64_t digest) noexcept:
    cdef Py_ssize_t i
    for i in range(opening_length(symbols)):
        symbols.scratch[i] = digest | SEALED


cdef bint locate_sealed(SentIndex index, bint has_short_openings) except -1:
    cdef Symbols symbols = index.symbols
    cdef bint is_whole = symbols.count >= symbols.blocks[symbols.is_text]
    cdef uint64_t digest = opening_digest(symbols) if is_whole else 0
    cdef bint is_elsewhere = False
    cdef Position sealed
    if has_short_openings and not (is_whole and is_known(index, digest)):
        is_elsewhere = locate_short(index)
    if not is_whole:
        return is_elsewhere
    seal(symbols, digest)
    sealed = index.tree.descend(ROOT, index.space, symbols.data, symbols.count)
    if sealed.depth < index.reached.depth:
        return True
    index.reached = sealed
    return False


cdef bint locate_short(SentIndex index) except -1:
    """The longest sealed prompt of less than a block that this one begins with, if that beats `reached`."""
    cdef const uint64_t* data = <const uint64_t*>index.symbols.data
    cdef uint64_t chain = 0, digest = 0
    cdef Py_ssize_t length = 0, i
    for i in range(min(index.symbols.count, index.symbols.blocks[index.symbols.is_text] - 1)):
        chain = extended(chain, data[i])
        if i >= index.reached.depth and is_known(index, mix(chain) | SEALED):
            digest, length = mix(chain) | SEALED, i + 1
    if not length:
        return False
    cdef bytes key = (<char*>&digest)[:8] * length
    cdef Position found = index.tree.descend(ROOT, index.space, <const uint32_t*><char*>key, length)
    if found.depth <= index.reached.depth:  # it has been trimmed
        return False
    index.reached = found
    return True


cdef inline bint is_known(SentIndex index, uint64_t digest) except -1:
    cdef uint32_t[2] words = [<uint32_t>digest, digest >> 32]
    return index.tree.descend(ROOT, index.space, words, 1).depth > 0


cdef inline Py_ssize_t opening_length(Symbols symbols) noexcept:
    return min(symbols.count, symbols.blocks[symbols.is_text])


cdef inline uint64_t extended(uint64_t chain, uint64_t symbol) noexcept:
    """A chain, so that one pass gives the digest of every prefix."""
    return (chain + symbol + 1) * 0x9E3779B97F4A7C15ULL
