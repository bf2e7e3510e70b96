cimport cython
from libc.stdint cimport uint32_t

from radixlib._core.tree cimport Position
from radixlib.cache.tenancy cimport Tenancy


@cython.final
cdef class Session:
    cdef Tenancy parked  # what the last turn left, or None
    cdef bint in_turn    # a lease is open
    cdef bint ended

    # How many of `tokens` the parked turn can supply, up to `limit`; `kv` is where they leave the tree.
    cdef Py_ssize_t resumable(self, object namespace, const uint32_t* tokens, Py_ssize_t limit, Position kv) noexcept
