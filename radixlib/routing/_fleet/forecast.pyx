"""Learning each worker's speed from its first tokens, and predicting its queue from that."""

cimport cython
from libc.math cimport INFINITY


# Speeds are averages over about this many first tokens a worker. One that gets no requests is soon typical again.
cdef double MEMORY = 32
# A worker within this factor of the typical speed counts as typical, since equal workers measure that far apart.
cdef double USUAL_SPREAD = 1.4
# A prefill of this many tokens has half the weight of a long one: short ones mostly time the network and other work.
cdef double SHORT_PREFILL = 2048
# No prefill counts for more than this many times what was expected of it.
cdef double OUTLIER = 4
# The grace follows the 98th percentile of overruns: it grows by this factor at each answer that exceeds it, and shrinks
# by the 49th root of that at each other.
cdef double GRACE_UP = 1.5
cdef double GRACE_DOWN = 0.9918
cdef double LEAST_GRACE = 0.01
# Until an answer shows better. It may be that no answer is streamed, and each takes seconds.
cdef double FIRST_GRACE = 2
# A prefill that runs late is not done: this share of it is owed until its first token.
cdef double UNFINISHED = 0.1
# Where no first token will tell, most open routes are past their prefill, and only this share of it is owed.
cdef double UNSEEN_UNFINISHED = 0.02
# A shorter silence, in seconds, shows nothing about a worker.
cdef double LEAST_SILENCE = 0.25
# Prefills whose depths differ by less than this many tokens say little about what depth costs.
cdef double TELLING_DEPTH = 4096
# In no model does a token cost twice as much at this depth as at the start.
cdef double STEEPEST = 8192
cdef double LONGEST = 1e9
cdef double FASTEST_PACE = 1e-9
cdef double SLOWEST_PACE = 1


@cython.final
cdef class Forecast:
    def __cinit__(self):
        self.grace = FIRST_GRACE

    cdef void assume(self, double rate) noexcept:
        if not self.timings.seconds:
            self.pace = max(1 / rate, FASTEST_PACE)

    cdef void resize(self, Py_ssize_t workers) noexcept:
        self.memory = MEMORY * max(workers, 1)

    cdef void forget(self, Worker worker) noexcept:
        self.unusual -= worker.slowness != 1
        worker.timings, worker.slowness = Timings(0, 0, 0, 0), 1

    cdef bint reassess(self, Worker worker) noexcept:
        cdef double before = worker.slowness, slowness = own_pace(self, worker) / self.pace
        worker.slowness = 1 if 1 / USUAL_SPREAD < slowness < USUAL_SPREAD else slowness
        self.unusual += (worker.slowness != 1) - (before != 1)
        return worker.slowness != before

    cdef void sent(self, Worker worker, Charge* charge, double now) noexcept:
        if charge.in_prefill:
            charge.unseen_until = min(worker.unseen_until, worker.done_at)
            worker.done_at = max(worker.done_at, now) + self.seconds_for(worker, charge.effort)
            if charge.is_unstreamed:
                worker.unseen_until = worker.done_at

    cdef void first_token(self, Worker worker, const Charge* charge, int64_t computed, double now) noexcept:
        cdef double since = max(charge.started, worker.first_token_at), seconds = now - since
        cdef double depth = max(0.0, charge.tokens - computed / 2.0)
        if computed and charge.unseen_until > since:  # those seconds were spent on unstreamed prefills too
            computed += <int64_t>((charge.unseen_until - since) / self.seconds_for(worker, 1))
        if not self.first_tokens and self.grace == FIRST_GRACE:
            self.grace = LEAST_SILENCE
        self.answered(worker, charge, now)
        learn(self, worker, computed, depth, min(seconds, LONGEST))
        self.reassess(worker)
        worker.first_token_at = now

    cdef void answered(self, Worker worker, const Charge* charge, double now) noexcept:
        cdef bint is_late = now > due_at(self, worker, charge) + self.grace
        if not charge.is_unstreamed:  # its time is mostly the answer's
            self.grace = min(max(self.grace * (GRACE_UP if is_late else GRACE_DOWN), LEAST_GRACE), LONGEST)
        self.answers += 1
        worker.answered_at = now

    cdef void settle(self, Worker worker, double now) noexcept:
        if worker.first_token_at == now:  # it begins its next prefill
            worker.done_at = max(worker.done_at, now + self.seconds_for(worker, worker.awaited_effort))
        worker.done_at = min(worker.done_at, now + self.seconds_for(worker, worker.prefill_effort))

    cdef bint is_overdue(self, Worker worker, const Charge* charge, double now) noexcept:
        cdef double due = due_at(self, worker, charge)
        if charge.is_unstreamed:  # an answer of any length may follow its prefill
            return False
        if worker.awaited != NULL and worker.awaited.stamp < charge.stamp:
            due = max(due, due_at(self, worker, worker.awaited))
        return now > max(due, worker.answered_at) + self.grace + LEAST_SILENCE

    cdef Outlook outlook(self, Worker worker) noexcept:
        cdef double least = UNSEEN_UNFINISHED * worker.prefill_effort, late_at = INFINITY
        if self.first_tokens and worker.awaited != NULL:
            # Only the oldest awaited prefill can have made progress unseen.
            least += (1 - UNSEEN_UNFINISHED) * worker.awaited_effort - (1 - UNFINISHED) * worker.awaited.effort
            late_at = due_at(self, worker, worker.awaited) + self.grace
        return Outlook(worker.done_at, self.seconds_for(worker, least), late_at)

    cdef double wait(self, Worker worker, double now) noexcept:
        cdef Outlook outlook = self.outlook(worker)
        cdef double own = max(outlook.done_at - now, outlook.least + max(0.0, now - outlook.late_at))
        return own + self.seconds_for(worker, worker.foreign_work)

    cdef double speed_of(self, Worker worker) noexcept:
        return 1 / own_pace(self, worker)


