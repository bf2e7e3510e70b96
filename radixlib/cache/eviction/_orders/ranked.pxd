from radixlib._core.heap cimport Heap
from radixlib.cache._store.store cimport Order


# An order that keeps its candidates in one heap. A subclass's `file` puts them there.
cdef class HeapOrder(Order):
    cdef Heap heap
