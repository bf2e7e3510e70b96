cimport cython
from libc.stdint cimport int32_t, int64_t, uint64_t

from radixlib.routing._index.announced cimport AnnouncedIndex
from radixlib.routing._index.chains cimport Chains, TextFacts
from radixlib.routing._index.fading cimport Fading
from radixlib.routing._index.holdings cimport Matches, Placement
from radixlib.routing._index.links cimport Links, Text
from radixlib.routing._index.sent cimport SentIndex


# A pool's text prompts on workers that publish events: each is tagged, followed through the events, and then linked.
# From then on the engine's word counts for it, and not `sent`. A route must not fail for this, so only `match` raises.
@cython.final
cdef class TaggedPrompts:
    cdef AnnouncedIndex announced
    cdef Chains chains
    cdef Links links
    cdef SentIndex sent
    cdef Fading* chars_per_token  # the pool's
    cdef dict followed            # by the slot of each worker that publishes events, how many routes were linked
    cdef dict block_sizes         # by slot, as its latest chain had it
    cdef Text text                # the prompt that `sent` has located
    cdef Matches in_characters    # for the pool's use
    cdef bint is_matched          # `links` has matched that prompt

    cdef int follow(self, int32_t slot) except -1
    # Whether any worker has some of the located prompt. `links` then says how much.
    cdef bint match(self, str characters, double chars_per_token) except -1
    # Whether the located prompt would be linked on that worker.
    cdef bint wants_tag(self, int32_t slot) noexcept
    # Fills in the rest of `facts` for this router's own route, whose prompt was the last to be matched.
    cdef bint describe(self, int32_t slot, str characters, TextFacts* facts) noexcept
    # For the located prompt. Returns whether it was noted; only then follow it with `close`.
    cdef bint open(
        self, int32_t slot, uint64_t tag, TextFacts facts, Placement placement, double now, bint is_peers
    ) noexcept
    # `is_timely` if it was heard of as it happened.
    cdef void prefilled(self, int32_t slot, uint64_t tag, bint is_timely) noexcept
    # The engine's own counts, each or -1.
    cdef void counted(self, int32_t slot, uint64_t tag, int64_t prompt_tokens, int64_t cached_tokens) noexcept
    cdef void close(self, int32_t slot, uint64_t tag, double now) noexcept
    # After `announced` has had them. `may_be_early` if other replicas route too.
    cdef void hear(self, int32_t slot, list events, double now, bint may_be_early) noexcept
