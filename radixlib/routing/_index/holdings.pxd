cimport cython
from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memset

from radixlib._core.kernels cimport mix
from radixlib._core.memory cimport reallocate
from radixlib._core.tree cimport ROOT, NodeId, Tree


ctypedef int32_t HoldingId  # 0 is none

cdef enum:
    MAX_WORKERS = 65536
    REVIVED = 0x40000000  # in `claims`: the holding was there before them, but no longer counted as a match


# One worker's hold on one node. It covers the whole node, unless the worker holds none of the node's children.
cdef struct Holding:
    int64_t stamp       # of the last insert that covered it
    double used_at      # the time of that insert, or of a later `touch`
    NodeId node
    int32_t holder
    int32_t depth       # from the root to the end of the part that is held
    HoldingId older     # in the holder's list, where a node's children come before it
    HoldingId newer
    HoldingId previous  # in the node's list
    HoldingId next      # also links the free records
    HoldingId chained   # in the bucket
    int32_t claims      # the open placements that cover it; 0 once any that covers it is confirmed
    uint32_t lifetimes  # how often the record was freed, which tells a placement that its holding is gone
    uint32_t linked_in  # its holder's `link_epoch`, once the links of that insert speak for it; else 0


# One insert, as its route remembers it.
cdef struct Placement:
    int64_t stamp
    HoldingId tip  # the holding in which the prompt ends
    uint32_t lifetimes
    bint is_open   # it is neither confirmed nor withdrawn


cdef struct SentWorker:
    HoldingId oldest
    HoldingId newest
    int64_t weight          # of all that it holds
    int64_t claimed_weight  # of that, what is not confirmed yet
    int64_t text_length     # the characters among the first of those two
    int64_t claimed_text_length
    int64_t max_weight
    int64_t live_from       # older holdings are forgotten, and only wait to be freed
    int64_t trusted_from    # older holdings of tokens do not count as matches
    uint32_t link_epoch     # from 1; it goes up when events are missed, which voids all links


# What the index keeps in each node's record.
cdef struct HeldNode:
    HoldingId first
    int32_t holder_count
    HoldingId resume      # where a reader that samples the holders left off; 0 for the first
    uint8_t is_text


# The holdings of a tree, found by node, by holder, or by both.
@cython.final
cdef class Holdings:
    cdef Tree tree
    cdef size_t offset
    cdef Holding* records
    cdef HoldingId* buckets
    cdef Py_ssize_t capacity  # of both
    cdef Py_ssize_t count
    cdef size_t bucket_count  # linear hashing: it grows one bucket at a time, so no call rehashes them all
    cdef size_t bucket_mask   # the fewest low bits that number them
    cdef HoldingId first_free
    cdef HoldingId first_unused
    cdef SentWorker* holders
    cdef Py_ssize_t holder_capacity

    cdef int reserve_holders(self, Py_ssize_t count) except -1
    # Room for `extra` more holdings. Pointers to records last until the next `reserve`.
    cdef int reserve(self, Py_ssize_t extra) except -1
    # A holding that comes right after `older` in its holder's list. The caller sets its stamp, time and depth.
    cdef HoldingId add(self, NodeId node, int32_t holder, HoldingId older) noexcept
    cdef void drop(self, HoldingId holding) noexcept
    cdef void move(self, HoldingId holding, NodeId node) noexcept
    cdef void make_newest(self, HoldingId holding) noexcept

    cdef inline HeldNode* at(self, NodeId node) noexcept:
        return <HeldNode*>self.tree.claimed(node, self.offset)

    cdef inline HoldingId* bucket(self, NodeId node, int32_t holder) noexcept:
        cdef size_t bucket = mix(<uint64_t>node << 32 | <uint32_t>holder) & self.bucket_mask
        return &self.buckets[bucket if bucket < self.bucket_count else bucket & (self.bucket_mask >> 1)]

    cdef inline HoldingId find(self, NodeId node, int32_t holder) noexcept:
        cdef HoldingId holding = self.at(node).first
        if self.at(node).holder_count == 1:
            return holding if self.records[holding].holder == holder else 0
        holding = self.bucket(node, holder)[0]
        while holding and (self.records[holding].node != node or self.records[holding].holder != holder):
            holding = self.records[holding].chained
        return holding

    cdef inline HoldingId above(self, HoldingId holding) noexcept:
        """The same holder's hold on the parent node."""
        cdef NodeId parent = self.tree.at(self.records[holding].node).parent
        return self.find(parent, self.records[holding].holder) if parent != ROOT else 0


# How much of one prompt each holder has.
@cython.final
cdef class Matches:
    cdef int32_t* lengths  # by holder
    cdef int32_t* found    # the holders whose length is not 0
    cdef Py_ssize_t count
    cdef Py_ssize_t capacity

    cdef int reserve(self, Py_ssize_t holders) except -1
    cdef void clear(self) noexcept

    cdef inline void note(self, int32_t holder, int32_t length) noexcept:
        if length > self.lengths[holder]:
            if self.lengths[holder] == 0:
                self.found[self.count] = holder
                self.count += 1
            self.lengths[holder] = length


cdef inline void* grow_zeroed(void* array, size_t old_count, size_t count, size_t item_size) except NULL:
    """A longer array by holder, whose new items are zero."""
    cdef char* longer = <char*>reallocate(array, count * item_size)
    memset(longer + old_count * item_size, 0, (count - old_count) * item_size)
    return longer
