"""A pool: who can take a request, who holds its prefix, and what each route costs its worker."""

import logging

cimport cython
from libc.math cimport INFINITY

from radixlib._core.kernels cimport mix
from radixlib.routing._fleet.backoff cimport (
    BUSY,
    NO_TROUBLE,
    UNRESPONSIVE,
    backoff_answered,
    backoff_extend,
    backoff_pause,
    backoff_wake,
)
from radixlib.routing._fleet.circuit cimport (
    CLOSED,
    OPEN,
    breaker_admits,
    breaker_begin,
    breaker_end,
    breaker_judge,
    breaker_wake,
    shift,
)
from radixlib.routing._fleet.worker cimport DECODE, PREFILL
from radixlib.routing._index.chains cimport digest_tag
from radixlib.routing._index.sent cimport SentIndex


# A route that ends unanswered is a strike against its worker, and one that was overdue is several. So many in a row
# make the worker unresponsive.
cdef int64_t OVERDUE_STRIKES = 4
cdef int64_t MAX_STRIKES = 12
cdef double MAX_RETRY_AFTER = 60

cdef object logger = logging.getLogger("radixlib.routing")


@cython.final
cdef class Request:
    def __cinit__(self):
        self.prompt = Prompt()


cdef class Selector:
    def __cinit__(self):
        self.prefill_rate = 10_000

    cdef int add(self, Pool pool, Worker worker) except -1:
        return 0

    cdef int remove(self, Pool pool, Worker worker) except -1:
        return 0

    cdef void changed(self, Pool pool, Worker worker) noexcept:
        pass

    cdef int prepare(self, Pool pool, Request request) except -1:
        return 0

    cdef double score(self, Pool pool, Request request, Worker worker) noexcept:
        return 0

    cdef Worker choose(self, Pool pool, Request request):
        cdef Worker best = None, worker
        cdef double least = INFINITY, score
        self.prepare(pool, request)
        if pool.settings.draws_ties:
            return draw_among_best(self, pool, request)
        for candidate in pool.candidates():
            worker = <Worker>candidate
            score = self.score(pool, request, worker)
            if best is None or score < least or (score == least and worker.last_routed < best.last_routed):
                best, least = worker, score
        return best

    cdef int routed(self, Pool pool, Request request, Worker worker) except -1:
        return 0

    cdef int routed_by_peer(self, Pool pool, Worker worker, const Charge* charge) except -1:
        return 0

    cdef void prefilled(self, Pool pool, Worker worker, const Charge* charge, int64_t cached) noexcept:
        pass


@cython.final
cdef class Binding:
    def __cinit__(
        self, template, Selector selector not None, on_worker_added, on_worker_removed, on_first_token, on_route_ended
    ):
        self.template, self.selector = template, selector
        self.on_first_token, self.on_route_ended = on_first_token, on_route_ended
        self.on_worker_added, self.on_worker_removed = on_worker_added, on_worker_removed


