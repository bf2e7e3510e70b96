"""One engine behind a router: who it is, and what it has been asked to do."""

from collections.abc import Mapping
from types import MappingProxyType

cimport cython
from libc.math cimport INFINITY
from libc.stdint cimport INT64_MAX

from radixlib._core.arguments cimport brief, check_int
from radixlib.routing._fleet.circuit cimport CLOSED, OPEN, breaker_wake
from radixlib.routing._index.prompts cimport digest_text


cdef Py_ssize_t MAX_NAME_LENGTH = 4096
cdef int64_t MAX_CAPACITY = 1LL << 40
# The share of a KV cache of unknown capacity that one request is taken to fill.
cdef double USAGE_PER_ROUTE = 0.01

ROLES = ("regular", "prefill", "decode")


@cython.final
cdef class Worker:
    """A live, read-only view of one worker. `Router.add_worker` makes it.

    `url`, `model`, `bootstrap_port` and `metadata` are as they were given. A `url` of the form `base@3` is one
    data-parallel rank: requests go to `base_url`, with `rank`. Otherwise `base_url` is `url` and `rank` is None.
    """

    def __init__(self):
        raise TypeError("a Worker comes from Router.add_worker")

    def __reduce__(self):
        raise TypeError("a Worker cannot be copied or pickled")

    def __repr__(self):
        return f"<Worker {self.url!r} role={self.role!r} load={self.open_routes}>"

    @property
    def role(self):
        """"regular", "prefill" or "decode"."""
        return role_name(self.kind)

    @property
    def capacity(self):
        """The size of its KV cache in tokens, or None."""
        return self.kv_tokens if self.kv_tokens else None

    @property
    def max_load(self):
        """The number of open routes at which it gets no more, or None."""
        return None if self.route_limit == INT64_MAX else self.route_limit

    @property
    def adapters(self):
        """What `Router.set_adapters` last said, as a frozenset."""
        return self.loaded_adapters

    @property
    def speed(self):
        """The prompt tokens that it computes in a second, as learnt from first tokens. None once it is removed."""
        catch_up(self)
        pool = self.pool
        return None if pool is None else pool._speed_of(self)

    @property
    def expected_wait(self):
        """The seconds until it should be through the prefills that it has now. None once it is removed."""
        catch_up(self)
        pool = self.pool
        return None if pool is None else pool._wait_of(self)

    @property
    def healthy(self):
        """What `Router.set_healthy` last said; True at first."""
        return self.is_healthy

    @property
    def load(self):
        """Its open routes."""
        catch_up(self)
        return self.open_routes

    @property
    def pending_tokens(self):
        """The uncached prompt tokens of its routes that have had no first token yet."""
        catch_up(self)
        return self.prefill_work

    @property
    def kv_usage(self):
        """The reported share of its KV cache that is in use, or None without a fresh report."""
        catch_up(self)
        return self.usage.value if self.is_fresh(&self.usage) else None

    @property
    def state(self):
        """"ready", or why it is not.

        That is "unhealthy", "circuit_open", "circuit_half_open", "full" (at `max_load`), "busy" (it has just refused a
        request), "unresponsive" (its routes keep ending with no answer), "draining" or "removed".
        """
        catch_up(self)
        return self.state_now()

    cdef str state_now(self):
        cdef Breaker breaker = self.breaker
        breaker_wake(&breaker, self.guard.now)
        if self.pool is None:
            return "draining" if self.open_routes else "removed"
        if not self.is_healthy:
            return "unhealthy"
        if breaker.circuit != CLOSED:
            return "circuit_open" if breaker.circuit == OPEN else "circuit_half_open"
        if self.open_routes >= self.route_limit:
            return "full"
        if self.backoff.trouble == UNRESPONSIVE:
            return "unresponsive"
        return "busy" if self.backoff.is_paused and self.guard.now < self.backoff.resumes_at else "ready"

    cdef void charge(self, Charge* charge) noexcept:
        charge.is_open = True
        self.open_routes += 1
        self.open_tokens += charge.tokens
        self.last_routed = charge.stamp
        top_up_queue(self, charge, 1)
        top_up_usage(self, charge, 1)
        if self.kind == DECODE:
            return
        charge.in_prefill, charge.older, charge.newer = True, self.last_prefill, NULL
        if self.last_prefill != NULL:
            self.last_prefill.newer = charge
        else:
            self.first_prefill = charge
        self.last_prefill = charge
        self.prefills += 1
        self.prefill_tokens += charge.tokens
        self.prefill_work += charge.uncached
        self.prefill_effort += charge.effort
        if not charge.is_unstreamed:
            self.awaited_effort += charge.effort
            if self.awaited == NULL:
                self.awaited = charge

    cdef void overtake(self, const Charge* charge) noexcept:
        while self.awaited != NULL and (charge == NULL or self.awaited.stamp < charge.stamp):
            self.awaited_effort -= self.awaited.effort
            self.awaited = next_streamed(self.awaited)

    cdef void end_prefill(self, Charge* charge) noexcept:
        if not charge.in_prefill:
            return
        charge.in_prefill = False
        if self.awaited != NULL and self.awaited.stamp <= charge.stamp and not charge.is_unstreamed:
            self.awaited_effort -= charge.effort
            if self.awaited == charge:
                self.awaited = next_streamed(charge)
        if charge.older != NULL:
            charge.older.newer = charge.newer
        else:
            self.first_prefill = charge.newer
        if charge.newer != NULL:
            charge.newer.older = charge.older
        else:
            self.last_prefill = charge.older
        self.prefills -= 1
        self.prefill_tokens -= charge.tokens
        self.prefill_work -= charge.uncached
        self.prefill_effort -= charge.effort

    cdef void discharge(self, Charge* charge) noexcept:
        self.end_prefill(charge)
        if charge.is_open:
            charge.is_open = False
            self.open_routes -= 1
            self.open_tokens -= charge.tokens
            top_up_usage(self, charge, -1)

    cdef void refund(self, const Charge* charge) noexcept:
        top_up_queue(self, charge, -1)

    cdef double queued_now(self) noexcept:
        return self.queued.value + self.queued.tokens_since

    cdef double usage_now(self) noexcept:
        if self.kv_tokens:
            return self.usage.value + <double>self.usage.tokens_since / self.kv_tokens
        return self.usage.value + self.usage.routes_since * USAGE_PER_ROUTE