cdef inline double due_at(Forecast forecast, Worker worker, const Charge* charge) noexcept:
    """When its first token should come, if no streamed prefill is ahead of it."""
    cdef double start = max(charge.started, worker.first_token_at, charge.unseen_until)
    return start + forecast.seconds_for(worker, charge.effort)


cdef inline double kept(Forecast forecast, const Timings* timings) noexcept:
    return max(0.0, 1 - (forecast.first_tokens - timings.as_of) / forecast.memory)


cdef double own_pace(Forecast forecast, Worker worker) noexcept:
    """Its own timings, with one typical prefill added so that a few small ones cannot decide."""
    cdef double share = kept(forecast, &worker.timings)
    if not share * worker.timings.tokens or not forecast.timings.seconds:
        return forecast.pace
    cdef double typical = forecast.timings.tokens / forecast.timings.count
    cdef double seconds = share * worker.timings.seconds + typical * forecast.pace
    return bounded(seconds / (share * worker.timings.tokens + typical))


cdef void learn(Forecast forecast, Worker worker, double tokens, double depth, double seconds) noexcept:
    cdef Timings* pool = &forecast.timings
    cdef double weight = tokens / (tokens + SHORT_PREFILL)
    cdef double effort = tokens * (1 + forecast.growth * (depth - forecast.usual_depth)), limit
    forecast.first_tokens += 1
    if not weight:
        return
    if not pool.seconds:
        pool[0] = Timings(weight * tokens, weight * seconds, weight, forecast.first_tokens)
        add_depth(&forecast.depths, 0, weight * tokens, depth, weight * seconds)
    else:
        if forecast.first_tokens == 2 and pool.seconds * tokens > OUTLIER * seconds * pool.tokens > 0:
            # The first had nothing to be compared with, and an engine's first request is often slow.
            pool.seconds = seconds / tokens * pool.tokens
            forecast.depths.depth_seconds = pool.seconds * forecast.usual_depth
        limit = OUTLIER * max(effort * own_pace(forecast, worker), pool.seconds / pool.count)
        add(forecast, &worker.timings, weight, effort, min(seconds, limit))
        if seconds <= limit:
            add_depth(&forecast.depths, kept(forecast, pool), weight * tokens, depth, weight * seconds)
            add(forecast, pool, weight, tokens, seconds)
    if pool.seconds:
        forecast.pace = bounded(pool.seconds / pool.tokens)
        fit_growth(forecast)


cdef inline void fit_growth(Forecast forecast) noexcept:
    cdef const Timings* pool = &forecast.timings
    cdef double usual = forecast.depths.depth / pool.tokens
    cdef double variance = forecast.depths.depth_squared / pool.tokens - usual * usual
    cdef double slope = (forecast.depths.depth_seconds / pool.seconds - usual) / (max(0.0, variance) + TELLING_DEPTH**2)
    forecast.usual_depth, forecast.growth = usual, min(max(0.0, slope), 1 / (STEEPEST + usual))


cdef inline void add_depth(DepthSums* sums, double kept, double tokens, double depth, double seconds) noexcept:
    sums.depth = kept * sums.depth + tokens * depth
    sums.depth_squared = kept * sums.depth_squared + tokens * depth * depth
    sums.depth_seconds = kept * sums.depth_seconds + seconds * depth


cdef inline void add(Forecast forecast, Timings* timings, double weight, double tokens, double seconds) noexcept:
    cdef double share = kept(forecast, timings)
    timings.tokens = share * timings.tokens + weight * tokens
    timings.seconds = share * timings.seconds + weight * seconds
    timings.count = share * timings.count + weight
    timings.as_of = forecast.first_tokens


cdef inline double bounded(double pace) noexcept:
    return min(max(pace, FASTEST_PACE), SLOWEST_PACE)
