cimport cython
from libc.stdint cimport int64_t, uint32_t

from radixlib._core.spans cimport Span
from radixlib._core.tree cimport NodeId, Position
from radixlib.cache._cache.layered cimport Amounts, LayeredCache
from radixlib.cache._leases.duplicates cimport Copies
from radixlib.cache._store.turns cimport Ending


cdef enum:
    NO_LIMIT = 2147483647


# What one request holds in a manager. It outlives its Lease when a session keeps it, or when the lease is dropped.
# In tokens: shared * page_size <= committed <= min(length, room).
@cython.final
cdef class Allocation:
    cdef LayeredCache cache
    cdef object namespace
    cdef int64_t priority
    cdef NodeId node              # held; the first `shared` pages end here, and but for `copies` are the tree's
    cdef Py_ssize_t shared
    cdef Py_ssize_t share_limit   # its pages from this depth on depend on an invalid one; or NO_LIMIT
    cdef Py_ssize_t own_from      # the depth from which this request made the nodes
    cdef Py_ssize_t committed
    cdef Py_ssize_t length        # tokens whose ids are known
    cdef Py_ssize_t room          # tokens that have a slot
    cdef Py_ssize_t most_room     # the engine cannot have computed further than this
    cdef Span tail                # the ids after the shared pages
    cdef Span slots               # of every page
    cdef Span window              # of the last pages
    cdef Span scratch
    cdef bint stable              # `stable_slots`: it keeps `copies` of the pages that the tree had already
    cdef Copies copies
    cdef Py_ssize_t prompt_len
    cdef Ending ending            # set when the lease is released
    cdef int64_t state            # its own working state, or NO_STATE
    cdef int64_t source_state     # the node's state, held while `state` has yet to start from it; or NO_STATE

    # What it takes to give `room` tokens a slot, beyond the first `pages`.
    cdef Amounts demand(self, Py_ssize_t pages, Py_ssize_t room) noexcept
    # `make_room` can fail but changes nothing; `grow` cannot, once that is done and the demand is free.
    cdef int make_room(self, Py_ssize_t new_pages, Py_ssize_t new_tokens) except -1
    cdef void grow(self, Py_ssize_t room, const uint32_t* tokens, Py_ssize_t count) noexcept
    # Admits, evicts and grows, leaving `headroom` tokens available. Returns the new slots.
    # If it is short of room it hands its copies to the tree, so that its own duplicates never get it refused.
    cdef object enlarge(self, Py_ssize_t room, const uint32_t* tokens, Py_ssize_t count, Py_ssize_t headroom)
    cdef object commit(self, Py_ssize_t count, bint checkpoint)
    # Forgets all from token `count` on, which is not inside the shared pages.
    cdef void forget(self, Py_ssize_t count) noexcept
    # The same, and frees the pages after it.
    cdef void rewind(self, Py_ssize_t count) noexcept
    # What that would free.
    cdef Amounts beyond(self, Py_ssize_t count) noexcept

    # Starts from the tree's pages up to `node`, and holds them.
    cdef void move_in(self, NodeId node) noexcept
    cdef void hold(self) noexcept
    cdef void let_go(self) noexcept
    # Frees its copies, and takes the tree's slots in their place.
    cdef void drop_copies(self) noexcept
    # After `let_go`: frees all that is its own.
    cdef void vacate(self) noexcept
    cdef bint state_is_current(self) noexcept
    # Its own slots of each kind, as arrays.
    cdef tuple own_slots(self)


# A conversation that keeps its last turn's pages, the partial one included.
@cython.final
cdef class Session:
    cdef Allocation parked  # what the last turn left, or None
    cdef bint in_turn    # a lease is open
    cdef bint ended

    # How many of `tokens` the parked turn can supply, up to `limit`; `kv` is where they leave the tree.
    cdef Py_ssize_t resumable(self, object namespace, const uint32_t* tokens, Py_ssize_t limit, Position kv) noexcept
