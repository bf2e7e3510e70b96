from radixlib.routing._fleet.fleet cimport Fleet
from radixlib.routing._fleet.pool cimport Pool


# One batch of at most about `max_bytes`. `names` is the table of `Replica`.
cdef bytes snapshot_of(Fleet fleet, object names, size_t max_bytes)
# One batch with all the prompts of a pool that has an index.
cdef bytes prompts_of(Pool pool)
