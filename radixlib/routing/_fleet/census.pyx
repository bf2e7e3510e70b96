"""Counting a fleet's workers and routes: for its statistics, and to check its running totals."""

from libc.stdint cimport int64_t

from radixlib.routing._fleet.circuit cimport HALF_OPEN, OPEN
from radixlib.routing._fleet.fleet cimport Fleet
from radixlib.routing._fleet.pool cimport Pool
from radixlib.routing._fleet.worker cimport Charge, Worker, role_name

from operator import attrgetter

from radixlib.errors import RadixError


def stats(Fleet fleet not None):
    cdef Py_ssize_t healthy = 0, available = 0, open_circuits = 0, half_open_circuits = 0
    cdef Py_ssize_t[3] by_role = [0, 0, 0]
    cdef int64_t pending_tokens = 0, index_size = 0
    cdef Worker worker
    cdef Pool pool
    fleet.enter_bound()
    try:
        for pool in fleet.pools():
            pool.review()
            by_role[<int>pool.role] += pool.size
            available += count_available(pool)
            index_size += pool.index.size()
        for worker in fleet.workers.values():
            healthy += worker.is_healthy
            open_circuits += worker.breaker.circuit == OPEN
            half_open_circuits += worker.breaker.circuit == HALF_OPEN
            pending_tokens += worker.prefill_work
        for worker in fleet.draining:
            pending_tokens += worker.prefill_work
        return dict(
            fleet.totals,
            workers=len(fleet.workers),
            regular_workers=by_role[0],
            prefill_workers=by_role[1],
            decode_workers=by_role[2],
            healthy_workers=healthy,
            available_workers=available,
            draining_workers=len(fleet.draining),
            open_circuits=open_circuits,
            half_open_circuits=half_open_circuits,
            models=len(fleet.deployments),
            pending_tokens=pending_tokens,
            index_size=index_size,
        )
    finally:
        fleet.leave()


def worker_stats(Fleet fleet not None):
    cdef Worker worker
    fleet.enter_bound()
    try:
        return [
            dict(
                worker.traffic,
                worker=worker,
                state=worker.state_now(),
                load=worker.open_routes,
                pending_tokens=worker.prefill_work,
                **pool_figures(worker, fleet.now),
            )
            for worker in [*fleet.workers.values(), *sorted(fleet.draining, key=attrgetter("url"))]
        ]
    finally:
        fleet.leave()


def check(Fleet fleet not None):
    cdef int64_t load = 0
    cdef Worker worker
    cdef Pool pool
    fleet.enter()
    try:
        for pool in fleet.pools():
            check_pool(pool)
            load += pool.open_routes
        for worker in fleet.draining:
            load += worker.open_routes
        if load != fleet.totals.load:
            raise RadixError(f"the router counts a load of {fleet.totals.load}, but its workers have {load}")
    finally:
        fleet.leave()


cdef dict pool_figures(Worker worker, double now):
    if worker.pool is None:  # it is draining
        return dict(speed=0.0, expected_wait=0.0, linked_routes=0)
    cdef Pool pool = <Pool>worker.pool
    linked = 0 if pool.index.tagged is None else pool.index.tagged.followed.get(worker.slot, 0)
    wait = pool.forecast.wait(worker, now)
    return dict(speed=pool.forecast.speed_of(worker), expected_wait=wait, linked_routes=linked)


cdef Py_ssize_t count_available(Pool pool) noexcept:
    cdef Py_ssize_t count = pool.candidate_count
    if not count:
        pool.ignore_backoff(True)
        count = pool.candidate_count
        pool.ignore_backoff(False)
    return count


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
    cdef int64_t count = 0, work = 0, effort = 0, awaited = 0
    cdef bint is_awaited = False
    while charge != NULL:
        is_awaited |= charge == worker.awaited
        count += 1
        work += charge.uncached
        effort += charge.effort
        awaited += charge.effort if is_awaited and not charge.is_unstreamed else 0
        charge = charge.newer
    counted = worker.prefills, worker.prefill_work, worker.prefill_effort, worker.awaited_effort
    if (count, work, effort, awaited) != counted:
        raise RadixError(f"worker {worker.url!r} miscounts its prefills")
    return 0
