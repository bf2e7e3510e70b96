"""Warming up new workers. By delay alone, ongoing conversations never move to one, however long it stays idle."""

cimport cython
from libc.math cimport INFINITY


cdef double SECONDS = 20
cdef double SHARE = 0.75  # of an even split
# What it is owed rises to that share over this many seconds, so that new conversations can fill it first.
cdef double RAMP = 8
# Below this many open routes for each worker, nobody needs relief and affinity is worth more.
cdef double BUSY = 0.25
# The share of its time that moves may take. Without a rest, those that have moved would find it busy and go back.
cdef double MOVING_TIME = 0.5
# A prompt of which it lacks less than this share has moved already.
cdef double NEXT_TURN = 1.0 / 8
cdef double SMOOTHING = 1.0 / 16


@cython.final
@cython.internal
cdef class Newcomer:
    cdef int32_t slot
    cdef int64_t since     # the pool's stamp
    cdef int64_t routes
    cdef double ready_at   # when it could first take a request
    cdef double rested_at


@cython.final
cdef class WarmUp:
    def __cinit__(self):
        self.turns, self.by_slot, self.owed = [], {}, -1

    cdef int add(self, Pool pool, Worker worker) except -1:
        if pool.stamp == 0 or worker.last_routed:
            return 0
        cdef Newcomer newcomer = Newcomer()
        newcomer.slot, newcomer.since = worker.slot, pool.stamp
        newcomer.ready_at, newcomer.rested_at = INFINITY, -INFINITY
        self.by_slot[worker.slot] = newcomer
        self.turns.append(newcomer)
        return 0

    cdef int remove(self, int32_t slot) except -1:
        newcomer = self.by_slot.pop(slot, None)
        if newcomer is not None and newcomer in self.turns:
            self.turns.remove(newcomer)
        return 0

    cdef void prepare(self, Pool pool, Request request) noexcept:
        self.owed = -1
        if not self.turns or pool.open_routes < BUSY * pool.size:
            return
        cdef Newcomer newcomer = <Newcomer>self.turns[self.turn % len(self.turns)]
        cdef double age = pool.guard.now - newcomer.ready_at
        if not 0 < age <= SECONDS:
            return
        self.owed_tokens = request.num_tokens - pool.matched(request, pool.at(newcomer.slot))
        if self.owed_tokens > NEXT_TURN * request.num_tokens and pool.guard.now < newcomer.rested_at:
            return
        cdef double behind = SHARE * min(1.0, age / RAMP) * (pool.stamp - newcomer.since) / pool.size - newcomer.routes
        # The further behind it is, the longer a prompt it takes, so the cheapest moves come first.
        if behind * self.usual_tokens > self.owed_tokens:
            self.owed = newcomer.slot

    cdef int routed(self, Pool pool, Request request, Worker worker, double rate) except -1:
        self.usual_tokens += SMOOTHING * (request.num_tokens - self.usual_tokens)
        if not self.turns:
            return 0
        cdef double now = pool.guard.now
        cdef Newcomer newcomer = self.by_slot.get(worker.slot)
        if newcomer is not None:
            newcomer.routes += 1
            if worker.slot == self.owed:
                newcomer.rested_at = max(newcomer.rested_at, now + self.owed_tokens / rate / MOVING_TIME)
        newcomer = <Newcomer>self.turns[self.turn % len(self.turns)]
        self.turn += 1
        if now > newcomer.ready_at + SECONDS:
            self.remove(newcomer.slot)
        elif newcomer.ready_at == INFINITY:
            if pool.at(newcomer.slot).is_candidate:
                newcomer.ready_at = now
            else:  # its engine is still starting
                newcomer.since = pool.stamp
        return 0
