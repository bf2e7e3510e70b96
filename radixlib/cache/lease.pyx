"""A request's handle on its slots."""

cimport cython

from radixlib._core.arguments cimport check_flag, check_int
from radixlib._core.keys cimport MAX_LENGTH, copy_slots
from radixlib.cache.core cimport Core
from radixlib.cache.recurrent cimport NO_STATE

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
        cdef Tenancy tenancy = enter(self)
        try:
            return copy_slots(tenancy.slots.data, tenancy.slots.length)
        finally:
            tenancy.core.leave()

    @property
    def window_slots(self):
        """The window slots of the last pages of `slots`: the last committed window and all after it. A copy."""
        cdef Tenancy tenancy = enter(self)
        try:
            return copy_slots(tenancy.window.data, tenancy.window.length)
        finally:
            tenancy.core.leave()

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

        Where another request stored the same page first, its slot replaces this one's. Returns the positions in
        `slots` that changed so.

        `checkpoint=True` says that `state` stands exactly after token `n`, the end of a page. The cache keeps that
        slot as `source_state`, and the lease gets a new `state`.
        """
        cdef Py_ssize_t count = check_int(n, "n")
        cdef bint with_state = check_flag(checkpoint, "checkpoint")
        cdef Tenancy tenancy = enter(self)
        try:
            if count > min(tenancy.length, tenancy.room):
                raise ValueError(f"n is {count}, but the lease has {tenancy.length} tokens and room for {tenancy.room}")
            if with_state:
                check_checkpoint(tenancy, count)
            return tenancy.commit(count, with_state)
        finally:
            tenancy.core.leave()

    def extend(self, tokens):
        """Append tokens, using reserved room first. Returns only the new slots."""
        cdef Tenancy tenancy = enter(self)
        cdef Core core = tenancy.core
        try:
            core.tokens.read(tokens, not core.store.order.runs_user_code)
            return tenancy.enlarge(tenancy.length + core.tokens.length, core.tokens.data, core.tokens.length)
        finally:
            core.leave()

    def reserve(self, n):
        """Add room for `n` more tokens: the prompt's next chunk, or tokens not known yet. Returns the new slots."""
        cdef Py_ssize_t count = check_int(n, "n", 0, MAX_LENGTH)
        cdef Tenancy tenancy = enter(self)
        try:
            return tenancy.enlarge(tenancy.room + count, NULL, 0)
        finally:
            tenancy.core.leave()

    def truncate(self, n):
        """Roll back to `n` tokens, and free the room after them. What is committed cannot be rolled back."""
        cdef Py_ssize_t count = check_int(n, "n")
        cdef Tenancy tenancy = enter(self)
        try:
            if count < tenancy.committed:
                raise ValueError(f"n is {count}, but {tenancy.committed} tokens are committed")
            if count > max(tenancy.length, tenancy.room):
                raise ValueError(f"n is {count}, but the lease has {tenancy.length} tokens and room for {tenancy.room}")
            tenancy.rewind(count)
        finally:
            tenancy.core.leave()

    def release(self):
        """Unlock the shared pages and free the rest, unless a session keeps them. A second release does nothing."""
        if self.ledger is None:
            return
        # The garbage collector can close a generator, and so run its clean-up, in the middle of another call.
        if self.ledger.core.store.mutex.held_by_me():
            if is_open(self):
                self.ledger.put_off.append((self.tenancy, self.session))
            self.tenancy = None
            return
        self.ledger.enter()
        if is_open(self):
            self.ledger.release(self.tenancy, self.session)
        self.tenancy = None
        self.ledger.core.leave()

    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback):
        self.release()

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
        return f"<Lease, {'open' if is_open(self) else 'released'}, cached_len={self.cached_len}>"


cdef struct Figures:
    Py_ssize_t length
    Py_ssize_t room
    Py_ssize_t committed
    int64_t state
    int64_t source_state


cdef inline bint is_open(Lease lease) noexcept:
    return lease.tenancy is not None and lease.resets == lease.ledger.resets


cdef Tenancy enter(Lease lease):
    if lease.ledger is not None:
        lease.ledger.enter()
        if is_open(lease):
            return lease.tenancy
        lease.ledger.core.leave()
    raise LockError("this lease was released, or its manager was reset")


cdef Figures figures(Lease lease) except *:
    cdef Tenancy tenancy = enter(lease)
    cdef Figures now = Figures(tenancy.length, tenancy.room, tenancy.committed, tenancy.state, tenancy.source_state)
    tenancy.core.leave()
    return now


cdef int check_checkpoint(Tenancy tenancy, Py_ssize_t count) except -1:
    if tenancy.core.states is None:
        raise ValueError("checkpoint needs a recurrent cache")
    if count % tenancy.core.page_size:
        raise ValueError(f"a checkpoint must end with a page, not at {count} in pages of {tenancy.core.page_size}")
    if count < tenancy.committed:
        raise ValueError(f"a checkpoint at {count} is behind the {tenancy.committed} tokens that are committed")
    return 0
