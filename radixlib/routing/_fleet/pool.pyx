"""A pool: who can take a request, who holds its prefix, and what each route costs its worker."""

import logging

cimport cython
from libc.math cimport INFINITY, ceil
from libc.stdint cimport INT64_MAX

from radixlib._core.event_types cimport AllBlocksCleared, BlockRemoved
from radixlib.routing._fleet.circuit cimport OPEN, breaker_admits, breaker_begin, breaker_end, breaker_wake
from radixlib.routing._fleet.worker cimport PREFILL
from radixlib.routing._index.announced cimport ON_GPU


# The tokens or characters that an index keeps for all workers of unknown capacity together.
cdef int64_t DEFAULT_MAX_SIZE = 1 << 26
# A fork in the index fades over this many routes for each worker.
cdef double FORK_MEMORY = 64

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
        self.matches = Matches()
        self.next_review = INFINITY

    cdef int bind(self, Binding policy) except -1:
        """Use `policy` from now on. An index with the right block size is kept."""
        if policy is self.policy:
            return 0
        cdef Selector selector = policy.selector
        cdef SentIndex index = self.index
        cdef Worker worker
        if selector.block_size == 0:
            index = None
        elif index is None or selector.block_size != self.selector.block_size:
            index = SentIndex(selector.block_size, self.settings.chars_per_token)
        for worker in self.slots:
            if worker is not None:
                if index is not None and index is not self.index:
                    index.add_holder(worker.slot, worker.kv_tokens)
                selector.add(self, worker)
                policy.on_worker_added(worker)
        self.policy, self.selector, self.index = policy, selector, index
        fit_index(self)
        for worker in self.slots:
            if worker is not None:
                self.update(worker)
        return 0

    cdef int add(self, Worker worker) except -1:
        if not self.vacant:
            self.matches.reserve(len(self.slots) + 1)
            self.slots.append(None)
            self.vacant.append(len(self.slots) - 1)
        worker.slot = self.vacant[len(self.vacant) - 1]
        if self.index is not None:
            self.index.add_holder(worker.slot, worker.kv_tokens)
        self.selector.add(self, worker)
        worker.pool = self
        try:
            self.policy.on_worker_added(worker)
        except BaseException:
            worker.pool = None
            self.selector.remove(self, worker)
            raise
        self.slots[self.vacant.pop()] = worker
        self.size += 1
        self.kv_tokens += worker.kv_tokens
        fit_index(self)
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
        self.kv_tokens -= worker.kv_tokens
        self.open_routes -= worker.open_routes
        self.prefills -= worker.prefills
        if self.index is not None:
            self.index.clear_holder(worker.slot)
        if self.announced is not None:
            self.announced.remove_worker(worker.slot)
        fit_index(self)
        return 0

    cdef int apply_events(self, Worker worker, list events) except -1:
        if self.announced is None:
            self.announced = AnnouncedIndex(self.settings.count_event_copies)
        self.announced.apply(worker.slot, events)
        if self.index is None:
            return 0
        for event in events:
            if type(event) is AllBlocksCleared:
                self.index.clear_holder(worker.slot)
            elif type(event) is BlockRemoved:
                # What was sent is taken on trust until the engine removes something. By then it has announced every
                # prompt that it has finished, and only its own word counts for those.
                self.index.holdings.holders[worker.slot].trusted_from = (
                    worker.first_prefill.stamp if worker.first_prefill != NULL else self.stamp + 1
                )
        if self.announced.misses_blocks_of(worker.slot):
            # Its events miss too many blocks, so keep matching on what we sent it.
            self.index.holdings.holders[worker.slot].trusted_from = 0
        return 0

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
        if self.index is None:
            return 0
        cdef Prompt prompt = request.prompt
        self.index.locate(prompt, request.model if self.model is None else None, request.namespace)
        if request.namespace is not None and self.announced is not None and not self.announced.has_namespaces:
            self.index.trusts_all = True  # the engines are not told of namespaces, or are too old to announce them
        self.has_announced = (
            self.announced is not None
            and prompt.text is None
            and self.announced.match(request.namespace, prompt.ids.data, prompt.length, ON_GPU) > 0
        )
        return 0

    cdef int64_t matched(self, Request request, Worker worker) noexcept:
        if self.index is None:
            return 0
        cdef int64_t length = self.index.matched(worker.slot)
        if self.has_announced:
            length = max(length, <int64_t>self.announced.length_of(worker.slot))
        return request.to_tokens(length)

    cdef void collect(self) noexcept:
        cdef Py_ssize_t i
        self.matches.clear()
        if self.index is None:
            return
        self.index.collect(self.matches)
        if self.has_announced:
            for i in range(self.announced.matches.count):
                slot = self.announced.matches.found[i]
                self.matches.note(slot, self.announced.matches.lengths[slot])

    cdef int place(self, Request request, Worker worker, Charge* charge) except -1:
        charge.tokens, charge.uncached = request.num_tokens, request.num_tokens - self.matched(request, worker)
        charge.started, charge.stamp = self.guard.now, self.stamp + 1
        if self.index is not None:
            charge.depth_before = self.index.insert(worker.slot, charge.stamp)
        self.stamp += 1
        try:
            self.selector.routed(self, request, worker)
        except BaseException:
            self.withdraw(worker, charge)
            raise
        return 0

    cdef void withdraw(self, Worker worker, const Charge* charge) noexcept:
        if self.index is not None:
            self.index.withdraw(worker.slot, charge.stamp, charge.depth_before)

    cdef void open(self, Worker worker, Charge* charge) noexcept:
        if self.index is not None:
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


cdef void fit_index(Pool pool) noexcept:
    if pool.index is None:
        return
    cdef double room = DEFAULT_MAX_SIZE + ceil(pool.kv_tokens * max(1.0, pool.settings.chars_per_token))
    pool.index.max_size = pool.selector.max_size if pool.selector.max_size >= 0 else <int64_t>min(room, INT64_MAX // 2)
    pool.index.fork_memory = FORK_MEMORY * max(1, pool.size)
    pool.index.trim_all()


cdef int notify(object hook, object subject) except -1:
    try:
        hook(subject)
    except Exception:
        logger.exception("a routing policy's hook failed on %r", subject)
    return 0
