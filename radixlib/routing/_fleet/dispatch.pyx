"""The request path, from `route()` to the selector and back, with no Python frame in between."""

import logging

cimport cython
from libc.math cimport INFINITY, ceil
from libc.stdint cimport uint64_t

from radixlib._core.arguments cimport brief, check_flag, check_int, check_namespace
from radixlib.routing._fleet.adapters cimport assume_adapter, candidates_for_adapter
from radixlib.routing._fleet.choice cimport Gate, choose, choose_lone_decoder, choose_prompt_worker, is_pinned_in
from radixlib.routing._fleet.circuit cimport OPEN, breaker_admits
from radixlib.routing._fleet.fleet cimport Deployment, Fleet
from radixlib.routing._fleet.pool cimport Pool, Request
from radixlib.routing._fleet.route cimport NOT_YET, Counts, Route
from radixlib.routing._fleet.worker cimport Charge, Worker, check_name, check_url, role_name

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

    def route(
        self,
        prompt,
        model=None,
        namespace=None,
        routing_key=None,
        exclude=(),
        worker=None,
        adapter=None,
        retry_of=None,
        streamed=True,
        session_id=None,
        max_local_prefill=0,
    ):
        """Choose who takes `prompt`, a str or tokens, and charge them until the returned `Route` ends.

        `routing_key` is for the policies that keep a key on one worker. `exclude` holds workers to pass over, and
        `worker` pins the route to one, whatever its health. `adapter` prefers the workers that have it loaded, and is
        the namespace unless one is given. `retry_of` is the ended route of this request's last attempt: the workers
        at fault so far are passed over. `streamed=False` says that no first token will be reported. `session_id`
        is the one that the request has of its own, if any: see `Route.session_id`. On split pools, a decode worker
        that holds most of the prompt and lacks at most `max_local_prefill` tokens takes the request alone; with
        `math.inf`, one always does. Raises `NoWorkerError` if a pool has no eligible worker.
        """
        return make_route(
            fleet_of(self), None, prompt, model, namespace, routing_key, exclude, worker, adapter, retry_of, streamed,
            session_id, max_local_prefill,
        )

    def _route_through(
        self, Gate gate, prompt, model, namespace, routing_key, exclude, adapter, streamed, session_id,
        max_local_prefill,
    ):
        """None if the gate keeps the request back."""
        return make_route(
            fleet_of(self), gate, prompt, model, namespace, routing_key, exclude, None, adapter, None, streamed,
            session_id, max_local_prefill,
        )

    def _explain(self, prompt, model, namespace, routing_key, exclude, adapter):
        cdef Fleet fleet = fleet_of(self)
        cdef list urls = check_urls(exclude), rows
        cdef Deployment deployment = None
        fleet.enter_bound()
        try:
            deployment = begin(fleet, prompt, model, namespace, routing_key, adapter, None)
            find_candidates(fleet, deployment, urls)
            rows = explain_pool(deployment.prompt_pool, fleet.request)
            if deployment.is_split:
                rows += explain_pool(deployment.decode_pool, fleet.request)
            return rows
        finally:
            finish(fleet, deployment, urls)


cdef inline Route make_route(
    Fleet fleet, Gate gate, prompt, model, namespace, routing_key, exclude, worker, adapter, retry_of, streamed,
    session_id, max_local_prefill,
):
    cdef Route route = Route.__new__(Route)
    cdef list urls = check_urls(exclude)
    cdef Deployment deployment = None
    cdef uint64_t random_state
    cdef bint is_unstreamed = streamed is not True and not check_flag(streamed, "streamed")
    cdef double most_local = check_local_prefill(max_local_prefill)
    if worker is not None:
        worker = check_url(worker, "worker")
    if session_id is not None:
        session_id = check_session_id(session_id)
    fleet.enter_bound()
    fleet.request.session_id = session_id
    random_state = fleet.random_state
    try:
        if retry_of is not None:
            urls = follow_attempt(fleet, route, retry_of, urls)
        deployment = begin(fleet, prompt, model, namespace, routing_key, adapter, worker)
        try:
            find_candidates(fleet, deployment, urls)
        except NoWorkerError as error:
            if gate is None or not error.overloaded or deployment.prompt_pool is None:
                raise
            deployment.prompt_pool.locate(fleet.request)
            gate.note_full(deployment.prompt_pool, fleet.request)
            return None
        # On split pools, the prefill worker's own answer shows when it is done.
        route.charge.is_unstreamed = is_unstreamed and not deployment.is_split
        if not choose_workers(route, deployment, fleet.request, gate, most_local):
            return None
        open_route(fleet, route, deployment)
    except BaseException:
        fleet.random_state = random_state
        raise
    finally:
        finish(fleet, deployment, urls)
    if logs_routes():
        logger.debug("%s, %d tokens matched", repr(route), route.matched_tokens)
    return route


