cimport cython

from radixlib.cache._store.store cimport Layer


# Add it as the last layer: it must hear of a host copy's departure before it hears of the trim that causes it.
@cython.final
cdef class EventLog(Layer):
    cdef list events
    cdef Py_ssize_t backlog  # about the words that `events` take
    cdef bint stale          # events were dropped, so the next `take` announces everything afresh

    cdef list take(self)
