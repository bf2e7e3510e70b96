from radixlib.routing._fleet.pool cimport Pool, Request
from radixlib.routing._fleet.worker cimport Worker


cdef frozenset check_adapters(object names)
# The candidates that have the request's adapter, and those that would answer sooner although they must load it.
# None if nobody has it.
cdef list candidates_for_adapter(Pool pool, Request request)
# A worker that is sent an adapter is taken to load it. Returns whether that is news.
cdef bint assume_adapter(Worker worker, str adapter) except -1
