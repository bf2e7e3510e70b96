cimport cython
from libc.stdint cimport int64_t, uint64_t

from radixlib._core.tree cimport NodeId
from radixlib.cache._cache.layered cimport LayeredCache
from radixlib.cache._store.store cimport Store


@cython.final
cdef class IncLockRefResult:
    cdef readonly Py_ssize_t delta
    cdef readonly object swa_uuid_for_lock
    cdef Store store
    cdef uint64_t node_serial
    cdef int64_t number
    cdef bint holds_state
    cdef bint released


@cython.final
cdef class DecLockRefParams:
    cdef readonly object swa_uuid_for_lock
    cdef IncLockRefResult lock  # None if built by hand


@cython.final
@cython.no_gc
cdef class DecLockRefResult:
    cdef readonly Py_ssize_t delta


cdef IncLockRefResult lock(LayeredCache cache, object handle)
cdef DecLockRefResult unlock(LayeredCache cache, object handle, object params)