cdef inline double check_local_prefill(object tokens) except -1:
    return INFINITY if type(tokens) is float and tokens == INFINITY else check_int(tokens, "max_local_prefill")


cdef str check_session_id(object session_id):
    if session_id is not None and not isinstance(session_id, str):
        raise TypeError(f"session_id must be a str or None, not {brief(session_id)}")
    return str.__str__(session_id) if session_id else None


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
    return [check_url(url, "a URL in exclude") for url in exclude]


cdef list follow_attempt(Fleet fleet, Route route, object attempt, list urls):
    """Make `route` a retry of `attempt`, and return `urls` with those of the workers that were tried."""
    if not isinstance(attempt, Route):
        raise TypeError(f"retry_of must be a Route or None, not {brief(attempt)}")
    if (<Route>attempt).fleet is not fleet or (<Route>attempt).ending == NOT_YET:
        raise ValueError(f"retry_of must be an ended route of this router, not {attempt!r}")
    route.tried = (<Route>attempt).tried_so_far()
    return (urls or []) + [(<Worker>worker).url for worker in route.tried]


cdef Deployment begin(Fleet fleet, prompt, model, namespace, routing_key, adapter, str pinned):
    """Read the request, and return the pools that serve it."""
    cdef Request request = fleet.request
    if model is not None:
        request.model = check_name(model, "model", True)
    if adapter is not None:
        request.namespace = request.adapter = check_name(adapter, "adapter", True)
    if namespace is not None:
        request.namespace = check_namespace(namespace)
    if routing_key is not None:
        if not isinstance(routing_key, str):
            raise TypeError(f"routing_key must be a str or None, not {brief(routing_key)}")
        request.routing_key = str.__str__(routing_key)
    cdef Deployment deployment = fleet.deployments.get(request.model)
    if deployment is None:
        deployment = fleet.deployments.get(None)
    if pinned is not None:
        request.pinned = fleet.find(pinned)
        if request.model is not None and request.pinned.model not in (None, request.model):
            raise ValueError(f"worker {brief(pinned)} serves model {request.pinned.model!r}, not {brief(model)}")
        deployment = fleet.deployments[request.pinned.model]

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
    return deployment


cdef inline int find_candidates(Fleet fleet, Deployment deployment, list urls) except -1:
    cdef Request request = fleet.request
    request.has_exclusions = bool(urls)
    if request.has_exclusions:
        set_excluded(fleet, urls, True)
    if request.pinned is not None:
        set_pinned(request.pinned, True)
    require_candidate(deployment.prompt_pool, "prefill", request)
    if deployment.is_split:
        require_candidate(deployment.decode_pool, "decode", request)
    return 0


cdef inline void finish(Fleet fleet, Deployment deployment, list urls) noexcept:
    cdef Request request = fleet.request
    if urls:
        set_excluded(fleet, urls, False)
    if request.pinned is not None:
        set_pinned(request.pinned, False)
    if deployment is not None:
        heed_backoff(deployment.prompt_pool)
        heed_backoff(deployment.decode_pool)
    request.prompt.release()
    request.source = request.model = request.namespace = request.routing_key = request.adapter = request.pinned = None
    request.session_id = None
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


cdef void set_pinned(Worker worker, bint is_pinned) noexcept:
    worker.is_pinned = is_pinned
    (<Pool>worker.pool).update(worker)


cdef inline void heed_backoff(Pool pool) noexcept:
    if pool is not None and pool.ignores_backoff:
        pool.ignore_backoff(False)


cdef inline int require_candidate(Pool pool, str role, Request request) except -1:
    if pool is None:
        raise NoWorkerError(f"the {role} pool{for_model(request)} has no workers")
    pool.review()
    if is_pinned_in(pool, request) and not request.pinned.is_candidate:
        raise none_eligible(f"worker {request.pinned.url!r} is not eligible", [request.pinned])
    if not pool.candidate_count:
        pool.ignore_backoff(True)
    if not pool.candidate_count:
        raise none_eligible(f"the {role_name(pool.role)} pool{for_model(request)} has no eligible worker", pool.slots)
    return 0


cdef str for_model(Request request):
    return "" if request.model is None else f" for model {brief(request.model)}"


