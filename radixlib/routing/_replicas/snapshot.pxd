from radixlib.routing._fleet.fleet cimport Fleet


# One batch of at most about `max_bytes`. `names` is the table of `Replica`.
cdef bytes snapshot_of(Fleet fleet, object names, size_t max_bytes)
