"""A route: the lease on a worker's time that one request holds."""

cimport cython

from radixlib._core.arguments cimport brief, check_int, check_number
from radixlib.routing._fleet.circuit cimport FAILED, SUCCEEDED, UNKNOWN, Outcome, breaker_judge
from radixlib.routing._fleet.pool cimport Pool, notify
from radixlib.routing._fleet.worker cimport DECODE


cdef Counts NO_COUNTS = Counts(-1, -1)
cdef int64_t MAX_COUNT = 1 << 30


@cython.final
cdef class Route(Deferred):
    """One request's claim on `worker`, which reads the prompt, and on `decode_worker`, which writes the answer.

    The two are the same worker unless the pools are split. Use it in a `with` block, or end it with `release`, `fail`,
    `suspect`, `busy` or `cancel`: the first of them counts, and the rest do nothing. A route that is dropped gives
    its load back too.

    Send `session_id` to `worker`, so that its KV events tell which blocks this text became. It is None
    unless the prompt is a text of at least a block, and the worker's events are followed.
    """

    def __init__(self):
        raise TypeError("a Route comes from Router.route")

    def __reduce__(self):
        raise TypeError("a Route cannot be copied or pickled")

    def __repr__(self):
        if self.fleet is None:
            return "<Route to nowhere>"
        onward = "" if self.decode_worker is self.worker else f" then {self.decode_worker.url!r}"
        return f"<Route of {self.charge.tokens} tokens to {self.worker.url!r}{onward}, {self.state}>"

    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback, /):
        end(self, RELEASED if kind is None else ABANDONED)

    def __del__(self):
        if claim(self, ABANDONED, None, NO_COUNTS, 0):
            self.fleet.defer(self)

    @property
    def num_tokens(self):
        """The prompt's length in tokens; an estimate for text."""
        return self.charge.tokens

    @property
    def matched_tokens(self):
        """How many of them the router expected `worker` to have cached."""
        return self.charge.tokens - self.charge.uncached

    @property
    def expected_delay(self):
        """The seconds from `route()` to the first token, as predicted then. None if the policy has no estimate."""
        return self.predicted if self.fleet is not None and self.predicted >= 0 else None

    @property
    def delay(self):
        """The seconds from `route()` to `first_token()`, or None before that."""
        return self.waited if self.has_first_token else None

    @property
    def cached_tokens(self):
        """The engine's own count of cached tokens, as `first_token` or `release` gave it, or None."""
        return self.counts.cached if self.fleet is not None and self.counts.cached >= 0 else None

    @property
    def state(self):
        """"open", "released", "failed", "suspected", "cancelled" (also by `busy`) or "abandoned".

        A route is abandoned if it was dropped, or its `with` block was left by an exception.
        """
        return ("open", "released", "failed", "cancelled", "abandoned", "suspected", "cancelled")[<int>self.ending]

    def first_token(self, cached_tokens=None, *, prompt_tokens=None):
        """The prefill is done. The arguments are the engine's own counts, if known. Only the first call counts.

        From `prompt_tokens`, the router learns how many characters make a token.
        """
        cdef Counts counts = check_counts(cached_tokens, prompt_tokens)
        if self.fleet is None or self.ending != NOT_YET or self.has_first_token:
            return
        self.fleet.enter()
        try:
            if self.charge.in_prefill:
                self.has_first_token, self.waited = True, self.fleet.now - self.charge.started
                end_prefill(self, counts)
        finally:
            self.fleet.leave()

    def release(self, cached_tokens=None, *, prompt_tokens=None):
        """The request was answered. The arguments are for engines that give their counts only at the end."""
        end(self, RELEASED, None, check_counts(cached_tokens, prompt_tokens))

    def fail(self, worker=None):
        """Blame `worker` (a worker of this route or its URL; by default `self.worker`), and release.

        Before the first token, this also takes back what the route added to the index.
        """
        end(self, BLAMED, own_worker(self, worker))

    def suspect(self, worker=None):
        """Like `fail`, for an error that may be the request's own fault.

        The worker is blamed only if a route made with `retry_of=self`, or a retry of that one, is answered.
        """
        end(self, SUSPECTED, own_worker(self, worker))

    def busy(self, retry_after=None, worker=None):
        """The worker said "not now". This ends the route as `cancel` does, and the worker is passed over for a while.

        The pause grows while it keeps refusing, and is at least `retry_after` seconds, of which a minute is honoured.
        `worker` is as for `fail`.
        """
        cdef double seconds = 0 if retry_after is None else check_number(retry_after, "retry_after")
        end(self, REFUSED, own_worker(self, worker), NO_COUNTS, seconds)

    def cancel(self):
        """The request was never sent: release, blame nobody, and take back what the route added to the index."""
        end(self, CANCELLED)

    cdef dict tried_so_far(self):
        cdef Worker worker = self.worker if self.blamed is None else self.blamed
        cdef dict tried = {} if self.tried is None else dict(self.tried)
        cdef int64_t epoch = self.charge.epoch if worker is self.worker else self.decode_charge.epoch
        tried[worker] = epoch if self.ending == SUSPECTED else None
        return tried

    cdef int run(self) except -1:
        cdef bint is_split = self.decode_worker is not self.worker
        cdef Counts counts = self.counts_at_end
        # An engine that reports its hits leaves the count out when it is 0.
        if counts.cached < 0 <= counts.prompt and self.worker.traffic.reported_input_tokens:
            counts.cached = 0
        take_counts(self, counts)
        close(self, self.worker, &self.charge)
        if is_split:
            close(self, self.decode_worker, &self.decode_charge)
        if self.ending == BLAMED:
            count_failure(self, self.blamed)
        elif self.ending == REFUSED:
            self.blamed.traffic.refusals += 1
        elif self.ending == RELEASED and self.tried is not None:
            blame_suspects(self)
        if self.new_adapter is not None and was_not_served(self):
            self.worker.assumed_adapters.pop(self.new_adapter, None)
            self.decode_worker.assumed_adapters.pop(self.new_adapter, None)
        tell_policy(self, self.worker)
        if is_split:
            tell_policy(self, self.decode_worker)
        return 0


