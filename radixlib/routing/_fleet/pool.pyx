"""A pool: who can take a request, who holds its prefix, and what each route costs its worker."""

import logging

cimport cython
from libc.math cimport INFINITY

from radixlib.routing._fleet.circuit cimport OPEN, breaker_admits, breaker_begin, breaker_end, breaker_wake
from radixlib.routing._fleet.worker cimport PREFILL
from radixlib.routing._index.sent cimport SentIndex


cdef object logger = logging.getLogger("radixlib.routing")


@cython.final
cdef class Request:
    def __cinit__(self):
        self.prompt = Prompt()


cdef class Selector:
    cdef int add(self, Pool pool, Worker worker) except -1:
        return 0

    cdef int remove(self, Pool pool, Worker worker) except -1:
        return 0

    cdef void changed(self, Pool pool, Worker worker) noexcept:
        pass

    cdef int prepare(self, Pool pool, Request request) except -1:
        return 0

    cdef double score(self, Pool pool, Request request, Worker worker) noexcept:
        return 0

    cdef Worker choose(self, Pool pool, Request request):
        cdef Worker best = None, worker
        cdef double least = INFINITY, score
        self.prepare(pool, request)
        for candidate in pool.candidates():
            worker = <Worker>candidate
            score = self.score(pool, request, worker)
            if best is None or score < least or (score == least and worker.last_routed < best.last_routed):
                best, least = worker, score
        return best

    cdef int routed(self, Pool pool, Request request, Worker worker) except -1:
        return 0

    cdef void prefilled(self, Pool pool, Worker worker, const Charge* charge, int64_t cached) noexcept:
        pass


@cython.final
cdef class Binding:
    def __cinit__(self, template, Selector selector not None, on_worker_added, on_worker_removed, on_route_ended):
        self.template, self.selector, self.on_route_ended = template, selector, on_route_ended
        self.on_worker_added, self.on_worker_removed = on_worker_added, on_worker_removed


@cython.final
cdef class Pool:
    def __cinit__(self):
        self.slots, self.vacant = [], []
        self.next_review = INFINITY

    cdef int bind(self, Binding policy) except -1:
        if policy is self.policy:
            return 0
        cdef Selector selector = policy.selector
        cdef SentIndex sent = self.index.sent_for(selector.block_size)
        cdef Worker worker
        for worker in self.slots:
            if worker is not None:
                selector.add(self, worker)
                policy.on_worker_added(worker)
        self.policy, self.selector = policy, selector
        self.index.adopt(sent, selector.block_size, selector.max_size)
        for worker in self.slots:
            if worker is not None:
                self.update(worker)
        return 0

    cdef int add(self, Worker worker) except -1:
        if not self.vacant:
            self.slots.append(None)
            self.vacant.append(len(self.slots) - 1)
        worker.slot = self.vacant[len(self.vacant) - 1]
        self.selector.add(self, worker)
        worker.pool = self
        try:
            self.policy.on_worker_added(worker)
            self.index.add_worker(worker.slot, worker.kv_tokens)
        except BaseException:
            worker.pool = None
            self.selector.remove(self, worker)
            raise
        self.slots[self.vacant.pop()] = worker
        self.size += 1
        self.update(worker)
        return 0

    cdef int remove(self, Worker worker) except -1:
        """The caller tells the policy, once the router is whole again."""
        self.selector.remove(self, worker)
        self.vacant.append(worker.slot)
        worker.pool = None
        self.update(worker)
        self.slots[worker.slot] = None
        self.size -= 1
        self.open_routes -= worker.open_routes
        self.prefills -= worker.prefills
        return self.index.remove_worker(worker.slot)

    cdef int apply_events(self, Worker worker, list events) except -1:
        cdef int64_t unfinished_from = worker.first_prefill.stamp if worker.first_prefill != NULL else self.stamp + 1
        return self.index.apply_events(worker.slot, events, unfinished_from)

    cdef void update(self, Worker worker) noexcept:
        cdef bint is_candidate = (
            worker.is_healthy
            and not worker.is_excluded
            and worker.pool is self
            and breaker_admits(&worker.breaker, &self.settings.breaker)
        )
        if is_candidate != worker.is_candidate:
            worker.is_candidate, self.listed = is_candidate, None
            self.candidate_count += 1 if is_candidate else -1
        if worker.breaker.circuit == OPEN:
            self.next_review = min(self.next_review, worker.breaker.half_opens_at)
        if worker.foreign_work:
            self.next_review = min(self.next_review, worker.queued.expires_at)
        self.selector.changed(self, worker)

    cdef void review(self) noexcept:
        cdef Worker worker
        if self.guard.now < self.next_review:
            return
        self.next_review = INFINITY
        for worker in self.slots:
            if worker is not None:
                breaker_wake(&worker.breaker, self.guard.now)
                if not worker.is_fresh(&worker.queued):
                    worker.foreign_work = 0
                self.update(worker)

    cdef list candidates(self):
        if self.listed is None:
            self.listed = [worker for worker in self.slots if worker is not None and (<Worker>worker).is_candidate]
        return self.listed

    cdef int locate(self, Request request) except -1:
        return self.index.locate(request.prompt, request.model if self.model is None else None, request.namespace)

    cdef int64_t matched(self, Request request, Worker worker) noexcept:
        return request.to_tokens(self.index.matched(worker.slot))

    cdef int place(self, Request request, Worker worker, Charge* charge) except -1:
        charge.tokens, charge.uncached = request.num_tokens, request.num_tokens - self.matched(request, worker)
        charge.started, charge.stamp = self.guard.now, self.stamp + 1
        charge.depth_before = self.index.insert(worker.slot, charge.stamp)
        self.stamp += 1
        try:
            self.selector.routed(self, request, worker)
        except BaseException:
            self.withdraw(worker, charge)
            raise
        return 0

    cdef void withdraw(self, Worker worker, const Charge* charge) noexcept:
        self.index.withdraw(worker.slot, charge.stamp, charge.depth_before)

    cdef void open(self, Worker worker, Charge* charge) noexcept:
        self.index.trim(worker.slot)
        worker.charge(charge)
        charge.epoch = breaker_begin(&worker.breaker)
        self.open_routes += 1
        self.prefills += charge.in_prefill
        self.update(worker)

    cdef void first_token(self, Worker worker, Charge* charge, int64_t cached) noexcept:
        self.prefills -= 1
        worker.end_prefill(charge)
        if self.role == PREFILL:
            self.open_routes -= 1
            worker.discharge(charge)
        self.selector.prefilled(self, worker, charge, cached)
        self.update(worker)

    cdef void close(self, Worker worker, Charge* charge, Outcome outcome) noexcept:
        self.prefills -= charge.in_prefill
        self.open_routes -= charge.is_open
        worker.discharge(charge)
        breaker_end(&worker.breaker, &self.settings.breaker, charge.epoch, outcome, self.guard.now)
        self.update(worker)


cdef int notify(object hook, object subject) except -1:
    try:
        hook(subject)
    except Exception:
        logger.exception("a routing policy's hook failed on %r", subject)
    return 0
