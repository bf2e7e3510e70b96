"""A request's handle on its slots."""

cimport cython

from radixlib._core.arguments cimport check_flag, check_int
from radixlib._core.ids cimport MAX_LENGTH, copy_slots
from radixlib.cache._cache.layered cimport LayeredCache
from radixlib.cache._layers.recurrent cimport NO_STATE
from radixlib.cache._store.store cimport UNKNOWN_OUTCOME
from radixlib.cache._store.turns cimport Ending, read_ending

from radixlib.errors import LockError


cdef extern from "Python.h":
    int PyErr_ResourceWarning(object source, Py_ssize_t stack_level, const char* message, ...) except -1


@cython.final
cdef class Lease:
    """The slots of one request, from `CacheManager.acquire` until it is released or its `with` block ends.

    The first `cached_len` tokens have their KV already. `branch_len` is where the match of KV alone ended: with
    recurrent state, a checkpoint there serves the next request that branches at the same place.
    """

    def __init__(self):
        raise TypeError("a Lease comes from CacheManager.acquire")

    @property
    def slots(self):
        """A slot for each page that has room, the last partial one included. A copy."""
        cdef Allocation allocation = enter(self)
        try:
            return copy_slots(allocation.slots.data, allocation.slots.length)
        finally:
            allocation.cache.leave()

    @property
    def window_slots(self):
        """The window slots of the last pages of `slots`: the last committed window and all after it. A copy."""
        cdef Allocation allocation = enter(self)
        try:
            return copy_slots(allocation.window.data, allocation.window.length)
        finally:
            allocation.cache.leave()

    @property
    def state(self):
        """The request's own slot for its recurrent state, or None if the cache is not recurrent."""
        cdef int64_t slot = figures(self).state
        return slot if slot != NO_STATE else None

    @property
    def source_state(self):
        """A cached state to copy into `state` before the next step, or None. It stays valid until the next commit."""
        cdef int64_t slot = figures(self).source_state
        return slot if slot != NO_STATE else None

    @property
    def length(self):
        """The tokens whose ids are known: the prompt and all extensions."""
        return figures(self).length

    @property
    def room(self):
        """The tokens that have a slot."""
        return figures(self).room

    @property
    def committed(self):
        """The tokens that have their KV."""
        return figures(self).committed

    def commit(self, n, *, checkpoint=False):
        """The first `n` tokens have their KV, so their whole pages become shareable.

        Returns the positions in `slots` that changed. That is none unless the manager has `stable_slots=False`: then
        a page that another request stored first takes that request's slot.

        `checkpoint=True` says that `state` stands exactly after token `n`, the end of a page. The cache keeps that
        slot as `source_state`, and the lease gets a new `state`.
        """
        cdef Py_ssize_t count = check_int(n, "n")
        cdef bint with_state = check_flag(checkpoint, "checkpoint")
        cdef Allocation allocation = enter(self)
        try:
            if count > min(allocation.length, allocation.room):
                raise past_the_end(allocation, count)
            if with_state:
                check_checkpoint(allocation, count)
            return allocation.commit(count, with_state)
        finally:
            allocation.cache.leave()

    def extend(self, tokens):
        """Append tokens, using reserved room first. Returns only the new slots."""
        cdef Allocation allocation = enter(self)
        cdef LayeredCache cache = allocation.cache
        try:
            cache.tokens.read(tokens, not cache.store.order.runs_user_code)
            count = cache.tokens.length
            return allocation.enlarge(allocation.length + count, cache.tokens.data, count, 0)
        finally:
            cache.leave()

    def reserve(self, n, headroom=0):
        """Add room for `n` more tokens: the prompt's next chunk, or tokens not known yet. Returns the new slots.

        Raises `CapacityError` unless `headroom` tokens stay available afterwards.
        """
        cdef Py_ssize_t count = check_int(n, "n", 0, MAX_LENGTH), spare = check_int(headroom, "headroom", 0, 2**60)
        cdef Allocation allocation = enter(self)
        try:
            return allocation.enlarge(allocation.room + count, NULL, 0, spare)
        finally:
            allocation.cache.leave()

    def truncate(self, n):
        """Roll back to `n` tokens, and give up the room after them. What is committed cannot be rolled back.

        The pages stay in `slots`, and the lease grows into them again. With `stable_slots=False` they are freed.
        """
        cdef Py_ssize_t count = check_int(n, "n")
        cdef Allocation allocation = enter(self)
        try:
            if count < allocation.committed:
                raise ValueError(f"n is {count}, but {allocation.committed} tokens are committed")
            if count > max(allocation.length, allocation.room):
                raise past_the_end(allocation, count)
            if allocation.stable:
                allocation.forget(count)
            else:
                allocation.rewind(count)
        finally:
            allocation.cache.leave()

    def release(self, outcome=None, *, answer_len=None, finished=True):
        """Unlock the shared pages and free the rest, unless a session keeps them. A second release does nothing.

        The `adaptive` policy learns from how the turn ended. `outcome` is "tool_call", "end_of_turn" or
        "end_of_conversation". `answer_len`, in tokens, defaults to what `extend` added. Pass `finished=False` for a
        request that was preempted or aborted. The lease is released even if these raise an error.
        """
        cdef Ending ending = Ending(False, UNKNOWN_OUTCOME, -1)
        try:
            ending = read_ending(outcome, answer_len, check_flag(finished, "finished"))
        finally:
            release(self, ending)

    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback):
        release(self, Ending(kind is None, UNKNOWN_OUTCOME, -1))

    def __del__(self):
        # Not `warnings.warn`: this may run while the interpreter exits, when the module's globals are gone.
        if is_open(self):
            PyErr_ResourceWarning(
                self,
                1,
                b"a Lease was dropped without release(); it keeps its slots, since a GPU may still be writing them",
            )

    def __reduce__(self):
        raise TypeError("a Lease cannot be copied or pickled: each slot must have one owner")

    def __repr__(self):
        cdef Allocation allocation = self.allocation
        if allocation is None or not is_open(self):
            return f"<Lease, released: {self.cached_len:,} tokens were cached>"
        return (
            f"<Lease of {allocation.length:,} tokens: {self.cached_len:,} were cached, "
            f"{allocation.committed:,} committed, room for {allocation.room:,}>"
        )


