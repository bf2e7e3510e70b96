"""Whether a waiting request can be sent now, and to which worker."""

cimport cython
from libc.math cimport INFINITY
from libc.stdint cimport int64_t, uint64_t

from radixlib.routing._fleet.adapters cimport candidates_for_adapter
from radixlib.routing._fleet.choice cimport Gate, choose_prompt_worker
from radixlib.routing._fleet.fleet cimport Deployment, Fleet
from radixlib.routing._fleet.pool cimport Pool, Request
from radixlib.routing._fleet.worker cimport Worker


# A worker gets its next request this many seconds before it should run dry.
cdef double LEAD = 0.05
# A second of recomputing delays other requests too, so it weighs more than a second of waiting.
cdef double RECOMPUTE_WEIGHT = 3
# The share of a cache that a mostly uncached prompt may fill up to. The rest is for conversations to grow into.
cdef double FILL = 0.95
# A prompt of less than this share of a cache pushes out too little to be worth holding.
cdef double SMALL = 1.0 / 128


@cython.final
cdef class Scales(Gate):
    """Lets nothing through, and notes the seconds of the request's least work on any worker."""

    cdef readonly double work

    cdef Worker admit(self, Pool pool, Request request):
        self.note_full(pool, request)
        return None

    cdef void note_full(self, Pool pool, Request request) noexcept:
        cdef Py_ssize_t i
        cdef int64_t longest = 0
        pool.index.follows_releases = True
        pool.index.collect()
        for i in range(pool.index.matches.count):
            longest = max(longest, pool.index.matches.lengths[pool.index.matches.found[i]])
        self.work = max(0, request.num_tokens - request.to_tokens(longest)) * pool.forecast.pace


@cython.final
cdef class Turnstile(Gate):
    """Lets a request through to a worker that is ready for it, and has room for it.

    Set for each request: `keep_for`, the most seconds for which a conversation keeps its room, or 0; `is_behind`, if
    a request before it waits for room; `backlog(worker)`, the seconds of work that already wait here for a worker; and
    `has_waited` for one. If it is kept back, it `lacks_room`, or `awaits` one worker, or else found none ready.
    """

    cdef public double keep_for
    cdef public bint is_behind
    cdef public bint has_waited
    cdef public object backlog
    cdef readonly bint lacks_room
    cdef readonly Worker awaits

    cdef void note_full(self, Pool pool, Request request) noexcept:
        self.lacks_room, self.awaits = False, None

    cdef Worker admit(self, Pool pool, Request request):
        cdef list eligible = None if request.adapter is None else candidates_for_adapter(pool, request)
        cdef Worker worker
        eligible = eligible or pool.candidates()
        self.lacks_room, self.awaits = False, None
        if not any_is_ready(eligible):
            return None
        # A policy in Python may count its calls, so it is asked only when its answer will stand.
        cdef Worker wanted = None if pool.selector.runs_python else choose_prompt_worker(pool, request)
        if wanted is None or not has_room(self, pool, request, wanted):
            eligible = [worker for worker in eligible if has_room(self, pool, request, worker)]
            if not eligible:
                self.lacks_room = True
                return None
            if wanted is None:
                eligible = [worker for worker in eligible if is_ready(worker)]
                return pool.choose_among(pool.selector, request, eligible) if eligible else None
            wanted = pool.choose_among(pool.selector, request, eligible)
        if is_ready(wanted):
            return wanted
        self.awaits = wanted
        cdef double backlog = self.backlog(wanted)
        if not (backlog or self.has_waited):
            return None
        cdef double least_match = pool.matched(request, wanted) - backlog / RECOMPUTE_WEIGHT / pool.forecast.pace
        eligible = [
            worker
            for worker in eligible
            if is_ready(worker)
            and pool.matched(request, worker) >= least_match
            and has_room(self, pool, request, worker)
        ]
        return pool.choose_among(pool.selector, request, eligible) if eligible else None


@cython.final
cdef class Readiness:
    """Which of a fleet's workers could begin a prompt now."""

    cdef Fleet fleet
    cdef uint64_t changes_seen
    cdef readonly double next_at  # the time at which one more should be

    def __cinit__(self, Fleet fleet not None):
        self.fleet, self.next_at = fleet, INFINITY

    def has_news(self):
        """Whether any worker's load or state has changed since `look`."""
        return self.fleet.changes != self.changes_seen

    def look(self):
        cdef set ready = set()
        cdef Deployment deployment
        cdef Worker worker
        self.fleet.enter()
        try:
            self.next_at = INFINITY
            for deployment in self.fleet.deployments.values():
                if deployment.prompt_pool is None:
                    continue
                deployment.prompt_pool.review()
                for worker in deployment.prompt_pool.slots:
                    if worker is None or not (worker.is_candidate or worker.is_passed_over()):
                        continue
                    if is_ready(worker):
                        ready.add(worker)
                    else:
                        self.next_at = min(self.next_at, worker.done_at - LEAD)
            self.changes_seen = self.fleet.changes
            return ready
        finally:
            self.fleet.leave()

    def is_ready(self, Worker worker not None):
        return worker.is_candidate and is_ready(worker)


cdef inline bint is_ready(Worker worker) noexcept:
    """Nothing shows when unstreamed prompts are done, so they count only while a first token is awaited as well."""
    return worker.awaited == NULL or worker.done_at - LEAD <= worker.guard.now


cdef bint any_is_ready(list workers) noexcept:
    for worker in workers:
        if is_ready(<Worker>worker):
            return True
    return False


cdef bint has_room(Turnstile gate, Pool pool, Request request, Worker worker) noexcept:
    """Keeping KV for longer than it takes to compute a whole cache of it costs more than computing it again."""
    if not gate.keep_for or not worker.kv_tokens or pool.index.sent is None:
        return True
    cdef int64_t uncached = request.num_tokens - pool.matched(request, worker)
    if 2 * uncached <= request.num_tokens or uncached <= SMALL * worker.kv_tokens:
        return True
    if gate.is_behind:
        return False
    cdef int64_t held = pool.index.sent.held_tokens(worker.slot)
    cdef int64_t excess = min(held, held + uncached - <int64_t>(FILL * worker.kv_tokens))
    cdef double kept = min(gate.keep_for, pool.forecast.seconds_for(worker, worker.kv_tokens))
    return excess <= 0 or pool.index.sent.unused_tokens(worker.slot, pool.guard.now - kept, excess) >= excess
