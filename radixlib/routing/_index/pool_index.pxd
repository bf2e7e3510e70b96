cimport cython
from libc.stdint cimport int32_t, int64_t

from radixlib.routing._index.announced cimport AnnouncedIndex, Copies
from radixlib.routing._index.fading cimport Fading
from radixlib.routing._index.holdings cimport Matches, Placement
from radixlib.routing._index.prompts cimport Prompt
from radixlib.routing._index.sent cimport SentIndex
from radixlib.routing._index.tagged cimport TaggedPrompts


# What the workers of one pool hold, by what they were sent and by what they have announced. A worker is known by its
# slot, a stamp is the pool's count of routes, and lengths are in the prompt's own unit: tokens or characters.
@cython.final
cdef class PoolIndex:
    cdef double chars_per_token    # as configured. It fixes the blocks of text.
    cdef double learnt_chars_per_token
    cdef Fading counted_text       # characters over the engines' own tokens
    cdef Copies event_copies
    cdef SentIndex sent            # None if the policy needs no index
    cdef AnnouncedIndex announced  # None until a worker publishes events
    cdef TaggedPrompts tagged      # the same
    cdef int64_t block_size        # that the policy asked for; 0 for none
    cdef int64_t max_size          # as the policy set it; -1 leaves it to the workers' capacities
    cdef dict capacities           # by slot, in tokens; 0 where unknown
    cdef int64_t total_capacity
    cdef Py_ssize_t without_capacity  # how many workers
    cdef int64_t last_stamp
    cdef bint follows_releases     # whether `release` counts as a use; it costs each route a walk
    cdef bint seals_openings       # it is shared with replicas; see `openings`
    cdef bint has_short_openings   # a replica has told it of a prompt of less than a block

    # For the prompt last located.
    cdef bint matched_elsewhere    # than where it is to be inserted
    cdef Matches announced_matches  # what events say that workers have of it; None if nothing
    cdef int64_t tokens            # of a text: the best estimate
    cdef Matches matches

    # A change of policy takes two steps, of which only the first can fail. An index with the right block size is kept.
    cdef SentIndex sent_for(self, int64_t block_size)
    cdef SentIndex new_sent(self, int64_t block_size)
    cdef void adopt(self, SentIndex sent, int64_t block_size, int64_t max_size) noexcept

    cdef int add_worker(self, int32_t slot, int64_t capacity) except -1
    cdef int remove_worker(self, int32_t slot) except -1
    # What is known of the worker is kept, as far as it fits.
    cdef int set_capacity(self, int32_t slot, int64_t capacity) except -1
    # The worker has restarted, and holds nothing.
    cdef void clear_worker(self, int32_t slot) noexcept
    # `unfinished_from` is the stamp of the worker's oldest prefill, or else the next stamp.
    cdef int apply_events(self, int32_t slot, list events, int64_t unfinished_from, double now) except -1
    # An engine has counted so many tokens in so many characters.
    cdef void count_text(self, int64_t length, int64_t tokens) noexcept

    # The three after `locate` are about that prompt.
    cdef int locate(self, Prompt prompt, object model, object namespace) except -1
    cdef int64_t matched(self, int32_t slot) noexcept
    # Fills `matches` for every worker.
    cdef void collect(self) noexcept
    # Follow it with `trim` or `withdraw`.
    cdef int insert(self, int32_t slot, int64_t stamp, double now, Placement* placement) except -1

    cdef void trim(self) noexcept
    # The worker has computed the prompt, or never will. The first of the two counts.
    cdef void confirm(self, int32_t slot, Placement* placement) noexcept
    cdef void withdraw(self, int32_t slot, Placement* placement) noexcept
    # The route is over. It confirms what was not withdrawn.
    cdef void release(self, int32_t slot, Placement* placement, double now) noexcept
    cdef int64_t size(self) noexcept
    cdef int check(self) except -1
