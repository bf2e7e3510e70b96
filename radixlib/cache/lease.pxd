cimport cython
from libc.stdint cimport int64_t

from radixlib.cache.ledger cimport Ledger
from radixlib.cache.sessions cimport Session
from radixlib.cache.tenancy cimport Tenancy


@cython.final
cdef class Lease:
    cdef readonly Py_ssize_t cached_len
    cdef readonly Py_ssize_t branch_len
    cdef Ledger ledger
    cdef Tenancy tenancy  # None once released
    cdef Session session
    cdef int64_t resets   # the ledger's count when the lease began
    cdef object __weakref__
