"""The selector of a policy that is written in Python."""

cimport cython
from libc.stdint cimport int64_t

from radixlib._core.arguments cimport brief
from radixlib.routing._fleet.pool cimport Pool, Request, Selector
from radixlib.routing._fleet.worker cimport Charge, Worker

from radixlib.errors import RadixError


@cython.final
cdef class Callback(Selector):
    """Where the policy extends a built-in one, that one's selector is told of everything, so that it can be asked."""

    cdef object policy
    cdef object make_request
    cdef Selector built_in  # one that does nothing, if there is none
    cdef bint has_built_in

    # While the policy's `select` runs.
    cdef Pool pool
    cdef Request request
    cdef object view
    cdef bint is_prepared

    def __cinit__(self, policy, Selector built_in, int64_t block_size, bint sets_block_size, make_request):
        self.policy, self.make_request, self.runs_python = policy, make_request, True
        self.built_in, self.has_built_in = Selector() if built_in is None else built_in, built_in is not None
        self.estimates, self.prefill_rate = self.built_in.estimates, self.built_in.prefill_rate
        self.sticky_keys = self.built_in.sticky_keys
        self.block_size, self.max_size = block_size, -1
        if self.built_in.block_size:
            self.max_size = self.built_in.max_size
            if not (sets_block_size and block_size):
                self.block_size = self.built_in.block_size

    def serves(self, policy):
        return policy is self.policy and self.has_built_in

    def built_in_choice(self, workers, view):
        if self.view is None or view is not self.view or not self.pool.guard.mutex.held_by_me():
            raise RadixError("super().select() can only be called from the select() that was given this request")
        cdef list offered = [check_offered(self.pool, worker, "super().select() must be given") for worker in workers]
        if not offered:
            raise ValueError("super().select() must be given at least one worker")
        self.is_prepared = True
        return self.pool.choose_among(self.built_in, self.request, offered)

    cdef int add(self, Pool pool, Worker worker) except -1:
        return self.built_in.add(pool, worker)

    cdef int remove(self, Pool pool, Worker worker) except -1:
        return self.built_in.remove(pool, worker)

    cdef void changed(self, Pool pool, Worker worker) noexcept:
        self.built_in.changed(pool, worker)

    cdef int prepare(self, Pool pool, Request request) except -1:
        return self.built_in.prepare(pool, request)

    cdef double score(self, Pool pool, Request request, Worker worker) noexcept:
        return self.built_in.score(pool, request, worker)

    cdef Worker choose(self, Pool pool, Request request):
        cdef dict matched = {}
        cdef Py_ssize_t i, slot
        pool.index.collect()
        for i in range(pool.index.matches.count):
            slot = pool.index.matches.found[i]
            matched[pool.slots[slot]] = request.to_tokens(pool.index.matches.lengths[slot])
        self.view = self.make_request(
            request.source, request.num_tokens, request.namespace, request.routing_key, matched, request.adapter, self
        )
        self.pool, self.request, self.is_prepared = pool, request, False
        try:
            chosen = self.policy.select(list(pool.candidates()), self.view)
        finally:
            self.view = self.pool = self.request = None
        if not self.is_prepared:
            self.built_in.prepare(pool, request)  # its `routed` would otherwise act on an earlier request
        return check_offered(pool, chosen, "a policy's select must return")

    cdef int routed(self, Pool pool, Request request, Worker worker) except -1:
        return self.built_in.routed(pool, request, worker)

    cdef int routed_by_peer(self, Pool pool, Worker worker, const Charge* charge) except -1:
        return self.built_in.routed_by_peer(pool, worker, charge)

    cdef void prefilled(self, Pool pool, Worker worker, const Charge* charge, int64_t cached) noexcept:
        self.built_in.prefilled(pool, worker, charge, cached)


cdef Worker check_offered(Pool pool, object worker, str rule):
    if not isinstance(worker, Worker):
        raise TypeError(f"{rule} one of its workers, not {brief(worker)}")
    if (<Worker>worker).pool is not pool or not (<Worker>worker).is_candidate:
        raise ValueError(f"{rule} one of the workers it was offered, not {worker!r}")
    return <Worker>worker