@cython.final
cdef class Pool:
    def __cinit__(self):
        self.slots, self.vacant = [], []
        self.forecast, self.share = Forecast(), Share()
        self.next_review = INFINITY

    def _speed_of(self, Worker worker not None):
        return self.forecast.speed_of(worker)

    def _wait_of(self, Worker worker not None):
        return self.forecast.wait(worker, worker.guard.now)

    cdef int bind(self, Binding policy) except -1:
        if policy is self.policy:
            return 0
        cdef Selector selector = policy.selector
        cdef SentIndex sent = self.index.sent_for(selector.block_size)
        cdef Worker worker
        for worker in self.slots:
            if worker is not None:
                selector.add(self, worker)
                policy.on_worker_added(worker)
        self.policy, self.selector = policy, selector
        self.forecast.assume(selector.prefill_rate)
        self.index.adopt(sent, selector.block_size, selector.max_size)
        for worker in self.slots:
            if worker is not None:
                self.update(worker)
        return 0

    cdef int add(self, Worker worker) except -1:
        if not self.vacant:
            self.slots.append(None)
            self.vacant.append(len(self.slots) - 1)
        worker.slot = self.vacant[len(self.vacant) - 1]
        self.selector.add(self, worker)
        worker.pool = self
        try:
            self.policy.on_worker_added(worker)
            self.index.add_worker(worker.slot, worker.kv_tokens)
        except BaseException:
            worker.pool = None
            self.selector.remove(self, worker)
            raise
        self.slots[self.vacant.pop()] = worker
        self.size += 1
        self.share.workers = None
        self.forecast.resize(self.size)
        self.update(worker)
        return 0

    cdef int remove(self, Worker worker) except -1:
        """The caller tells the policy, once the router is whole again."""
        self.selector.remove(self, worker)
        self.vacant.append(worker.slot)
        worker.pool = None
        self.update(worker)
        self.slots[worker.slot] = None
        self.size -= 1
        self.share.workers = None
        self.forecast.resize(self.size)
        self.forecast.forget(worker)
        self.open_routes -= worker.open_routes
        self.prefills -= worker.prefills
        return self.index.remove_worker(worker.slot)

    cdef int reset(self, Worker worker) except -1:
        self.index.clear_worker(worker.slot)
        self.forecast.forget(worker)
        shift(&worker.breaker, CLOSED)
        worker.backoff.trouble, worker.backoff.is_paused, worker.backoff.strikes = NO_TROUBLE, False, 0
        worker.backoff.stamp = self.stamp
        worker.overtake(NULL)
        worker.done_at = worker.queued.expires_at = worker.usage.expires_at = -INFINITY
        worker.foreign_work = 0
        worker.loaded_adapters = frozenset()
        worker.assumed_adapters.clear()
        self.update(worker)
        return 0

    cdef int apply_events(self, Worker worker, list events) except -1:
        cdef int64_t unfinished_from = worker.first_prefill.stamp if worker.first_prefill != NULL else self.stamp + 1
        return self.index.apply_events(worker.slot, events, unfinished_from, self.guard.now)

    cdef void update(self, Worker worker) noexcept:
        cdef bint is_candidate = (
            worker.pool is self
            and not worker.is_excluded
            and worker.open_routes < worker.route_limit
            and (worker.is_pinned or is_trusted(self, worker))
        )
        if is_candidate != worker.is_candidate:
            worker.is_candidate, self.listed = is_candidate, None
            self.candidate_count += 1 if is_candidate else -1
        if worker.breaker.circuit == OPEN:
            self.next_review = min(self.next_review, worker.breaker.half_opens_at)
        if worker.backoff.is_paused:
            self.next_review = min(self.next_review, worker.backoff.resumes_at)
        if worker.foreign_work:
            self.next_review = min(self.next_review, worker.queued.expires_at)
        self.guard.changes += 1
        self.selector.changed(self, worker)

    cdef void review(self) noexcept:
        cdef Worker worker
        if self.guard.now < self.next_review:
            return
        self.next_review = INFINITY
        for worker in self.slots:
            if worker is not None:
                breaker_wake(&worker.breaker, self.guard.now)
                backoff_wake(&worker.backoff, self.guard.now)
                if not worker.is_fresh(&worker.queued):
                    worker.foreign_work = 0
                self.update(worker)

    cdef list candidates(self):
        if self.listed is None:
            self.listed = [worker for worker in self.slots if worker is not None and (<Worker>worker).is_candidate]
        return self.listed

    cdef void ignore_backoff(self, bint ignores) noexcept:
        cdef Worker worker
        self.ignores_backoff = ignores
        for worker in self.slots:
            if worker is not None and worker.is_passed_over():
                self.update(worker)

    cdef Worker choose_among(self, Selector selector, Request request, list workers):
        cdef set wanted = set(workers)
        cdef list others = [worker for worker in self.candidates() if worker not in wanted]
        cdef bint had_exclusions = request.has_exclusions
        request.has_exclusions = had_exclusions or len(others) > 0
        set_excluded(self, others, True)
        try:
            return selector.choose(self, request)
        finally:
            set_excluded(self, others, False)
            request.has_exclusions = had_exclusions

    cdef int locate(self, Request request) except -1:
        self.index.locate(request.prompt, request.model if self.model is None else None, request.namespace)
        if request.prompt.text is not None and self.role != DECODE:
            request.num_tokens, request.units_per_token = self.index.tokens, self.index.learnt_chars_per_token
            if self.index.announced_matches is not None:
                request.units_per_token = request.prompt.length / <double>request.num_tokens
        return 0

    cdef int64_t matched(self, Request request, Worker worker) noexcept:
        return request.to_tokens(self.index.matched(worker.slot))

    cdef int place(self, Request request, Worker worker, Charge* charge) except -1:
        charge.tokens, charge.uncached = request.num_tokens, request.num_tokens - self.matched(request, worker)
        charge.started, charge.stamp = self.guard.now, self.stamp + 1
        self.index.insert(worker.slot, charge.stamp, self.guard.now, &charge.placement)
        self.stamp += 1
        try:
            self.selector.routed(self, request, worker)
        except BaseException:
            self.withdraw(worker, charge)
            raise
        return 0

    cdef void tag(self, Request request, Worker worker, Charge* charge, uint64_t salt) noexcept:
        if request.prompt.text is None or self.index.tagged is None or not self.index.tagged.wants_tag(worker.slot):
            return
        cdef uint64_t digest
        try:
            request.session_id = request.session_id or f"rx-{mix(salt) ^ mix(self.guard.random_state):016x}"
            digest = digest_tag(request.session_id)
        except MemoryError:
            return
        request.text = TextFacts(0, 0, charge.tokens, charge.tokens - charge.uncached, 0, 0, 0, 0)
        if not self.index.tagged.describe(worker.slot, request.prompt.text, &request.text):
            return
        if not self.index.tagged.open(worker.slot, digest, request.text, charge.placement, self.guard.now, False):
            return
        charge.tag = digest

    cdef void withdraw(self, Worker worker, Charge* charge) noexcept:
        self.index.withdraw(worker.slot, &charge.placement)

    cdef void open(self, Worker worker, Charge* charge) noexcept:
        self.index.trim()
        charge.effort = self.forecast.effort_of(charge.tokens, charge.uncached)
        worker.charge(charge)
        self.forecast.sent(worker, charge, self.guard.now)
        charge.epoch = -1 if charge.is_peers else breaker_begin(&worker.breaker)
        self.open_routes += 1
        self.prefills += charge.in_prefill
        self.unstreamed_share += (charge.is_unstreamed - self.unstreamed_share) / min(self.stamp, 256)
        self.update(worker)
        if self.forecast.unusual:
            # A worker that is avoided as slow gives no new timings, so each route reconsiders one worker in turn.
            worker = self.at(self.stamp % len(self.slots))
            if worker is not None and self.forecast.reassess(worker):
                self.update(worker)

    cdef void first_token(self, Worker worker, Charge* charge, int64_t cached) noexcept:
        cdef int64_t computed = charge.tokens - cached if cached >= 0 else charge.uncached
        self.forecast.first_token(worker, charge, 0 if charge.is_untimed else computed, self.guard.now)
        backoff_answered(&worker.backoff, charge.stamp)
        worker.give_ups = 0
        self.index.confirm(worker.slot, &charge.placement)
        if charge.tag:
            self.index.tagged.prefilled(worker.slot, charge.tag, not charge.is_untimed)
        self.prefills -= 1
        worker.overtake(charge)
        worker.end_prefill(charge)
        if self.role == PREFILL:
            self.open_routes -= 1
            worker.discharge(charge)
        self.forecast.settle(worker, self.guard.now)
        self.selector.prefilled(self, worker, charge, cached)
        self.update(worker)

    cdef void counted(self, Worker worker, const Charge* charge, int64_t prompt_tokens, int64_t cached) noexcept:
        if charge.tag:
            self.index.tagged.counted(worker.slot, charge.tag, prompt_tokens, cached)

    cdef void answered(self, Worker worker, const Charge* charge) noexcept:
        if charge.tag:
            self.index.tagged.prefilled(worker.slot, charge.tag, False)
        if charge.in_prefill:
            self.forecast.answered(worker, charge, self.guard.now)
            worker.overtake(charge)
        backoff_answered(&worker.backoff, charge.stamp)
        worker.give_ups = 0

    cdef void unanswered(self, Worker worker, const Charge* charge, bint only_if_overdue) noexcept:
        if charge.stamp <= worker.backoff.stamp or charge.started < worker.answered_at:
            return  # it has been paused for this already, or has answered others meanwhile
        if self.forecast.is_overdue(worker, charge, self.guard.now):
            worker.backoff.strikes += OVERDUE_STRIKES
        elif not only_if_overdue and self.forecast.answers > worker.backoff.answers_at_strike:
            worker.backoff.strikes += 1
        else:
            return
        worker.backoff.answers_at_strike = self.forecast.answers
        if worker.backoff.strikes >= MAX_STRIKES and another_answers(self, worker):
            backoff_pause(&worker.backoff, UNRESPONSIVE, self.stamp, self.guard.now)
            worker.backoff.strikes = MAX_STRIKES - OVERDUE_STRIKES

    cdef void refused(self, Worker worker, const Charge* charge, double retry_after) noexcept:
        if charge.stamp > worker.backoff.stamp:  # requests that were refused together count once
            backoff_pause(&worker.backoff, BUSY, self.stamp, self.guard.now)
        if retry_after:
            backoff_extend(&worker.backoff, self.guard.now + min(retry_after, MAX_RETRY_AFTER))

    cdef void close(self, Worker worker, Charge* charge, Outcome outcome) noexcept:
        cdef bint was_in_prefill = charge.in_prefill
        self.index.release(worker.slot, &charge.placement, self.guard.now)
        if charge.tag:
            self.index.tagged.close(worker.slot, charge.tag, self.guard.now)
            charge.tag = 0
        self.prefills -= charge.in_prefill
        self.open_routes -= charge.is_open
        worker.discharge(charge)
        if was_in_prefill:
            self.forecast.settle(worker, self.guard.now)
        breaker_end(&worker.breaker, charge.epoch)
        breaker_judge(&worker.breaker, &self.settings.breaker, charge.epoch, outcome, self.guard.now)
        self.update(worker)


