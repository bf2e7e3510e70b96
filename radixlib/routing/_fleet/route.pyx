"""A route: the lease on a worker's time that one request holds."""

cimport cython
from libc.stdint cimport int64_t

from radixlib._core.arguments cimport brief, check_int
from radixlib.routing._fleet.circuit cimport FAILED, SUCCEEDED, UNKNOWN, Outcome
from radixlib.routing._fleet.pool cimport Pool, notify


@cython.final
cdef class Route(Deferred):
    """One request's claim on `worker`, which reads the prompt, and on `decode_worker`, which writes the answer.

    The two are the same worker unless the pools are split. Use it in a `with` block, or end it with `release`, `fail`
    or `cancel`: the first of them counts, and the rest do nothing. A route that is dropped releases itself.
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
        end(self, RELEASED if kind is None else ABANDONED, None)

    def __del__(self):
        if claim(self, ABANDONED, None):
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
    def state(self):
        """"open", "released", "failed", "cancelled", or "abandoned" if it was dropped or left by an exception."""
        return ("open", "released", "failed", "cancelled", "abandoned")[<int>self.ending]

    def first_token(self, cached_tokens=None):
        """The prefill is done. `cached_tokens` is the engine's own hit count, if known. Only the first call counts."""
        cdef int64_t cached = -1 if cached_tokens is None else check_int(cached_tokens, "cached_tokens")
        if self.fleet is None or self.ending != NOT_YET or self.has_first_token:
            return
        self.fleet.enter()
        if self.charge.in_prefill:
            self.has_first_token = True
            end_prefill(self, min(cached, self.charge.tokens))
        self.fleet.leave()

    def release(self):
        """The request is over, and its workers did well."""
        end(self, RELEASED, None)

    def fail(self, worker=None):
        """Blame `worker` (a worker of this route or its URL; by default `self.worker`), and release.

        Before the first token, this also takes back what the route added to the index.
        """
        if self.fleet is None:
            return
        if worker is None or worker is self.worker or (isinstance(worker, str) and worker == self.worker.url):
            end(self, BLAMED, self.worker)
        elif worker is self.decode_worker or (isinstance(worker, str) and worker == self.decode_worker.url):
            end(self, BLAMED, self.decode_worker)
        elif isinstance(worker, (str, Worker)):
            raise ValueError(f"worker must be one of this route's workers, not {brief(worker)}")
        else:
            raise TypeError(f"worker must be a Worker, a URL or None, not {brief(worker)}")

    def cancel(self):
        """The request was never sent: release, blame nobody, and take back what the route added to the index."""
        end(self, CANCELLED, None)

    cdef int run(self) except -1:
        cdef bint is_split = self.decode_worker is not self.worker
        close(self, self.worker, &self.charge)
        if is_split:
            close(self, self.decode_worker, &self.decode_charge)
        self.fleet.totals.failures += self.ending == BLAMED
        tell_policy(self, self.worker)
        if is_split:
            tell_policy(self, self.decode_worker)
        return 0


cdef inline bint claim(Route route, Ending ending, Worker blamed) noexcept:
    cdef bint is_first
    with cython.critical_section(route):
        is_first = route.ending == NOT_YET and route.fleet is not None
        if is_first:
            route.ending, route.blamed = ending, blamed
    return is_first


cdef inline int end(Route route, Ending ending, Worker blamed) except -1:
    """Ending never waits for the mutex: the collector may close a generator's `with` block inside any other call."""
    if claim(route, ending, blamed):
        route.fleet.defer(route)
        if not route.fleet.mutex.owner:
            route.fleet.enter()
            route.fleet.leave()
    return 0


cdef void end_prefill(Route route, int64_t cached) noexcept:
    cdef Worker worker = route.worker
    if worker.pool is not None:
        (<Pool>worker.pool).first_token(worker, &route.charge, cached)
    elif worker is route.decode_worker:
        worker.end_prefill(&route.charge)
    else:
        worker.discharge(&route.charge)
        route.fleet.note_drained(worker)
    route.fleet.totals.load -= not route.charge.is_open


cdef void close(Route route, Worker worker, Charge* charge) noexcept:
    cdef Outcome outcome = SUCCEEDED if route.ending == RELEASED else FAILED if worker is route.blamed else UNKNOWN
    route.fleet.totals.load -= charge.is_open
    if worker.pool is None:
        worker.discharge(charge)
        route.fleet.note_drained(worker)
        return
    if (route.ending == BLAMED or route.ending == CANCELLED) and not route.has_first_token:
        (<Pool>worker.pool).withdraw(worker, charge)
        worker.refund(charge)
    (<Pool>worker.pool).close(worker, charge, outcome)


cdef inline int tell_policy(Route route, Worker worker) except -1:
    if worker.pool is not None and (<Pool>worker.pool).policy.on_route_ended is not None:
        notify((<Pool>worker.pool).policy.on_route_ended, route)
    return 0
