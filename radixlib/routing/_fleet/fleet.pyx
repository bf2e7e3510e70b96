"""A router's workers: joining, leaving, health, reports and events, and the pools that they form."""

cimport cython
from libc.math cimport llround
from libc.stdint cimport uint64_t

from radixlib._core.arguments cimport brief, check_flag, check_number
from radixlib._core.event_types cimport check_events
from radixlib.routing._fleet.adapters cimport check_adapters
from radixlib.routing._fleet.circuit cimport HALF_OPEN, OPEN, BreakerRule
from radixlib.routing._fleet.pool cimport notify
from radixlib.routing._fleet.worker cimport (
    DECODE,
    REGULAR,
    Report,
    check_capacity,
    check_max_load,
    check_url,
    new_worker,
    role_name,
)
from radixlib.routing._index.announced cimport read_copies
from radixlib.routing._index.holdings cimport MAX_WORKERS
from radixlib.routing._index.pool_index cimport PoolIndex

from radixlib.errors import RadixError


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
    cdef void started(self, Pool pool, Worker worker, Charge* charge) noexcept:
        pass

    cdef void prefilled(self, const Charge* charge, int64_t cached, double waited) noexcept:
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
        self.request = Request()

    cdef int enter_bound(self) except -1:
        cdef Pool pool
        self.enter()
        try:
            with cython.critical_section(self.policies):
                revision = self.policies.revision
            if revision is not self.revision:
                for pool in pools_of(self):
                    pool.bind(self.policies._binding(pool.model, role_name(pool.role), pool.policy))
                self.revision = revision
        except BaseException:
            self.leave()
            raise
        return 0

    cdef Worker find(self, object url):
        worker = self.workers.get(url)
        if worker is None:
            raise ValueError(f"url {brief(url)} is not one of this router's workers")
        return <Worker>worker

    cdef void note_drained(self, Worker worker) noexcept:
        if not worker.open_routes:
            self.draining.discard(worker)

    def add_worker(self, url, role, model, capacity, bootstrap_port, metadata, max_load):
        cdef Worker worker = new_worker(self, check_url(url, "url"), role, model, capacity, bootstrap_port, metadata)
        cdef Worker replaced
        worker.route_limit = check_max_load(max_load)
        self.enter_bound()
        try:
            replaced = self.workers.get(worker.url)
            if replaced is None and len(self.workers) >= MAX_WORKERS:
                raise ValueError(f"url {brief(url)} is one more than the limit of {MAX_WORKERS:,} workers")
            join(self, worker, replaced)
        finally:
            self.leave()
        return worker

    def remove_worker(self, url):
        url = check_url(url, "url")
        self.enter()
        try:
            worker = self.find(url)
            pool = retire(self, worker)
            del self.workers[url]
            self.by_digest.pop((<Worker>worker).digest, None)
            # Python code can be interrupted, so it runs only once the fleet is whole again.
            self.policies._worker_left(worker.model)
            notify(pool.policy.on_worker_removed, worker)
        finally:
            self.leave()
        return worker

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

    def held_and_unused(self, url, double before, int64_t wanted):
        cdef Worker worker
        url = check_url(url, "url")
        self.enter_bound()
        try:
            worker = self.workers.get(url)
            if worker is None:
                return 0, 0
            return (<Pool>worker.pool).index.held_and_unused(worker.slot, before, wanted)
        finally:
            self.leave()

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

    def stats(self):
        cdef Py_ssize_t healthy = 0, available = 0, open_circuits = 0, half_open_circuits = 0
        cdef Py_ssize_t[3] by_role = [0, 0, 0]
        cdef int64_t pending_tokens = 0, index_size = 0
        cdef Worker worker
        cdef Pool pool
        self.enter_bound()
        try:
            for pool in pools_of(self):
                pool.review()
                by_role[<int>pool.role] += pool.size
                available += count_available(pool)
                index_size += pool.index.size()
            for worker in self.workers.values():
                healthy += worker.is_healthy
                open_circuits += worker.breaker.circuit == OPEN
                half_open_circuits += worker.breaker.circuit == HALF_OPEN
                pending_tokens += worker.prefill_work
            for worker in self.draining:
                pending_tokens += worker.prefill_work
            return dict(
                self.totals,
                workers=len(self.workers),
                regular_workers=by_role[0],
                prefill_workers=by_role[1],
                decode_workers=by_role[2],
                healthy_workers=healthy,
                available_workers=available,
                draining_workers=len(self.draining),
                open_circuits=open_circuits,
                half_open_circuits=half_open_circuits,
                models=len(self.deployments),
                pending_tokens=pending_tokens,
                index_size=index_size,
            )
        finally:
            self.leave()

    def worker_stats(self):
        cdef Worker worker
        self.enter_bound()
        try:
            return [
                dict(
                    worker.traffic,
                    worker=worker,
                    state=worker.state_now(),
                    load=worker.open_routes,
                    pending_tokens=worker.prefill_work,
                    speed=(<Pool>worker.pool).forecast.speed_of(worker),
                    expected_wait=(<Pool>worker.pool).forecast.wait(worker, self.now),
                )
                for worker in self.workers.values()
            ]
        finally:
            self.leave()

    def check(self):
        cdef int64_t load = 0
        cdef Worker worker
        cdef Pool pool
        self.enter()
        try:
            for pool in pools_of(self):
                check_pool(pool)
                load += pool.open_routes
            for worker in self.draining:
                load += worker.open_routes
            if load != self.totals.load:
                raise RadixError(f"the router counts a load of {self.totals.load}, but its workers have {load}")
        finally:
            self.leave()