cdef struct Figures:
    Py_ssize_t length
    Py_ssize_t room
    Py_ssize_t committed
    int64_t state
    int64_t source_state


cdef inline bint is_open(Lease lease) noexcept:
    return lease.allocation is not None and lease.resets == lease.table.resets


cdef Allocation enter(Lease lease):
    if lease.table is not None:
        lease.table.enter()
        if is_open(lease):
            return lease.allocation
        lease.table.cache.leave()
    raise LockError("this lease was released, or its manager was reset")


cdef int release(Lease lease, Ending ending) except -1:
    cdef LeaseTable table = lease.table
    if table is None:
        return 0
    # The garbage collector can close a generator, and so run its clean-up, in the middle of another call.
    cdef bint must_wait = table.in_call()
    if not must_wait:
        table.enter()
    try:
        if is_open(lease):
            lease.allocation.ending = ending
            if must_wait:
                table.put_off.append((lease.allocation, lease.session))
            else:
                table.finish(lease.allocation, lease.session)
        lease.allocation = None
    finally:
        if not must_wait:
            table.cache.leave()
    return 0


cdef Figures figures(Lease lease) except *:
    cdef Allocation allocation = enter(lease)
    cdef Figures now = Figures(
        allocation.length, allocation.room, allocation.committed, allocation.state, allocation.source_state
    )
    allocation.cache.leave()
    return now


cdef int check_checkpoint(Allocation allocation, Py_ssize_t count) except -1:
    if allocation.cache.states is None:
        raise ValueError("checkpoint needs a recurrent cache")
    if count % allocation.cache.page_size:
        raise ValueError(f"a checkpoint must end with a page, not at {count} in pages of {allocation.cache.page_size}")
    if count < allocation.committed:
        raise ValueError(f"a checkpoint at {count} is behind the {allocation.committed} tokens that are committed")
    return 0


cdef object past_the_end(Allocation allocation, Py_ssize_t count):
    return ValueError(f"n is {count}, but the lease has {allocation.length} tokens and room for {allocation.room}")
