cimport cython
from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t, uint64_t

from radixlib._core.heap cimport Heap
from radixlib._core.spans cimport Span
from radixlib._core.tree cimport NodeId, Tree
from radixlib.cache.eviction._adaptive.hazards cimport Hazards
from radixlib.cache.eviction._adaptive.rival cimport Rival
from radixlib.cache.eviction._adaptive.scan_detector cimport ScanDetector


cdef enum:
    SAMPLE_SPAN = 16  # other requests that may come between two samples of one prompt


# The kinds of a stretch of pages: `known` up to depth `known_until`, and `fresh` beyond it.
cdef struct Kinds:
    int32_t known_until
    uint8_t known
    uint8_t fresh
    uint8_t ending     # of the request that last used them
    uint32_t request   # that request's number, which wraps round
    NodeId remembered  # the end of its path in the history
    int32_t asked      # its pages


# A recent request whose turn has not ended.
cdef struct OpenTurn:
    Kinds kinds
    uint64_t tail  # a digest of the pages beyond its last whole segment


# The cache, as a request finds it.
cdef struct Finding:
    Py_ssize_t cached  # of the request's pages
    Py_ssize_t held    # pages in all
    Py_ssize_t nodes
    int overlapping    # how many of the last requests it may be a further sample of


# Recent requests, cached or not, as a tree of digests. It sorts each request's pages into kinds, and tells `hazards`
# how long each kind waits for its next use, and `scans` how many pages are new. `rival` plays LRU on it.
@cython.final
cdef class History:
    cdef Hazards hazards
    cdef ScanDetector scans
    cdef Rival rival
    cdef Tree tree
    cdef size_t offset
    cdef Heap leaves
    cdef Span digests
    cdef Py_ssize_t page_size
    cdef int64_t clock         # requests so far
    cdef Py_ssize_t pages      # that it remembers
    cdef int64_t next_refit    # the clock's value at which `hazards` next changes
    cdef double typical_pages  # of a request
    cdef double typical_wait   # of a request that continues another
    cdef int64_t returns       # such requests so far
    cdef NodeId swept
    cdef NodeId cursor         # on the last request's path; see `kind_at`
    cdef Py_ssize_t most_nodes
    cdef OpenTurn open_turns[SAMPLE_SPAN]  # by the request's number

    # Counts a request, and returns the kinds of its deepest pages. Engines turn `n=2` into two requests with one
    # prompt. Such a further sample is no sign of a return: it gets the first one's kinds, and `clock` stays.
    cdef Kinds record(self, object namespace, const uint32_t* words, Py_ssize_t pages, Finding finding) except *
    # The kind of the last request's page that ends at `depth`. Ask for ever smaller depths.
    cdef int kind_at(self, Py_ssize_t depth, int deepest) noexcept
    # The depth above which that kind ends.
    cdef Py_ssize_t start_of_kind(self) noexcept
    # The turn of the request that got these kinds is over.
    cdef void ended(self, Kinds kinds, int ending) noexcept
    # How many times less than the stalest leaf another must be worth, to be evicted before it.
    cdef double margin(self) noexcept
    cdef size_t bytes_used(self) noexcept


cdef inline int kind_at(Kinds kinds, Py_ssize_t depth) noexcept:
    return kinds.known if depth <= kinds.known_until else kinds.fresh
