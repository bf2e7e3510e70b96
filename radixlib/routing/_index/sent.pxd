cimport cython
from libc.stdint cimport int32_t, int64_t

from radixlib._core.heap cimport Heap
from radixlib._core.tree cimport NodeId, Position, Tree
from radixlib.routing._index.holdings cimport Holding, Holdings, Matches
from radixlib.routing._index.prompts cimport Prompt, Symbols


# What was sent to which holder, a small int. It has no mutex of its own. Lengths are in tokens or characters.
@cython.final
cdef class SentIndex:
    cdef Tree tree
    cdef Holdings holdings
    cdef Symbols symbols
    cdef Heap by_age          # holders, each under a stamp that is no newer than its oldest holding
    cdef int64_t size         # a shared prefix counted once
    cdef int64_t max_size
    cdef int64_t weights[2]   # of a token and of a character, against a holder's capacity
    cdef double fork_memory   # in stamps: how long until a fork counts for 1/e
    cdef object space         # of the prompt last located
    cdef Position reached     # by that prompt
    cdef bint trusts_all      # for that prompt: no KV event speaks of such prompts, so none overrules a holding
    cdef NodeId stopped_at    # the node at whose end the last insert stopped with no symbol to add, or else ROOT

    # `capacity` is in tokens, and 0 for none.
    cdef int add_holder(self, int32_t holder, int64_t capacity) except -1
    cdef void clear_holder(self, int32_t holder) noexcept

    # The next four are about the prompt last located, and are good until the index changes.
    cdef int locate(self, Prompt prompt, object model, object namespace) except -1
    cdef int64_t matched(self, int32_t holder) noexcept
    cdef void collect(self, Matches matches) noexcept
    # Returns the depth that the holder had before. `stamp` must be the highest so far. Call `trim` next.
    cdef int32_t insert(self, int32_t holder, int64_t stamp) except -1

    # To the holder's capacity, and then to `max_size`.
    cdef void trim(self, int32_t holder) noexcept
    cdef void trim_all(self) noexcept
    # Takes back what an insert added, except where a later one has covered it too.
    cdef void withdraw(self, int32_t holder, int64_t stamp, int32_t depth_before) noexcept
    cdef double recent_forks(self, NodeId node, int64_t stamp) noexcept
    cdef void add_forks(self, NodeId node, double forks, int64_t stamp) noexcept
    cdef int check(self) except -1

    cdef inline int64_t length_at(self, int32_t depth) noexcept:
        """How much of the located prompt a holding that ends at `depth` on its path covers."""
        return self.symbols.length_at(min(depth, self.reached.depth), self.symbols.is_text)

    cdef inline bint trusts(self, const Holding* holding) noexcept:
        return holding.stamp >= self.holdings.holders[holding.holder].trusted_from or self.trusts_all