cdef inline Counts check_counts(object cached_tokens, object prompt_tokens) except *:
    cdef int64_t cached = -1 if cached_tokens is None else check_int(cached_tokens, "cached_tokens")
    cdef int64_t prompt = 0 if prompt_tokens is None else check_int(prompt_tokens, "prompt_tokens")
    return Counts(min(cached, MAX_COUNT), min(prompt, MAX_COUNT) or -1)


cdef Worker own_worker(Route route, object worker):
    if worker is None or route.fleet is None:
        return route.worker
    if not isinstance(worker, (str, Worker)):
        raise TypeError(f"worker must be a Worker, a URL or None, not {brief(worker)}")
    for own in (route.worker, route.decode_worker):
        if worker is own or (isinstance(worker, str) and worker == (<Worker>own).url):
            return <Worker>own
    raise ValueError(f"worker must be one of this route's workers, not {brief(worker)}")


cdef inline bint claim(Route route, Ending ending, Worker blamed, Counts counts, double retry_after) noexcept:
    cdef bint is_first
    with cython.critical_section(route):
        is_first = route.ending == NOT_YET and route.fleet is not None
        if is_first:
            route.ending, route.blamed, route.counts_at_end, route.retry_after = ending, blamed, counts, retry_after
    return is_first


cdef inline int end(
    Route route, Ending ending, Worker blamed=None, Counts counts=NO_COUNTS, double retry_after=0
) except -1:
    """Ending never waits for the mutex: the collector may close a generator's `with` block inside any other call."""
    if claim(route, ending, blamed, counts, retry_after):
        route.fleet.defer(route)
        if not route.fleet.mutex.owner:
            route.fleet.enter()
            route.fleet.leave()
    return 0


cdef int end_prefill(Route route, Counts counts) except -1:
    cdef Worker worker = route.worker
    cdef Pool pool = <Pool>worker.pool
    take_counts(route, counts)
    cdef int64_t cached = route.counts.cached  # in the router's own count of the prompt's tokens
    if cached > 0 and route.counts.prompt > 0:
        cached = cached * route.charge.tokens // route.counts.prompt
    if route.fleet.recorder is not None:
        route.fleet.recorder.prefilled(&route.charge, cached, route.waited)
    if pool is not None:
        pool.first_token(worker, &route.charge, cached)
    elif worker is route.decode_worker:
        worker.end_prefill(&route.charge)
    else:
        worker.discharge(&route.charge)
        route.fleet.note_drained(worker)
    route.fleet.totals.load -= not route.charge.is_open
    if route.tried is not None:
        blame_suspects(route)
    if pool is not None and pool.policy.on_first_token is not None:
        notify(pool.policy.on_first_token, route)
    return 0


