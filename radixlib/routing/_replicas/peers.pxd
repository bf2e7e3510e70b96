cimport cython
from libc.stdint cimport int64_t, uint64_t

from radixlib.routing._fleet.fleet cimport Fleet
from radixlib.routing._fleet.guard cimport Deferred
from radixlib.routing._fleet.worker cimport Charge, Worker
from radixlib.routing._index.pool_index cimport PoolIndex
from radixlib.routing._replicas.wire cimport BatchHead, RecordHead, Tag


@cython.final
cdef class PeerRoute:
    cdef Worker worker
    cdef Charge charge


# Another replica, for as long as its process lives.
@cython.final
cdef class Peer:
    cdef dict routes         # the open ones, by number
    cdef bytearray heard     # what has been heard of each of its latest routes, by the number's low bits
    cdef uint64_t highest    # of those numbers
    cdef uint64_t sequence   # of its latest batch
    cdef uint64_t listed_in  # the latest batch that listed its open routes
    cdef uint64_t unstreamed  # the number of its latest route that will report no first token
    cdef Tag tag             # of its latest route that has one
    cdef double heard_at
    cdef uint64_t name       # a digest


# The other replicas' routes. As its router's alarm, it ends those of a replica that has gone silent.
@cython.final
cdef class Peers(Deferred):
    cdef Fleet fleet
    cdef uint64_t own_name  # a digest
    cdef dict peers         # by sender
    cdef int64_t open_routes
    cdef bint has_warned

    # The sender of a checked batch.
    cdef Peer sender_of(self, const BatchHead* batch)
    # A record of that batch about a route.
    cdef int apply(self, Peer peer, const BatchHead* batch, const RecordHead* record) except -1
    # Locates the prompt that follows a record's first `offset` bytes, if it has one and the index can take it.
    cdef bint locate(self, PoolIndex index, const RecordHead* record, size_t offset) except -1
