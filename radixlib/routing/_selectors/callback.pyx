"""The selector of a policy that is written in Python."""

cimport cython
from libc.stdint cimport int64_t

from radixlib._core.arguments cimport brief
from radixlib.routing._fleet.pool cimport Pool, Request, Selector
from radixlib.routing._fleet.worker cimport Worker


@cython.final
cdef class Callback(Selector):
    cdef object select
    cdef object make_request

    def __cinit__(self, int64_t block_size, select, make_request):
        self.block_size, self.max_size, self.runs_python = block_size, -1, True
        self.select, self.make_request = select, make_request

    cdef Worker choose(self, Pool pool, Request request):
        cdef dict matched = {}
        cdef Py_ssize_t i, slot
        pool.index.collect()
        for i in range(pool.index.matches.count):
            slot = pool.index.matches.found[i]
            matched[pool.slots[slot]] = request.to_tokens(pool.index.matches.lengths[slot])
        view = self.make_request(request.source, request.num_tokens, request.namespace, request.routing_key, matched)
        chosen = self.select(list(pool.candidates()), view)
        if not isinstance(chosen, Worker):
            raise TypeError(f"a policy's select must return one of its workers, not {brief(chosen)}")
        if (<Worker>chosen).pool is not pool or not (<Worker>chosen).is_candidate:
            raise ValueError(f"a policy's select must return one of the workers it was offered, not {chosen!r}")
        return <Worker>chosen
