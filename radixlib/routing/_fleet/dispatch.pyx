"""The request path, from `route()` to the selector and back, with no Python frame in between."""

import logging

cimport cython
from libc.math cimport ceil
from libc.stdint cimport uint64_t

from radixlib._core.arguments cimport brief, check_namespace
from radixlib.routing._fleet.circuit cimport OPEN
from radixlib.routing._fleet.fleet cimport Deployment, Fleet
from radixlib.routing._fleet.pool cimport Pool, Request
from radixlib.routing._fleet.route cimport Route
from radixlib.routing._fleet.worker cimport Worker, check_name, role_name

from radixlib.errors import NoWorkerError, RadixError


cdef object logger = logging.getLogger("radixlib.routing")
cdef long DEBUG = logging.DEBUG


cdef class Dispatcher:
    """The compiled half of `Router`."""

    cdef Fleet fleet

    def __init__(self, Fleet fleet not None):
        with cython.critical_section(self):
            if self.fleet is not None:
                raise RadixError("the router is already initialised")
            self.fleet = fleet

    def __reduce__(self):
        raise TypeError("a Router cannot be copied or pickled")

    @property
    def _fleet(self):
        return fleet_of(self)

    def route(self, prompt, model=None, namespace=None, routing_key=None, exclude=()):
        """Choose who takes `prompt`, a str or tokens, and charge them until the returned `Route` ends.

        `routing_key` is for the policies that keep a key on one worker. `exclude` holds URLs to pass over.
        Raises `NoWorkerError` if a pool has no eligible worker.
        """
        cdef Fleet fleet = fleet_of(self)
        cdef Route route = Route.__new__(Route)
        cdef list urls = check_urls(exclude)
        cdef uint64_t random_state
        fleet.enter_bound()
        random_state = fleet.random_state
        try:
            open_route(fleet, route, begin(fleet, prompt, model, namespace, routing_key, urls))
        except BaseException:
            fleet.random_state = random_state
            raise
        finally:
            finish(fleet, urls)
        if logs_routes():
            logger.debug("%s, %d tokens matched", repr(route), route.matched_tokens)
        return route

    def _explain(self, prompt, model, namespace, routing_key, exclude):
        cdef Fleet fleet = fleet_of(self)
        cdef list urls = check_urls(exclude), rows
        cdef Deployment deployment
        fleet.enter_bound()
        try:
            deployment = begin(fleet, prompt, model, namespace, routing_key, urls)
            rows = explain_pool(deployment.prompt_pool, fleet.request)
            if deployment.is_split:
                rows += explain_pool(deployment.decode_pool, fleet.request)
            return rows
        finally:
            finish(fleet, urls)


cdef inline bint logs_routes() except -1:
    """Whether the logger's effective level is debug. Asking the logger would cost a Python frame for each route."""
    cdef long level
    ancestor = logger
    while ancestor is not None:
        level = ancestor.level
        if level:
            return level <= DEBUG
        ancestor = ancestor.parent
    return True


cdef inline Fleet fleet_of(Dispatcher dispatcher):
    if dispatcher.fleet is None:
        raise RadixError("the router was not initialised")
    return dispatcher.fleet


cdef list check_urls(object exclude):
    if exclude is None or (type(exclude) is tuple and not <tuple>exclude):
        return None
    if isinstance(exclude, (str, bytes)) or not hasattr(exclude, "__iter__"):
        raise TypeError(f"exclude must be a collection of URLs, not {brief(exclude)}")
    return [check_name(url, "a URL in exclude") for url in exclude]


