# Replicas tell each other only a digest of a prompt's opening: its first block, or all of a shorter prompt. A *sealed*
# opening has that digest in place of each of its symbols, so depths stay the same. It matches whole or not at all.

from libc.stdint cimport uint64_t

from radixlib.routing._index.prompts cimport Symbols
from radixlib.routing._index.sent cimport SentIndex


# These two need symbols in blocks, and at least one.
cdef uint64_t opening_digest(Symbols symbols) noexcept
cdef void seal(Symbols symbols, uint64_t digest) noexcept

# Follows `locate`, and moves `reached` to a sealed opening if that matches more. A whole first block is left sealed,
# and a shorter prompt as it was. Returns whether `reached` is now off the path on which the prompt is to be inserted.
cdef bint locate_sealed(SentIndex index, bint has_short_openings) except -1
