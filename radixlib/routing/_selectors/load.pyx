"""Selectors that look at load, or at nothing."""

cimport cython
from libc.stdint cimport int32_t
from libc.string cimport memmove

from radixlib._core.memory cimport deallocate
from radixlib.routing._fleet.pool cimport Pool, Request, Selector
from radixlib.routing._fleet.worker cimport Worker
from radixlib.routing._index.holdings cimport grow_zeroed


cdef double MAX_USAGE = 0.999
# Even a full worker gets a little of `adaptive_load`'s traffic.
cdef double LEAST_WEIGHT = 0.02


@cython.final
cdef class Random(Selector):
    cdef Worker choose(self, Pool pool, Request request):
        return <Worker>pool.candidates()[pool.guard.random_below(pool.candidate_count)]


@cython.final
cdef class RoundRobin(Selector):
    """A queue, not a counter: a worker that is passed over keeps its place, so changing candidates starve nobody."""

    cdef int32_t* queue  # slots
    cdef Py_ssize_t size
    cdef Py_ssize_t capacity

    def __dealloc__(self):
        deallocate(self.queue)

    cdef int add(self, Pool pool, Worker worker) except -1:
        if self.size == self.capacity:
            self.queue = <int32_t*>grow_zeroed(self.queue, self.size, 2 * self.size + 8, sizeof(int32_t))
            self.capacity = 2 * self.size + 8
        # Each replica takes turns of its own, in an order of its own.
        cdef Py_ssize_t place = pool.guard.random_below(self.size + 1) if pool.settings.draws_ties else self.size
        memmove(self.queue + place + 1, self.queue + place, (self.size - place) * sizeof(int32_t))
        self.queue[place] = worker.slot
        self.size += 1
        return 0

    cdef int remove(self, Pool pool, Worker worker) except -1:
        cdef Py_ssize_t place = self.place_of(worker)
        self.size -= 1
        memmove(self.queue + place, self.queue + place + 1, (self.size - place) * sizeof(int32_t))
        return 0

    cdef Py_ssize_t place_of(self, Worker worker) noexcept:
        cdef Py_ssize_t place = 0
        while self.queue[place] != worker.slot:
            place += 1
        return place

    cdef double score(self, Pool pool, Request request, Worker worker) noexcept:
        return self.place_of(worker)

    cdef Worker choose(self, Pool pool, Request request):
        cdef Py_ssize_t place = 0
        while not pool.at(self.queue[place]).is_candidate:
            place += 1
        return pool.at(self.queue[place])

    cdef int routed(self, Pool pool, Request request, Worker worker) except -1:
        self.remove(pool, worker)
        self.queue[self.size] = worker.slot
        self.size += 1
        return 0


@cython.final
cdef class FewestRoutes(Selector):
    cdef double score(self, Pool pool, Request request, Worker worker) noexcept:
        return worker.open_routes


@cython.final
cdef class PowerOfTwo(Selector):
    cdef double score(self, Pool pool, Request request, Worker worker) noexcept:
        return worker.open_routes

    cdef Worker choose(self, Pool pool, Request request):
        cdef Py_ssize_t count = pool.candidate_count, i = pool.guard.random_below(count)
        cdef Worker first = <Worker>pool.candidates()[i]
        if count == 1:
            return first
        cdef Worker second = <Worker>pool.candidates()[(i + 1 + pool.guard.random_below(count - 1)) % count]
        if first.is_fresh(&first.usage) and second.is_fresh(&second.usage):
            return second if second.usage_now() < first.usage_now() else first
        if first.is_fresh(&first.queued) and second.is_fresh(&second.queued):
            return second if second.queued_now() < first.queued_now() else first
        return second if second.open_routes < first.open_routes else first


@cython.final
cdef class LeastLoad(Selector):
    cdef double kv_pressure_weight
    cdef double throughput
    cdef double mean_prefill_tokens

    def __cinit__(self, double kv_pressure_weight, double throughput, double mean_prefill_tokens):
        self.kv_pressure_weight, self.throughput = kv_pressure_weight, throughput
        self.mean_prefill_tokens = mean_prefill_tokens

    cdef double score(self, Pool pool, Request request, Worker worker) noexcept:
        cdef double usage = min(worker.usage_now(), MAX_USAGE) if worker.is_fresh(&worker.usage) else 0
        cdef double tokens = worker.open_routes * self.mean_prefill_tokens
        if worker.is_fresh(&worker.queued):
            tokens = worker.queued_now()
        return tokens / self.throughput + self.kv_pressure_weight * usage / (1 - usage)


@cython.final
cdef class AdaptiveLoad(Selector):
    cdef double score(self, Pool pool, Request request, Worker worker) noexcept:
        return 1 - free_share(worker)

    cdef Worker choose(self, Pool pool, Request request):
        cdef list candidates = pool.candidates()
        cdef Worker worker
        # Rejection keeps a draw to a constant number of tries, however large the pool.
        while True:
            worker = <Worker>candidates[pool.guard.random_below(len(candidates))]
            if pool.guard.random_fraction() < free_share(worker):
                return worker


cdef inline double free_share(Worker worker) noexcept:
    cdef double usage = 0
    if worker.is_fresh(&worker.usage):
        usage = worker.usage_now()
    elif worker.kv_tokens:
        usage = <double>worker.open_tokens / worker.kv_tokens
    return max(1 - usage, LEAST_WEIGHT)