cdef Worker draw_among_best(Selector selector, Pool pool, Request request):
    cdef Worker best = None, worker
    cdef double least = INFINITY, score
    cdef Py_ssize_t equals = 0
    pool.share.deal(pool.guard, pool.slots)
    for candidate in pool.candidates():
        worker = <Worker>candidate
        score = selector.score(pool, request, worker)
        if best is None or score < least or (score == least and worker.is_in_share > best.is_in_share):
            best, least, equals = worker, score, 1
        elif score == least and worker.is_in_share == best.is_in_share:
            equals += 1
            if pool.guard.random_below(equals) == 0:
                best = worker
    return best


cdef inline bint is_trusted(Pool pool, Worker worker) noexcept:
    return (
        worker.is_healthy
        and breaker_admits(&worker.breaker, &pool.settings.breaker)
        and (pool.ignores_backoff or not worker.is_passed_over())
    )


cdef bint another_answers(Pool pool, Worker worker) noexcept:
    """Where every worker leaves requests unanswered, the fault is with the clients or the load."""
    cdef Worker other
    for other in pool.slots:
        if other is not None and other is not worker and other.is_healthy and other.backoff.strikes < OVERDUE_STRIKES:
            return True
    return False


cdef void set_excluded(Pool pool, list workers, bint is_excluded) noexcept:
    for worker in workers:
        (<Worker>worker).is_excluded = is_excluded
        pool.update(<Worker>worker)


cdef int notify(object hook, object subject) except -1:
    try:
        hook(subject)
    except Exception:
        logger.exception("a routing policy's hook failed on %r", subject)
    return 0
