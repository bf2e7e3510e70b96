"""A router's state, and what it is told about its workers: health, limits, reports and events."""

import secrets

cimport cython
from libc.math cimport llround

from radixlib._core.arguments cimport brief, check_flag, check_number
from radixlib._core.event_types cimport check_events
from radixlib.routing._fleet.adapters cimport check_adapters
from radixlib.routing._fleet.circuit cimport BreakerRule
from radixlib.routing._fleet.worker cimport Report, check_capacity, check_max_load, check_url, role_name
from radixlib.routing._index.announced cimport read_copies


cdef int64_t MAX_REPORTED_TOKENS = 1LL << 40


@cython.final
cdef class Deployment:
    pass


cdef class PolicySource:
    def _revise(self):
        """Have the pools ask for their policies again."""
        with cython.critical_section(self):
            self.revision = object()

    cpdef Binding _binding(self, model, role, Binding current):
        raise NotImplementedError

    cpdef _worker_joined(self, model):
        raise NotImplementedError

    cpdef _worker_left(self, model):
        raise NotImplementedError


cdef class Recorder:
    cdef void started(self, Pool pool, Worker worker, Charge* charge, Request request) noexcept:
        pass

    cdef void prefilled(self, const Charge* charge, int64_t cached, double waited) noexcept:
        pass

    cdef void counted(self, const Charge* charge, int64_t prompt_tokens, int64_t cached) noexcept:
        pass

    cdef void ended(self, const Charge* charge, bint was_served, bint was_answered) noexcept:
        pass


@cython.final
cdef class Fleet(Guard):
    def __cinit__(
        self, PolicySource policies not None, clock, uint64_t seed, *, bint is_seeded, chars_per_token, report_ttl,
        breaker, count_event_copies, adapter_load_time,
    ):
        self.policies, self.clock, self.random_state, self.is_seeded = policies, clock, seed, is_seeded
        self.settings.adapter_load_time = check_number(adapter_load_time, "adapter_load_time")
        self.settings.chars_per_token = check_number(chars_per_token, "chars_per_token", 0.01, 1024)
        self.settings.report_ttl = check_number(report_ttl, "report_ttl")
        self.settings.event_copies = read_copies(count_event_copies, "count_event_copies")
        if breaker is not None:
            self.settings.breaker = BreakerRule(
                breaker.failure_threshold, breaker.success_threshold, breaker.trials, breaker.timeout
            )
        self.workers, self.by_digest, self.deployments, self.draining = {}, {}, {}, set()
        self.request, self.tag_salt = Request(), secrets.randbits(64)

    cdef int enter_bound(self) except -1:
        cdef Pool pool
        self.enter()
        try:
            with cython.critical_section(self.policies):
                revision = self.policies.revision
            if revision is not self.revision:
                for pool in self.pools():
                    pool.bind(self.policies._binding(pool.model, role_name(pool.role), pool.policy))
                self.revision = revision
        except BaseException:
            self.leave()
            raise
        return 0

    cdef list pools(self):
        cdef Deployment deployment
        return [
            pool
            for deployment in self.deployments.values()
            for pool in (deployment.prompt_pool, deployment.decode_pool)
            if pool is not None
        ]

    cdef Worker find(self, object url):
        worker = self.workers.get(url)
        if worker is None:
            raise ValueError(f"url {brief(url)} is not one of this router's workers")
        return <Worker>worker

    cdef void note_drained(self, Worker worker) noexcept:
        if not worker.open_routes:
            self.draining.discard(worker)

    def worker(self, url):
        url = check_url(url, "url")
        self.enter()
        try:
            return self.find(url)
        finally:
            self.leave()

    def list_workers(self):
        self.enter()
        try:
            return tuple(self.workers.values())
        finally:
            self.leave()

    def set_healthy(self, url, healthy):
        cdef bint is_healthy = check_flag(healthy, "healthy")
        cdef Worker worker
        url = check_url(url, "url")
        self.enter()
        try:
            worker = self.find(url)
            worker.is_healthy = is_healthy
            (<Pool>worker.pool).update(worker)
        finally:
            self.leave()

    def set_capacity(self, url, capacity):
        cdef int64_t tokens = check_capacity(capacity)
        cdef Worker worker
        url = check_url(url, "url")
        self.enter()
        try:
            worker = self.find(url)
            (<Pool>worker.pool).index.set_capacity(worker.slot, tokens)
            worker.kv_tokens = tokens
        finally:
            self.leave()

    def set_max_load(self, url, max_load):
        cdef int64_t limit = check_max_load(max_load)
        cdef Worker worker
        url = check_url(url, "url")
        self.enter()
        try:
            worker = self.find(url)
            worker.route_limit = limit
            (<Pool>worker.pool).update(worker)
        finally:
            self.leave()

    def set_adapters(self, url, names):
        cdef frozenset adapters = check_adapters(names)
        cdef Worker worker
        url = check_url(url, "url")
        self.enter()
        try:
            worker = self.find(url)
            worker.loaded_adapters = adapters
            worker.assumed_adapters.clear()
        finally:
            self.leave()

    def reset_worker(self, url):
        cdef Worker worker
        url = check_url(url, "url")
        self.enter()
        try:
            worker = self.find(url)
            (<Pool>worker.pool).reset(worker)
        finally:
            self.leave()

    @property
    def chars_per_token(self):
        return self.settings.chars_per_token

    def summary(self):
        self.catch_up()
        return f"workers={len(self.workers)} load={self.totals.load} routes={self.totals.routes}"

    def time(self):
        self.catch_up()
        return self.now

    def report_load(self, url, tokens, kv_usage):
        cdef int64_t queued = -1 if tokens is None else llround(check_number(tokens, "tokens", 0, MAX_REPORTED_TOKENS))
        cdef double usage = -1 if kv_usage is None else check_number(kv_usage, "kv_usage", 0, 1)
        cdef Worker worker
        cdef Pool pool
        url = check_url(url, "url")
        self.enter()
        try:
            worker = self.find(url)
            pool = <Pool>worker.pool
            if queued >= 0:
                worker.queued = Report(queued, self.now + self.settings.report_ttl, pool.stamp, 0, 0)
                worker.foreign_work = max(0, queued - worker.prefill_work)
            if usage >= 0:
                worker.usage = Report(usage, self.now + self.settings.report_ttl, pool.stamp, 0, 0)
            pool.update(worker)
        finally:
            self.leave()

    def apply_events(self, url, events):
        cdef list checked = check_events(events)
        cdef Worker worker
        url = check_url(url, "url")
        self.enter_bound()
        try:
            worker = self.find(url)
            (<Pool>worker.pool).apply_events(worker, checked)
        finally:
            self.leave()
