from radixlib._core.tree cimport NodeId
from radixlib.cache._store.store cimport Outcome, Store


cdef struct Ending:
    bint finished          # false if no turn ended, as in a preemption; the rest then says nothing
    Outcome outcome
    Py_ssize_t answer_len  # in tokens, or -1


# From the arguments of that name.
cdef Ending read_ending(object outcome, object answer_len, bint finished) except *


cdef inline void end_turn(Store store, NodeId end, Ending ending) noexcept:
    if ending.finished:
        store.order.ended(end, ending.outcome, ending.answer_len)
        store.refile(end)