cdef object none_eligible(str what, list workers):
    cdef dict counts = {}
    for worker in workers:
        if worker is not None:
            reason = why_not(<Worker>worker)
            counts[reason] = counts.get(reason, 0) + 1
    error = NoWorkerError(f"{what}: " + ", ".join([f"{count} {reason}" for reason, count in counts.items()]))
    error.overloaded = "at max_load" in counts
    return error


cdef str why_not(Worker worker):
    if worker.is_excluded:
        return "excluded"
    if not worker.is_pinned:
        if not worker.is_healthy:
            return "unhealthy"
        if not breaker_admits(&worker.breaker, &(<Pool>worker.pool).settings.breaker):
            return "with an open circuit" if worker.breaker.circuit == OPEN else "with an open circuit on trial"
    return "at max_load"


cdef inline bint choose_workers(
    Route route, Deployment deployment, Request request, Gate gate, double most_local
) except -1:
    cdef Pool prompt_pool = deployment.prompt_pool, decode_pool = deployment.decode_pool
    prompt_pool.locate(request)
    if deployment.is_split and most_local and not is_pinned_in(prompt_pool, request):
        route.worker = route.decode_worker = choose_lone_decoder(decode_pool, request, most_local)
        if route.worker is not None:
            return True
    route.worker = choose_prompt_worker(prompt_pool, request) if gate is None else gate.admit(prompt_pool, request)
    route.decode_worker = route.worker
    if route.worker is not None and deployment.is_split:
        decode_pool.locate(request)
        route.decode_worker = choose(decode_pool, request)
    return route.worker is not None


cdef int open_route(Fleet fleet, Route route, Deployment deployment) except -1:
    cdef Request request = fleet.request
    cdef Pool prompt_pool = <Pool>route.worker.pool, decode_pool = deployment.decode_pool
    cdef bint is_split = route.decode_worker is not route.worker
    prompt_pool.place(request, route.worker, &route.charge)
    if is_split:
        try:
            decode_pool.place(request, route.decode_worker, &route.decode_charge)
        except BaseException:
            prompt_pool.withdraw(route.worker, &route.charge)
            raise
        decode_pool.open(route.decode_worker, &route.decode_charge)
        count_route(route.decode_worker, &route.decode_charge)
    route.predicted = predict(prompt_pool, request, route.worker, &route.charge)
    route.counts = Counts(-1, -1)
    route.text_length = 0 if request.prompt.text is None else request.prompt.length
    prompt_pool.tag(request, route.worker, &route.charge, fleet.tag_salt + fleet.totals.routes)
    route.session_id = request.session_id if route.charge.tag else None
    prompt_pool.open(route.worker, &route.charge)
    count_route(route.worker, &route.charge)
    route.fleet = fleet
    if fleet.recorder is not None:
        fleet.recorder.started(prompt_pool, route.worker, &route.charge, request)
        if is_split:
            fleet.recorder.started(decode_pool, route.decode_worker, &route.decode_charge, request)
    fleet.totals.load += 1 + is_split
    fleet.totals.routes += 1
    fleet.totals.input_tokens += route.charge.tokens
    fleet.totals.matched_tokens += route.charge.tokens - route.charge.uncached
    if request.adapter is not None:
        if assume_adapter(route.worker, request.adapter):
            route.new_adapter = request.adapter
        assume_adapter(route.decode_worker, request.adapter)
    return 0


cdef inline double predict(Pool pool, Request request, Worker worker, const Charge* charge) except -2:
    if not pool.selector.estimates:
        return -1
    cdef double effort = pool.forecast.effort_of(charge.tokens, charge.uncached)
    cdef double delay = pool.forecast.wait(worker, pool.guard.now) + pool.forecast.seconds_for(worker, effort)
    if request.adapter is not None and not worker.has_adapter(request.adapter):
        delay += pool.settings.adapter_load_time
    return delay


cdef inline void count_route(Worker worker, const Charge* charge) noexcept:
    worker.traffic.routes += 1
    worker.traffic.input_tokens += charge.tokens
    worker.traffic.matched_tokens += charge.tokens - charge.uncached


cdef list explain_pool(Pool pool, Request request):
    cdef Worker worker
    cdef list rows = []
    pool.locate(request)
    cdef list preferred = None if request.adapter is None else candidates_for_adapter(pool, request)
    pool.selector.prepare(pool, request)
    for worker in preferred or pool.candidates():
        score = pool.selector.score(pool, request, worker)
        rows.append((score, worker.last_routed, worker.slot, worker, pool.matched(request, worker), worker.open_routes))
    rows.sort()
    return [(worker, matched, load, score) for score, _, _, worker, matched, load in rows]