cdef inline Charge* next_streamed(Charge* charge) noexcept:
    charge = charge.newer
    while charge != NULL and charge.is_unstreamed:
        charge = charge.newer
    return charge


cdef inline int catch_up(Worker worker) except -1:
    if worker.guard is None:
        raise TypeError("a Worker comes from Router.add_worker")
    return worker.guard.catch_up()


cdef inline void top_up_queue(Worker worker, const Charge* charge, int sign) noexcept:
    if charge.stamp > worker.queued.stamp:
        worker.queued.tokens_since += sign * max(1, charge.uncached)


cdef inline void top_up_usage(Worker worker, const Charge* charge, int sign) noexcept:
    """A route takes memory only while it is open. Counting all that were sent would make every busy worker full."""
    if charge.stamp > worker.usage.stamp:
        worker.usage.tokens_since += sign * max(1, charge.tokens)
        worker.usage.routes_since += sign


cdef str role_name(Role role):
    return "regular" if role == REGULAR else "prefill" if role == PREFILL else "decode"


cdef int64_t check_capacity(object capacity) except -1:
    return 0 if capacity is None else check_int(capacity, "capacity", 1, MAX_CAPACITY)


cdef int64_t check_max_load(object max_load) except -1:
    return INT64_MAX if max_load is None else check_int(max_load, "max_load", 1, INT64_MAX - 1)


cdef str check_url(object value, str name):
    if type(value) is Worker and (<Worker>value).url is not None:
        return (<Worker>value).url
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a str or a Worker, not {brief(value)}")
    return check_name(value, name)


cpdef object check_name(object value, str name, bint optional=False):
    if value is None and optional:
        return None
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a str{' or None' if optional else ''}, not {brief(value)}")
    value = str.__str__(value)
    if len(<str>value) > MAX_NAME_LENGTH:
        raise ValueError(f"{name} is longer than the limit of {MAX_NAME_LENGTH:,} characters: {brief(value)}")
    return value


cdef Worker new_worker(Guard guard, str url, object role, object model, object capacity, object port, object metadata):
    cdef Worker worker = Worker.__new__(Worker)
    if not url.strip():
        raise ValueError(f"url must not be blank, not {url!r}")
    if check_name(role, "role") not in ROLES:
        raise ValueError(f"role must be 'regular', 'prefill' or 'decode', not {brief(role)}")
    if metadata is not None and not isinstance(metadata, Mapping):
        raise TypeError(f"metadata must be a mapping or None, not {brief(metadata)}")
    base, _, rank = url.rpartition("@")
    has_rank = base and rank.isascii() and rank.isdigit() and len(rank) < 10
    worker.url, worker.base_url, worker.rank = url, base if has_rank else url, int(rank) if has_rank else None
    worker.kind, worker.digest = ROLES.index(role), digest_text(url)
    worker.model = check_name(model, "model", True)
    worker.kv_tokens = check_capacity(capacity)
    worker.bootstrap_port = None if port is None else check_int(port, "bootstrap_port", 1, 65535)
    worker.metadata = MappingProxyType({} if metadata is None else dict(metadata))
    worker.guard, worker.is_healthy = guard, True
    worker.loaded_adapters, worker.assumed_adapters, worker.slowness = frozenset(), {}, 1
    worker.done_at = worker.unseen_until = worker.first_token_at = worker.answered_at = -INFINITY
    worker.queued.expires_at = worker.usage.expires_at = -INFINITY
    return worker
