cimport cython
from libc.stdint cimport int32_t, uint32_t, uint64_t

from radixlib._core.spans cimport Span
from radixlib._core.tree cimport NodeId, Tree


ctypedef int32_t RunId

cdef enum:
    NO_RUN = 0
    BLOCK_WORDS = 3


cdef struct Block:
    uint32_t hash_low
    uint32_t hash_high
    uint32_t copies  # a byte for each tier; 0 in a block that is gone while later ones of its run are not


# Consecutive blocks of one size that one worker announced. It lies along one path of the tree, and need not start or
# end where a node does, so workers with different block sizes share the same tokens.
cdef struct BlockRun:
    Span blocks
    int32_t worker
    int32_t start       # the depth of its first token
    int32_t block_size
    int32_t gpu_blocks  # how many blocks are on the GPU before the first that is not
    uint32_t lifetime   # of its worker, when it was announced
    NodeId tip          # the node that has its last token; in a free record, the next free one


# The tokens of every run in one tree. A node lists the runs that overlap it, in the order of their starts, but none
# whose first block ends below it: prompts that part within a block would all be listed on the tokens that they share.
@cython.final
cdef class Runs:
    cdef Tree tree
    cdef size_t list_offset
    cdef BlockRun* records  # pointers to them last until a run is added
    cdef Py_ssize_t capacity
    cdef Py_ssize_t used
    cdef RunId first_free

    # Adds blocks after the first `kept` blocks of `parent`, or at the root, and returns the run that now ends with
    # them. Their `copies` are 0, and `hashes` is all that is read of them besides the tokens.
    cdef RunId add(
        self, int32_t worker, RunId parent, Py_ssize_t kept, object namespace,
        const uint64_t* hashes, const uint32_t* tokens, Py_ssize_t count, Py_ssize_t block_size,
    ) except -1
    # Keeps the first `kept` blocks; with none, the run is freed. Tokens that no run needs leave the tree.
    cdef void shorten(self, RunId run, Py_ssize_t kept) noexcept
    cdef int check(self) except -1

    cdef inline Span* listed_at(self, NodeId node) noexcept:
        return <Span*>self.tree.claimed(node, self.list_offset)


cdef inline Block* blocks_of(const BlockRun* run) noexcept:
    return <Block*>run.blocks.data


cdef inline Py_ssize_t block_count(const BlockRun* run) noexcept:
    return run.blocks.length // BLOCK_WORDS


cdef inline Py_ssize_t depth_after(const BlockRun* run, Py_ssize_t blocks) noexcept:
    return run.start + blocks * run.block_size


cdef inline uint64_t hash_of(const Block* block) noexcept:
    return <uint64_t>block.hash_high << 32 | block.hash_low
