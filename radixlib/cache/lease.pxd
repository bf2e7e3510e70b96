cimport cython
from libc.stdint cimport int64_t

from radixlib.cache._leases.allocation cimport Allocation, Session
from radixlib.cache._leases.lease_table cimport LeaseTable


@cython.final
cdef class Lease:
    cdef readonly Py_ssize_t cached_len
    cdef readonly Py_ssize_t branch_len
    cdef LeaseTable table
    cdef Allocation allocation  # None once released
    cdef Session session
    cdef int64_t resets   # the table's count when the lease began
    cdef object __weakref__
