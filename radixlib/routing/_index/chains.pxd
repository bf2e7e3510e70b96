cimport cython
from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t

from radixlib._core.event_types cimport BlockStored
from radixlib.routing._index.holdings cimport Placement


# What a route knows of its text. Replicas tell each other the first two.
cdef struct TextFacts:
    int64_t length       # in characters
    uint64_t tail        # the digest of what follows its last whole block
    int64_t tokens       # as the router expects them
    int64_t hit          # the same
    int64_t linked_hit   # of that, what links vouch for
    int64_t linked_blocks  # of text, that those links cover
    int64_t answer_from  # the end of an earlier prompt that this one goes on from, in tokens
    int64_t answer_size  # the tokens of that one's answer that this one could hit


# One tagged request on one worker: its text, and the blocks that the engine has stored under its tag.
@cython.final
cdef class Chain:
    cdef uint64_t key
    cdef int32_t worker
    cdef uint32_t lifetime  # of the worker's announced blocks, when it began
    cdef int32_t open_routes
    cdef double idle_since
    cdef bint is_spoilt     # two routes have had its tag at once, so its blocks may be either's
    cdef bint may_restart   # its tag is a session's, so its first blocks may be the last of the turn before
    cdef bint is_prefilled
    cdef bint has_taught

    # From its route, which a replica may hear of after the events.
    cdef bytes digests      # of its whole blocks; None until then
    cdef object space
    cdef int64_t text_block
    cdef TextFacts text
    cdef Placement placement
    cdef int64_t prompt_tokens  # the engine's own counts, or -1
    cdef int64_t cached_tokens

    # From the events.
    cdef bytearray hashes
    cdef list event_ends    # the number of blocks after each event
    cdef Py_ssize_t stored_at_close
    cdef Py_ssize_t events_before_token  # -1 if the time of its first token is not known
    cdef uint64_t parent
    cdef bint has_parent
    cdef int64_t start      # the tokens before its first block, or -1 if the parent's place is not known
    cdef int64_t guessed_start  # for the latter, from an earlier chain's guess; or -1
    cdef int64_t block_size

    # Where the stored blocks begin and the prompt ends, in tokens.
    cdef (int64_t, int64_t) extent(self) noexcept

    cdef inline bint knows_start(self) noexcept:
        return max(self.start, self.guessed_start, self.cached_tokens) >= 0

    cdef inline double tokens_in_text_block(self) noexcept:
        return self.text_block * self.text.tokens / <double>self.text.length

    cdef inline Py_ssize_t stored(self) noexcept:
        return len(self.hashes) // 8

    cdef inline uint64_t hash_at(self, Py_ssize_t index) noexcept:
        return (<const uint64_t*><const char*>self.hashes)[index]


# The chains of open routes, and for a few seconds those whose events or whose route may still come.
@cython.final
cdef class Chains:
    cdef dict by_key
    cdef object idle  # a deque, oldest first

    cdef Chain find(self, int32_t worker, uint64_t tag)
    cdef Chain open(self, int32_t worker, uint64_t tag, uint32_t lifetime, double now, bint is_peers)
    cdef void close(self, Chain chain, double now) noexcept
    # Its routes will not close them.
    cdef int remove_worker(self, int32_t worker) except -1
    # The chain that the event has made longer, if any. `start` is as a chain's. A tag that no route has yet begins a
    # chain only if it `may_be_early`.
    cdef Chain hear(
        self, int32_t worker, BlockStored event, int64_t start, uint32_t lifetime, double now, bint may_be_early
    )


# Never 0, which stands for no tag.
cdef uint64_t digest_tag(str tag) except 0
