"""The public index of what engines say that they hold."""

cimport cython
from libc.stdint cimport int32_t, uint32_t

from radixlib._core.arguments cimport brief, check_namespace
from radixlib._core.event_types cimport check_events, read_tier
from radixlib._core.ids cimport TOKEN_BITS, Ids
from radixlib._core.mutex cimport Mutex
from radixlib.routing._index.announced cimport ON_GPU, AnnouncedIndex, read_copies
from radixlib.routing._index.holdings cimport MAX_WORKERS
from radixlib.routing._index.worker_numbers cimport WorkerNumbers


@cython.final
cdef class EventIndex:
    """EventIndex(*, count_copies=None)
--

What each worker holds in each tier, by its own KV events. A data-parallel rank is a worker of its own.

    One removal removes a block however often it was stored, except where events decoded from vLLM show a second copy,
    since vLLM removes each copy on its own. `count_copies=True` counts every store as a copy, and False none.
    """

    cdef AnnouncedIndex blocks
    cdef Mutex mutex
    cdef Ids query
    cdef WorkerNumbers known

    def __cinit__(self, *, count_copies=None):
        self.blocks = AnnouncedIndex(read_copies(count_copies, "count_copies"))
        self.mutex = Mutex("event index")
        self.query = Ids("tokens", TOKEN_BITS)
        self.known = WorkerNumbers()

    def __repr__(self):
        return f"<EventIndex workers={len(self.known.numbers)}>"

    def apply(self, worker, events):
        """Take in a worker's events, in order. `worker` is any hashable.

        Repeats, removals of unknown blocks, blocks with an unknown parent and blocks that contradict what is known are
        counted in `stats()`, and change nothing else.
        """
        cdef list checked = check_events(events)
        self.mutex.acquire()
        try:
            number = self.known.find(worker)
            self.blocks.apply(number if number is not None else self.add_worker(worker), checked)
        finally:
            self.mutex.release()

    def match(self, tokens, namespace=None, *, tier="gpu"):
        """`{worker: tokens held}` for each worker that holds the first block of `tokens`, in whole blocks.

        `tier` is "gpu", "cpu", "disk" or "external", or a tuple of them: then each block may be in any of those.
        """
        cdef uint32_t tiers = 0
        cdef Py_ssize_t i
        cdef int32_t number
        cdef dict lengths = {}
        namespace = check_namespace(namespace)
        for name in tier if isinstance(tier, (tuple, list)) else (tier,):
            tiers |= <uint32_t>ON_GPU << 8 * read_tier(name)
        self.mutex.acquire()
        try:
            self.query.read(tokens, True)
            for i in range(self.blocks.match(namespace, self.query.data, self.query.length, tiers)):
                number = self.blocks.matches.found[i]
                lengths[self.known.workers[number]] = self.blocks.matches.lengths[number]
        finally:
            self.query.release()
            self.mutex.release()
        return lengths

    def remove_worker(self, worker):
        """Forget a worker and all that it holds. An unknown worker is no error."""
        self.mutex.acquire()
        try:
            number = self.known.find(worker)
            if number is not None:
                worker = self.known.remove(number)  # its finalizer runs after the mutex is free
                self.blocks.remove_worker(number)
        finally:
            self.mutex.release()

    def stats(self):
        """A dict of counts.

        Now: `workers`, `blocks` and tree `nodes`. In blocks since the start: `stored`, `removed`, `repeats`,
        `unknown_removals`, `orphans`, `refused`, and `other_groups` (of a hybrid model's layers that are not followed).
        """
        self.mutex.acquire()
        try:
            return {"workers": len(self.known.numbers), **self.blocks.stats()}
        finally:
            self.mutex.release()

    def check(self):
        """Recompute every counter and link, and raise RadixError on a mismatch. It is slow, and meant for tests."""
        self.mutex.acquire()
        try:
            self.blocks.check()
        finally:
            self.mutex.release()

    cdef object add_worker(self, object worker):
        if self.known.upcoming() == MAX_WORKERS:
            raise ValueError(f"worker {brief(worker)} is one more than the limit of {MAX_WORKERS:,}")
        return self.known.add(worker)
