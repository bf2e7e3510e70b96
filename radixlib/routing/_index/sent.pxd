cimport cython
from libc.stdint cimport int32_t, int64_t

from radixlib._core.heap cimport Heap
from radixlib._core.tree cimport NodeId, Position, Tree
from radixlib.routing._index.holdings cimport Holding, HoldingId, Holdings, Matches, Placement, SentWorker
from radixlib.routing._index.prompts cimport Symbols


cdef enum:
    SHARED_BLOCK_SIZE = 64  # the tokens in a block of what an exact index tells others


# What was sent to which holder, a small int. It has no mutex of its own. Lengths are in tokens or characters.
# A call frees only so many holdings, and later calls go on with the rest, so a bound may be passed for a while.
@cython.final
cdef class SentIndex:
    cdef Tree tree
    cdef Holdings holdings
    cdef Symbols symbols
    cdef Symbols shared       # the form in which a prompt may leave the router: `symbols`, unless those are exact
    cdef Heap by_age          # holders, each under a stamp that is no newer than its oldest holding
    cdef int64_t size         # a shared prefix counted once
    cdef int64_t max_size
    cdef int64_t max_overhead  # in bytes
    cdef int64_t head_symbols  # those in first blocks, where the later blocks are digests
    cdef int64_t last_stamp
    cdef int64_t weights[2]   # of a token and of a character, against a holder's capacity
    cdef object space         # of the prompt last located
    cdef Position reached     # by that prompt
    cdef bint trusts_all      # for that prompt: no announced tokens speak of such prompts, so none overrule a holding

    # `capacity` is in tokens, and 0 for none.
    cdef int add_holder(self, int32_t holder, int64_t capacity) except -1
    cdef void set_capacity(self, int32_t holder, int64_t capacity) noexcept
    cdef void clear_holder(self, int32_t holder) noexcept
    # What its events have said no longer overrules any holding.
    cdef void doubt_events(self, int32_t holder) noexcept
    # For the weight of text against a capacity. Follow it with `set_capacity` for each holder.
    cdef void set_chars_per_token(self, double chars_per_token) noexcept

    # Finds the prompt that `symbols` holds. Text and tokens must not share a `space`.
    cdef int locate(self, object space) except -1
    # That prompt as `shared`.
    cdef Symbols to_share(self)
    # The next three are about the prompt last located, and are good until the index changes.
    cdef int64_t matched(self, int32_t holder) noexcept
    cdef void collect(self, Matches matches) noexcept
    # `stamp` must be the highest so far. The prompt matches at once, but takes none of the holder's capacity until it
    # is confirmed, so one that is withdrawn has pushed nothing out. Follow it with `trim_all` or `withdraw`.
    cdef int insert(self, int32_t holder, int64_t stamp, double now, Placement* placement) except -1

    # Adds what the holder lacks of the prompt as the oldest that it has, so trimming takes that first and nothing else
    # is pushed out. Nothing forgotten may be waiting to be freed.
    cdef int restore(self, int32_t holder, double used_at) except -1
    cdef bint has_room(self, int32_t holder) noexcept

    # A placement gets one of these two, once. A withdrawal leaves what any other placement covers.
    cdef void confirm(self, int32_t holder, const Placement* placement) noexcept
    cdef void withdraw(self, int32_t holder, const Placement* placement) noexcept
    # A confirmed placement was in use until now.
    cdef void touch(self, int32_t holder, const Placement* placement, double now) noexcept
    # What no later insert has covered of a placement is no longer a match.
    cdef void leave_to_links(self, int32_t holder, const Placement* placement) noexcept
    # In tokens: all that the holder has, and what of that was last used before a time, counted up to about `wanted`.
    cdef int64_t held_tokens(self, int32_t holder) noexcept
    cdef int64_t unused_tokens(self, int32_t holder, double before, int64_t wanted) noexcept
    # Its oldest `tokens`, of which one that was last used `half_age` stamps ago counts half, and an older one less.
    cdef double recent_among_oldest(self, int32_t holder, int64_t tokens, double half_age) noexcept

    # To the holder's capacity, and then as `trim_all`.
    cdef void trim(self, int32_t holder) noexcept
    # Frees what is forgotten, and trims to `max_size` and `max_overhead`. Returns whether any of that is left to do.
    cdef bint trim_all(self) noexcept
    # The bytes that it takes besides the symbols that `size` pays for.
    cdef int64_t overhead(self) noexcept

    cdef inline int64_t length_at(self, int32_t depth) noexcept:
        """How much of the located prompt a holding that ends at `depth` on its path covers."""
        return self.symbols.length_at(min(depth, self.reached.depth), self.symbols.is_text)

    cdef inline bint trusts(self, const Holding* holding) noexcept:
        cdef SentWorker* state = &self.holdings.holders[holding.holder]
        if holding.stamp < state.live_from or holding.linked_in == state.link_epoch:
            return False
        return holding.stamp >= state.trusted_from or self.trusts_all


# What an index of this `max_size` may spend on overhead.
cdef int64_t overhead_for(double size) noexcept


cdef inline int64_t microseconds(double time) noexcept:
    return <int64_t>max(-1e18, min(1e6 * time, 1e18))


cdef inline int32_t start_of(SentIndex index, NodeId node) noexcept:
    return index.tree.at(node).depth - index.tree.at(node).length


cdef inline int64_t length_between(SentIndex index, NodeId node, int32_t start, int32_t end) noexcept:
    cdef bint is_text = index.holdings.at(node).is_text
    return index.symbols.length_at(end, is_text) - index.symbols.length_at(start, is_text)


cdef inline int64_t head_between(SentIndex index, NodeId node, int64_t start, int64_t end) noexcept:
    cdef int64_t block = index.symbols.blocks[index.holdings.at(node).is_text]
    return min(end, block) - min(start, block) if index.symbols.width > 1 else 0


cdef inline int64_t weight_between(SentIndex index, NodeId node, int32_t start, int32_t end) noexcept:
    return length_between(index, node, start, end) * index.weights[index.holdings.at(node).is_text]


cdef inline int64_t weight_of(SentIndex index, const Holding* record) noexcept:
    return weight_between(index, record.node, start_of(index, record.node), record.depth)


cdef inline int32_t deepest_hold(SentIndex index, NodeId node, HoldingId besides) noexcept:
    cdef int32_t depth = start_of(index, node)
    cdef HoldingId holding = index.holdings.at(node).first
    while holding and depth < index.tree.at(node).depth:
        if holding != besides:
            depth = max(depth, index.holdings.records[holding].depth)
        holding = index.holdings.records[holding].next
    return depth
