"""Workers joining and leaving a fleet, and the pools that they form."""

from radixlib._core.arguments cimport brief
from radixlib.routing._fleet.fleet cimport Deployment, Fleet
from radixlib.routing._fleet.pool cimport Binding, Pool, notify
from radixlib.routing._fleet.worker cimport DECODE, REGULAR, Worker, check_max_load, check_url, new_worker, role_name
from radixlib.routing._index.holdings cimport MAX_WORKERS
from radixlib.routing._index.pool_index cimport PoolIndex


def add_worker(Fleet fleet not None, url, role, model, capacity, bootstrap_port, metadata, max_load):
    cdef Worker worker = new_worker(fleet, check_url(url, "url"), role, model, capacity, bootstrap_port, metadata)
    cdef Worker replaced
    worker.route_limit = check_max_load(max_load)
    fleet.enter_bound()
    try:
        replaced = fleet.workers.get(worker.url)
        if replaced is None and len(fleet.workers) >= MAX_WORKERS:
            raise ValueError(f"url {brief(url)} is one more than the limit of {MAX_WORKERS:,} workers")
        join(fleet, worker, replaced)
    finally:
        fleet.leave()
    return worker


def remove_worker(Fleet fleet not None, url):
    url = check_url(url, "url")
    fleet.enter()
    try:
        worker = fleet.find(url)
        pool = retire(fleet, worker)
        del fleet.workers[url]
        fleet.by_digest.pop((<Worker>worker).digest, None)
        # Python code can be interrupted, so it runs only once the fleet is whole again.
        fleet.policies._worker_left(worker.model)
        notify(pool.policy.on_worker_removed, worker)
    finally:
        fleet.leave()
    return worker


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
        pool.index.seals_openings = fleet.recorder is not None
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