cdef inline bint was_not_served(Route route) noexcept:
    return route.ending != RELEASED and route.ending != ABANDONED and not route.has_first_token


cdef void close(Route route, Worker worker, Charge* charge) noexcept:
    cdef Pool pool = <Pool>worker.pool
    cdef bint is_named = worker is route.blamed
    cdef Outcome outcome = UNKNOWN
    route.fleet.totals.load -= charge.is_open
    if route.fleet.recorder is not None:
        route.fleet.recorder.ended(charge, not was_not_served(route), route.ending == RELEASED)
    if pool is None:
        worker.discharge(charge)
        route.fleet.note_drained(worker)
        return
    if was_not_served(route):
        pool.withdraw(worker, charge)
        worker.refund(charge)
    if route.ending == RELEASED:
        outcome = SUCCEEDED
        if charge.in_prefill or worker.kind == DECODE:
            pool.answered(worker, charge)
    elif route.ending == REFUSED:
        if is_named:
            pool.refused(worker, charge, route.retry_after)
    elif route.ending == BLAMED:
        outcome = FAILED if is_named else UNKNOWN
        if is_named and charge.in_prefill and pool.settings.breaker.failure_threshold:
            pool.unanswered(worker, charge, True)  # quick failures are the breaker's business
    elif charge.in_prefill and (is_named or route.blamed is None):
        pool.unanswered(worker, charge, route.ending == CANCELLED)
        if route.ending == ABANDONED and charge.started >= worker.answered_at:
            worker.give_ups = 1 + worker.give_ups * (worker.given_up_tokens == charge.tokens)
            worker.given_up_tokens = charge.tokens
    pool.close(worker, charge, outcome)


cdef inline void take_counts(Route route, Counts counts) noexcept:
    """Of each, the first that is given counts."""
    cdef Pool pool = <Pool>route.worker.pool
    cdef bint has_prompt = route.counts.prompt < 0 < counts.prompt
    cdef bint has_cached = route.counts.cached < 0 <= counts.cached
    if has_prompt:
        route.counts.prompt = counts.prompt
        if pool is not None and route.text_length:
            pool.index.count_text(route.text_length, counts.prompt)
    cdef int64_t tokens = route.charge.tokens if route.counts.prompt < 0 else route.counts.prompt
    cdef int64_t predicted = route.charge.tokens - route.charge.uncached
    if has_cached:
        route.counts.cached = min(counts.cached, tokens)
        route.worker.traffic.cached_tokens += route.counts.cached
        route.worker.traffic.reported_input_tokens += tokens
        route.worker.traffic.reported_matched_tokens += min(predicted, tokens)
        route.worker.traffic.mispredicted_tokens += abs(predicted - route.counts.cached)
    if (has_prompt or has_cached) and route.charge.tag and pool is not None:
        pool.counted(route.worker, &route.charge, route.counts.prompt, route.counts.cached)
        if route.fleet.recorder is not None:
            route.fleet.recorder.counted(&route.charge, route.counts.prompt, route.counts.cached)


cdef inline void count_failure(Route route, Worker worker) noexcept:
    route.fleet.totals.failures += 1
    worker.traffic.failures += 1


cdef int blame_suspects(Route route) except -1:
    """The request was fine, since others have answered it. A prefill's first token says nothing of decoding."""
    cdef Worker worker
    cdef Pool pool
    for worker, epoch in route.tried.items():
        if epoch is not None and (worker.kind != DECODE or route.ending == RELEASED):
            route.tried[worker] = None
            count_failure(route, worker)
            pool = <Pool>worker.pool
            if pool is not None:
                breaker_judge(&worker.breaker, &pool.settings.breaker, epoch, FAILED, route.fleet.now)
                pool.update(worker)
    return 0


cdef inline int tell_policy(Route route, Worker worker) except -1:
    if worker.pool is not None and (<Pool>worker.pool).policy.on_route_ended is not None:
        notify((<Pool>worker.pool).policy.on_route_ended, route)
    return 0
