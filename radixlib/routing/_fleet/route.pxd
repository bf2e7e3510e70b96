cimport cython

from radixlib.routing._fleet.fleet cimport Fleet
from radixlib.routing._fleet.guard cimport Deferred
from radixlib.routing._fleet.worker cimport Charge, Worker


cdef enum Ending:
    NOT_YET
    RELEASED
    BLAMED
    CANCELLED
    ABANDONED


@cython.final
cdef class Route(Deferred):
    cdef readonly Worker worker
    cdef readonly Worker decode_worker
    cdef Fleet fleet         # None until the route is open
    cdef Charge charge
    cdef Charge decode_charge  # only where the pools are split
    cdef bint has_first_token
    cdef Ending ending       # set once, by whoever ends it first
    cdef Worker blamed
