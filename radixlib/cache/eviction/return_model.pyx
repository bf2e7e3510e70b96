"""What `adaptive` learns of the prefixes that come back, for a cache that keeps its own tree."""

cimport cython
from libc.stdint cimport int64_t, uint32_t

from radixlib._core.arguments cimport brief, check_int, check_namespace, check_number
from radixlib._core.ids cimport MAX_LENGTH, TOKEN_BITS, Ids
from radixlib._core.mutex cimport Mutex
from radixlib.cache._store.turns cimport Ending, read_ending
from radixlib.cache.eviction._adaptive.hazards cimport FIRST_USE_KINDS, ending_of
from radixlib.cache.eviction._adaptive.history cimport SAMPLE_SPAN, Finding, History, Kinds
from radixlib.cache.eviction._adaptive.scan_detector cimport had_its_chance, is_scan


cdef enum:
    STRETCHES = 8  # of one kind, on a request's path. Its pages were used ever more often toward the root.


@cython.final
@cython.no_gc
cdef class Visit:
    """One request, as a `ReturnModel` saw it. Keep it with each prefix that the request was the last to use."""

    cdef History history
    cdef Kinds kinds
    cdef uint32_t arrival  # see `ScanDetector`
    # The known pages, from the deepest up: those beyond `starts[i]` have the kind `kinds_of[i]`.
    cdef Py_ssize_t starts[STRETCHES]
    cdef int kinds_of[STRETCHES]
    cdef readonly int64_t number
    """Requests count from 1."""
    cdef readonly Py_ssize_t prompt_len
    """Its tokens, in whole pages."""
    cdef readonly Py_ssize_t known_len
    """The tokens at its start that earlier requests had too. The rest is new, and often worth less."""

    def __init__(self):
        raise TypeError("a Visit comes from ReturnModel.observe")

    cdef int kind_at(self, Py_ssize_t depth) noexcept:
        cdef int i = 0
        if depth > self.kinds.known_until:
            return self.kinds.fresh
        while i < STRETCHES - 1 and depth <= self.starts[i]:
            i += 1
        return self.kinds_of[i]


@cython.final
cdef class ReturnModel:
    """Learns which prefixes come back and when, and ranks them for eviction. It holds no pages.

    Lengths are in tokens, and count in whole pages of `page_size`. The same calls give the same ranks on every machine.
    """

    cdef History history
    cdef Mutex mutex
    cdef Ids tokens
    cdef list recent  # visits, by their number
    cdef Py_ssize_t page_size

    def __cinit__(self, page_size=1):
        self.page_size = check_int(page_size, "page_size", 1, MAX_LENGTH)
        self.history, self.mutex, self.tokens = History(self.page_size), Mutex("model"), Ids("tokens", TOKEN_BITS)
        self.recent = [None] * SAMPLE_SPAN

    def observe(self, tokens, namespace=None, *, cached, held, prefixes=0):
        """Count a request once, when it is admitted, and return its `Visit`.

        `cached` of its tokens were found in the cache, which holds `held` tokens in `prefixes` nodes. A further sample
        of a prompt whose turn has not ended gets the first one's visit.
        """
        namespace = check_namespace(namespace)
        cdef Finding finding = Finding(
            check_int(cached, "cached", 0, MAX_LENGTH) // self.page_size,
            check_int(held, "held", 0, 2**48) // self.page_size,
            check_int(prefixes, "prefixes", 0, 2**48),
            SAMPLE_SPAN,
        )
        cdef Py_ssize_t pages
        cdef Kinds kinds
        cdef int64_t clock
        self.mutex.acquire()
        try:
            self.tokens.read(tokens, True)
            pages, clock = self.tokens.length // self.page_size, self.history.clock
            if finding.cached > pages:
                raise ValueError(f"cached is {brief(cached)}, but there are only {self.tokens.length} tokens")
            kinds = self.history.record(namespace, self.tokens.data, pages, finding)
            if self.history.clock != clock:
                self.recent[kinds.request % SAMPLE_SPAN] = self.new_visit(kinds)
            return self.recent[kinds.request % SAMPLE_SPAN]
        finally:
            self.tokens.release()
            self.mutex.release()

    def end(self, Visit visit not None, outcome=None, *, answer_len=None):
        """The request's turn is over. The arguments are those of `Lease.release`."""
        cdef Ending ending = read_ending(outcome, answer_len, True)
        self.enter(visit)
        visit.kinds.ending = ending_of(ending.outcome, ending.answer_len)
        self.history.ended(visit.kinds, visit.kinds.ending)
        self.mutex.release()

    def worth(self, Visit visit not None, length):
        """The hits for each further request that the last page of the visit's first `length` tokens promises now."""
        cdef Py_ssize_t depth = check_int(length, "length") // self.page_size
        self.enter(visit)
        cdef double worth = self.worth_at(visit, depth)
        self.mutex.release()
        return worth

    def rank(self, Visit visit not None, length, stalest_worth):
        """A number for the same prefix, by which to evict: the lowest first, and equals in the order of LRU.

        `stalest_worth` is the `worth` of the prefix that LRU would evict. Only what is clearly worth less goes before
        it, so thin evidence gives plain LRU. In a scan, what was used only once goes before all that.
        """
        cdef Py_ssize_t depth = check_int(length, "length") // self.page_size
        cdef double bar = check_number(stalest_worth, "stalest_worth", 0), worth
        self.enter(visit)
        if (
            visit.kind_at(depth) < FIRST_USE_KINDS
            and is_scan(&self.history.scans)
            and had_its_chance(&self.history.scans, visit.arrival)
        ):
            worth, bar = 0, 1
        else:
            worth, bar = self.worth_at(visit, depth), bar / self.history.margin()
        self.mutex.release()
        return worth / bar if worth < bar else 1.0

    @property
    def gain_tokens(self):
        """An estimate of the tokens that were hit beyond what LRU would have had in the same room."""
        return self.history.rival.lead * self.page_size

    cdef int enter(self, Visit visit) except -1:
        if visit.history is not self.history:
            raise ValueError("the visit is not from this model")
        return self.mutex.acquire()

    cdef double worth_at(self, Visit visit, Py_ssize_t depth) noexcept:
        return self.history.hazards.worth(visit.kind_at(depth), visit.kinds.ending, self.history.clock - visit.number)

    cdef Visit new_visit(self, Kinds kinds):
        cdef Visit visit = Visit.__new__(Visit)
        visit.history, visit.kinds, visit.arrival = self.history, kinds, self.history.scans.new_pages
        visit.number = self.history.clock
        visit.prompt_len, visit.known_len = kinds.asked * self.page_size, kinds.known_until * self.page_size
        cdef Py_ssize_t depth = kinds.known_until
        cdef int i
        for i in range(STRETCHES):
            visit.kinds_of[i] = self.history.kind_at(max(depth, 1), kinds.known)
            visit.starts[i] = depth = self.history.start_of_kind()
        return visit
