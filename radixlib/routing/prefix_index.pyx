"""The approximate index, for use without a router."""

from libc.stdint cimport int32_t, int64_t

from radixlib._core.arguments cimport brief, check_int, check_namespace
from radixlib._core.ids cimport MAX_LENGTH
from radixlib._core.mutex cimport Mutex
from radixlib.routing._index.holdings cimport MAX_WORKERS, Matches, Placement
from radixlib.routing._index.prompts cimport Prompt
from radixlib.routing._index.sent cimport SentIndex, overhead_for
from radixlib.routing._index.sent_check cimport check_sent
from radixlib.routing._index.worker_numbers cimport WorkerNumbers

from radixlib.errors import RadixError


cdef class PrefixIndex:
    """PrefixIndex(max_size=67108864, block_size=1)
--

Remembers which prompts were sent to which workers, within `max_size` tokens or characters in all.

    Room is made by trimming the tails of the prompts that were inserted longest ago. That also keeps the tree's nodes
    within two bytes for each unit of `max_size`, or 16 MiB if that is more. With `block_size` 1, matching is exact.
    Above 1, the first block is matched exactly, and after it only whole blocks count, each as a 64-bit digest.
    """

    cdef Mutex mutex
    cdef SentIndex sent
    cdef Prompt prompt
    cdef Matches matches
    cdef WorkerNumbers known

    def __cinit__(self):
        self.mutex = Mutex("index")
        self.prompt = Prompt()
        self.matches = Matches()
        self.known = WorkerNumbers()

    def __init__(self, max_size=1 << 26, block_size=1):
        cdef SentIndex sent = SentIndex(check_int(block_size, "block_size", 1, MAX_LENGTH), 1)
        sent.max_size = check_int(max_size, "max_size")
        sent.max_overhead = overhead_for(sent.max_size)
        self.mutex.acquire()
        try:
            if self.sent is not None:
                raise RadixError("the index is already initialised")
            self.sent = sent
        finally:
            self.mutex.release()

    def __reduce__(self):
        raise TypeError("a PrefixIndex cannot be copied or pickled")

    def __repr__(self):
        if self.sent is None:
            return "<PrefixIndex, not initialised>"
        return (
            f"<PrefixIndex size={self.sent.size} max_size={self.sent.max_size} "
            f"block_size={self.sent.symbols.blocks[0]} workers={len(self.known.numbers)}>"
        )

    def insert(self, prompt, worker, namespace=None):
        """Record that `worker`, any hashable, was sent `prompt`, a str or tokens."""
        cdef int32_t holder
        cdef Placement placement
        namespace = check_namespace(namespace)
        enter(self)
        try:
            known = self.known.find(worker)
            self.prompt.read(prompt, known is not None)
            holder = known if known is not None else add_worker(self, worker)
            try:
                locate(self, namespace)
                self.sent.insert(holder, self.sent.last_stamp + 1, 0, &placement)
            except MemoryError:
                if known is None:
                    forget_worker(self, worker)
                raise
            self.sent.confirm(holder, &placement)
            while self.sent.trim_all() and self.sent.size > self.sent.max_size:
                pass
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
            locate(self, namespace)
            matches.clear()
            self.sent.collect(matches)
            for i in range(matches.count):
                lengths[self.known.workers[matches.found[i]]] = matches.lengths[matches.found[i]]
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
            check_sent(self.sent)
        finally:
            leave(self)

    @property
    def size(self):
        """The tokens and characters held, a shared prefix counted once."""
        enter(self)
        free_forgotten(self)
        cdef int64_t size = self.sent.size
        leave(self)
        return size

    @property
    def node_count(self):
        """The nodes in the tree."""
        enter(self)
        free_forgotten(self)
        cdef Py_ssize_t count = self.sent.tree.node_count
        leave(self)
        return count


cdef int enter(PrefixIndex index) except -1:
    index.mutex.acquire()
    if index.sent is None:
        index.mutex.release()
        raise RadixError("the index was not initialised")
    return 0


cdef inline void leave(PrefixIndex index) noexcept:
    index.prompt.release()
    index.mutex.release()


cdef inline int locate(PrefixIndex index, object namespace) except -1:
    index.sent.symbols.encode(index.prompt)
    cdef bint is_text = index.sent.symbols.is_text
    return index.sent.locate((is_text, namespace) if namespace is not None else True if is_text else None)


cdef inline void free_forgotten(PrefixIndex index) noexcept:
    """`remove_worker` leaves most of a large worker's nodes for later calls to free."""
    while index.sent.trim_all():
        pass


cdef int32_t add_worker(PrefixIndex index, object worker) except -1:
    if index.known.upcoming() == MAX_WORKERS:
        forget_empty_workers(index, worker)
    cdef int32_t holder = index.known.upcoming()
    index.matches.reserve(holder + 1)
    index.sent.add_holder(holder, 0)
    return index.known.add(worker)


cdef int forget_worker(PrefixIndex index, object worker) except -1:
    holder = index.known.find(worker)
    if holder is not None:
        index.known.remove(holder)
        index.sent.clear_holder(holder)
    return 0


cdef int forget_empty_workers(PrefixIndex index, object newcomer) except -1:
    """Workers that come and go without being removed must not use up the limit."""
    cdef int32_t holder
    free_forgotten(index)
    for worker, holder in list(index.known.numbers.items()):
        if not index.sent.holdings.holders[holder].oldest:
            forget_worker(index, worker)
    if not index.known.free:
        raise ValueError(f"worker {brief(newcomer)} is one more than the limit of {MAX_WORKERS:,} workers")
    return 0
