"""The approximate index, for use without a router."""

cimport cython
from libc.stdint cimport int32_t, int64_t

from radixlib._core.arguments cimport brief, check_int, check_namespace
from radixlib._core.holdings cimport MAX_WORKERS, Matches, holder_of
from radixlib._core.keys cimport MAX_LENGTH
from radixlib._core.mutex cimport Mutex
from radixlib._core.placements cimport Placements
from radixlib._core.prompts cimport Prompt

from radixlib.errors import RadixError


cdef class PrefixIndex:
    """Remembers which prompts were sent to which workers, within `max_size` tokens or characters in all.

    Room is made by trimming the tails of the prompts that were inserted longest ago. With `block_size` 1, matching is
    exact. Above 1, the first block is matched exactly, and after it only whole blocks count, each as a 64-bit digest.
    """

    cdef Mutex mutex
    cdef Placements placements
    cdef Prompt prompt
    cdef Matches matches
    cdef dict holders  # by worker
    cdef list workers  # by holder
    cdef list vacant   # holders whose worker was removed
    cdef int64_t inserts

    def __cinit__(self):
        self.mutex = Mutex("index")
        self.prompt = Prompt()
        self.matches = Matches()
        self.holders, self.workers, self.vacant = {}, [], []

    def __init__(self, max_size=1 << 26, block_size=1):
        cdef Placements placements = Placements(check_int(block_size, "block_size", 1, MAX_LENGTH), 1)
        placements.max_size = check_int(max_size, "max_size")
        self.mutex.acquire()
        try:
            if self.placements is not None:
                raise RadixError("the index is already initialised")
            self.placements = placements
        finally:
            self.mutex.release()

    def __reduce__(self):
        raise TypeError("a PrefixIndex cannot be copied or pickled")

    def insert(self, prompt, worker, namespace=None):
        """Record that `worker`, any hashable, was sent `prompt`, a str or tokens."""
        cdef int32_t holder
        namespace = check_namespace(namespace)
        enter(self)
        try:
            known = holder_of(self.holders, worker)
            self.prompt.read(prompt, known is not None)
            holder = known if known is not None else add_worker(self, worker)
            try:
                self.placements.locate(self.prompt, None, namespace)
                self.inserts += 1
                self.placements.insert(holder, self.inserts)
            except MemoryError:
                if known is None:
                    forget_worker(self, worker)
                raise
            self.placements.trim(holder)
        finally:
            leave(self)

    def match(self, prompt, namespace=None):
        """The matched length, in tokens or characters, for every worker with a match. Changes nothing."""
        cdef Matches matches = self.matches
        cdef dict lengths = {}
        cdef Py_ssize_t i
        namespace = check_namespace(namespace)
        enter(self)
        try:
            self.prompt.read(prompt, True)
            self.placements.locate(self.prompt, None, namespace)
            matches.clear()
            self.placements.collect(matches)
            for i in range(matches.count):
                lengths[self.workers[matches.found[i]]] = matches.lengths[matches.found[i]]
            return lengths
        finally:
            leave(self)

    def remove_worker(self, worker):
        """Forget all that `worker` was sent. An unknown worker is no error."""
        enter(self)
        try:
            forget_worker(self, worker)
        finally:
            leave(self)

    def check(self):
        """Recompute every counter and invariant from the nodes, and raise `RadixError` on a mismatch."""
        enter(self)
        try:
            self.placements.check()
        finally:
            leave(self)

    @property
    def size(self):
        """The tokens and characters held, a shared prefix counted once."""
        enter(self)
        cdef int64_t size = self.placements.size
        leave(self)
        return size

    @property
    def node_count(self):
        """The nodes in the tree."""
        enter(self)
        cdef Py_ssize_t count = self.placements.tree.node_count
        leave(self)
        return count


cdef int enter(PrefixIndex index) except -1:
    index.mutex.acquire()
    if index.placements is None:
        index.mutex.release()
        raise RadixError("the index was not initialised")
    return 0


cdef inline void leave(PrefixIndex index) noexcept:
    index.prompt.release()
    index.mutex.release()


@cython.wraparound(True)
cdef int32_t add_worker(PrefixIndex index, object worker) except -1:
    if not index.vacant:
        if len(index.workers) == MAX_WORKERS:
            forget_empty_workers(index, worker)
        else:
            index.matches.reserve(len(index.workers) + 1)
            index.placements.add_holder(len(index.workers), 0)
            index.workers.append(None)
            index.vacant.append(len(index.workers) - 1)
    index.holders[worker] = index.vacant[-1]
    index.workers[index.vacant[-1]] = worker
    return index.vacant.pop()


cdef int forget_worker(PrefixIndex index, object worker) except -1:
    holder = holder_of(index.holders, worker)
    if holder is not None:
        del index.holders[worker]
        index.placements.clear_holder(holder)
        index.workers[holder] = None
        index.vacant.append(holder)
    return 0


cdef int forget_empty_workers(PrefixIndex index, object newcomer) except -1:
    """Workers that come and go without being removed must not use up the limit."""
    cdef int32_t holder
    for worker, holder in list(index.holders.items()):
        if not index.placements.holdings.holders[holder].oldest:
            forget_worker(index, worker)
    if not index.vacant:
        raise ValueError(f"worker {brief(newcomer)} is one more than the limit of {MAX_WORKERS:,} workers")
    return 0