cdef Deployment begin(Fleet fleet, object prompt, object model, object namespace, object routing_key, list urls):
    """Read the request, and return the pools that serve it, each with a candidate."""
    cdef Request request = fleet.request
    if model is not None:
        request.model = check_name(model, "model", True)
    if namespace is not None:
        request.namespace = check_namespace(namespace)
    if routing_key is not None:
        if not isinstance(routing_key, str):
            raise TypeError(f"routing_key must be a str or None, not {brief(routing_key)}")
        request.routing_key = str.__str__(routing_key)
    cdef Deployment deployment = fleet.deployments.get(request.model)
    if deployment is None:
        deployment = fleet.deployments.get(None)

    request.prompt.read(prompt, deployment is not None and not runs_python(deployment))
    request.source = prompt
    request.units_per_token = 1 if request.prompt.text is None else fleet.settings.chars_per_token
    request.num_tokens = <Py_ssize_t>ceil(request.prompt.length / request.units_per_token)

    if deployment is None:
        raise NoWorkerError(
            f"no worker serves model {brief(request.model)}; the workers serve {brief(list(fleet.deployments))}"
            if fleet.deployments
            else "the router has no workers"
        )
    request.has_exclusions = bool(urls)
    if request.has_exclusions:
        set_excluded(fleet, urls, True)
    require_candidate(deployment.prompt_pool, "prefill", request)
    if deployment.is_split:
        require_candidate(deployment.decode_pool, "decode", request)
    return deployment


cdef inline void finish(Fleet fleet, list urls) noexcept:
    cdef Request request = fleet.request
    if urls:
        set_excluded(fleet, urls, False)
    request.prompt.release()
    request.source = request.model = request.namespace = request.routing_key = None
    fleet.leave()


cdef inline bint runs_python(Deployment deployment) noexcept:
    return (deployment.prompt_pool is not None and deployment.prompt_pool.selector.runs_python) or (
        deployment.decode_pool is not None and deployment.decode_pool.selector.runs_python
    )


cdef void set_excluded(Fleet fleet, list urls, bint is_excluded) noexcept:
    cdef Worker worker
    for url in urls:
        worker = fleet.workers.get(url)
        if worker is not None:
            worker.is_excluded = is_excluded
            (<Pool>worker.pool).update(worker)


cdef inline int require_candidate(Pool pool, str role, Request request) except -1:
    if pool is None:
        raise NoWorkerError(f"the {role} pool{for_model(request)} has no workers")
    pool.review()
    if not pool.candidate_count:
        raise NoWorkerError(f"the {role_name(pool.role)} pool{for_model(request)} has no eligible worker: {why(pool)}")
    return 0


cdef str for_model(Request request):
    return "" if request.model is None else f" for model {brief(request.model)}"


cdef str why(Pool pool):
    cdef dict counts = {}
    cdef Worker worker
    for worker in pool.slots:
        if worker is not None:
            reason = "with an open circuit" if worker.breaker.circuit == OPEN else "with an open circuit on trial"
            reason = "excluded" if worker.is_excluded else reason if worker.is_healthy else "unhealthy"
            counts[reason] = counts.get(reason, 0) + 1
    return ", ".join([f"{count} {reason}" for reason, count in counts.items()])


cdef inline Worker choose(Pool pool, Request request):
    pool.locate(request)
    return pool.selector.choose(pool, request)


cdef int open_route(Fleet fleet, Route route, Deployment deployment) except -1:
    cdef Request request = fleet.request
    cdef Pool prompt_pool = deployment.prompt_pool, decode_pool = deployment.decode_pool
    route.worker = choose(prompt_pool, request)
    route.decode_worker = choose(decode_pool, request) if deployment.is_split else route.worker
    prompt_pool.place(request, route.worker, &route.charge)
    if deployment.is_split:
        try:
            decode_pool.place(request, route.decode_worker, &route.decode_charge)
        except BaseException:
            prompt_pool.withdraw(route.worker, &route.charge)
            raise
        decode_pool.open(route.decode_worker, &route.decode_charge)
    prompt_pool.open(route.worker, &route.charge)
    route.fleet = fleet
    fleet.totals.load += 1 + deployment.is_split
    fleet.totals.routes += 1
    fleet.totals.input_tokens += route.charge.tokens
    fleet.totals.matched_tokens += route.charge.tokens - route.charge.uncached
    return 0


cdef list explain_pool(Pool pool, Request request):
    cdef Worker worker
    cdef list rows = []
    pool.locate(request)
    pool.selector.prepare(pool, request)
    for worker in pool.candidates():
        score = pool.selector.score(pool, request, worker)
        rows.append((score, worker.last_routed, worker.slot, worker, pool.matched(request, worker), worker.open_routes))
    rows.sort()
    return [(worker, matched, load, score) for score, _, _, worker, matched, load in rows]