cdef list pools_of(Fleet fleet):
    cdef Deployment deployment
    return [
        pool
        for deployment in fleet.deployments.values()
        for pool in (deployment.prompt_pool, deployment.decode_pool)
        if pool is not None
    ]


cdef Py_ssize_t count_available(Pool pool) noexcept:
    cdef Py_ssize_t count = pool.candidate_count
    if not count:
        pool.ignore_backoff(True)
        count = pool.candidate_count
        pool.ignore_backoff(False)
    return count


cdef int join(Fleet fleet, Worker worker, Worker replaced) except -1:
    cdef Deployment deployment = fleet.deployments.get(worker.model)
    cdef bint is_split = worker.kind != REGULAR
    if deployment is not None and deployment.is_split != is_split:
        if replaced is None or replaced.model != worker.model or size_of(deployment) > 1:
            raise ValueError(
                f"role {role_name(worker.kind)!r} does not fit model {worker.model!r}, whose workers are "
                f"{'split into prefill and decode' if deployment.is_split else 'regular'}"
            )
        deployment = None
    if deployment is None:
        deployment = Deployment()
        deployment.is_split = is_split
    cdef Pool pool = deployment.decode_pool if worker.kind == DECODE else deployment.prompt_pool
    if pool is None:
        pool = Pool()
        pool.guard, pool.settings, pool.role, pool.model = fleet, fleet.settings, worker.kind, worker.model
        pool.index = PoolIndex(fleet.settings.chars_per_token, fleet.settings.event_copies)
        pool.bind(fleet.policies._binding(worker.model, role_name(worker.kind), None))
    if replaced is None:
        pool.add(worker)
    else:
        replace(fleet, replaced, pool, worker)
    if worker.kind == DECODE:
        deployment.decode_pool = pool
    else:
        deployment.prompt_pool = pool
    fleet.deployments[worker.model] = deployment
    fleet.workers[worker.url] = fleet.by_digest[worker.digest] = worker
    fleet.policies._worker_joined(worker.model)
    if replaced is not None:
        fleet.policies._worker_left(replaced.model)
    return 0


cdef int replace(Fleet fleet, Worker old, Pool pool, Worker worker) except -1:
    """The newcomer joins before the old worker leaves, so that a refusal changes nothing.

    Policies hear of the two in the other order, since one that keeps its state by URL would forget the newcomer.
    """
    cdef Binding policy = (<Pool>old.pool).policy
    notify(policy.on_worker_removed, old)
    try:
        pool.add(worker)
        retire(fleet, old)
    except BaseException:
        if worker.pool is not None:
            pool.remove(worker)
            notify(pool.policy.on_worker_removed, worker)
        notify(policy.on_worker_added, old)
        raise
    return 0


cdef Pool retire(Fleet fleet, Worker worker):
    """Take a worker out of its pool, which is returned."""
    cdef Pool pool = <Pool>worker.pool
    cdef Deployment deployment = fleet.deployments[worker.model]
    pool.remove(worker)
    if worker.open_routes:
        fleet.draining.add(worker)
    if not pool.size:
        if deployment.prompt_pool is pool:
            deployment.prompt_pool = None
        elif deployment.decode_pool is pool:
            deployment.decode_pool = None
        if not size_of(deployment):
            del fleet.deployments[worker.model]
    return pool


cdef Py_ssize_t size_of(Deployment deployment) noexcept:
    cdef Py_ssize_t size = deployment.prompt_pool.size if deployment.prompt_pool is not None else 0
    return size + (deployment.decode_pool.size if deployment.decode_pool is not None else 0)


cdef int check_pool(Pool pool) except -1:
    cdef int64_t size = 0, candidates = 0, open_routes = 0, prefills = 0
    cdef Worker worker
    for worker in pool.slots:
        if worker is not None:
            size += 1
            candidates += worker.is_candidate
            open_routes += worker.open_routes
            prefills += worker.prefills
            check_prefills(worker)
    if (size, candidates, open_routes, prefills) != (pool.size, pool.candidate_count, pool.open_routes, pool.prefills):
        raise RadixError(f"the {role_name(pool.role)} pool of model {pool.model!r} miscounts its workers or routes")
    return pool.index.check()


cdef int check_prefills(Worker worker) except -1:
    cdef const Charge* charge = worker.first_prefill
    cdef int64_t count = 0, work = 0, awaited_work = 0
    cdef bint is_awaited = False
    while charge != NULL:
        is_awaited |= charge == worker.awaited
        count += 1
        work += charge.uncached
        awaited_work += charge.uncached if is_awaited else 0
        charge = charge.newer
    if (count, work, awaited_work) != (worker.prefills, worker.prefill_work, worker.awaited_work):
        raise RadixError(f"worker {worker.url!r} miscounts its prefills")
    return 0
