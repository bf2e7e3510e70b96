"""What is asked around a policy's own choice: pins, adapters, clients that give up, and prefills that do not pay."""

from libc.math cimport INFINITY
from libc.stdint cimport int64_t

from radixlib.routing._fleet.adapters cimport candidates_for_adapter


cdef int64_t DECODE_BLOCK_SIZE = 64
# A decode worker is preferred for its cache until it has so many times the routes of the least loaded, and a few.
cdef double MORE_ROUTES = 1.25
cdef double FEW_ROUTES = 4


cdef class Gate:
    cdef Worker admit(self, Pool pool, Request request):
        return None

    cdef void note_full(self, Pool pool, Request request) noexcept:
        pass


cdef Worker choose(Pool pool, Request request):
    cdef list preferred
    if is_pinned_in(pool, request):
        pool.selector.prepare(pool, request)
        return request.pinned
    if request.adapter is not None:
        preferred = candidates_for_adapter(pool, request)
        if preferred is not None:
            return pool.choose_among(pool.selector, request, preferred)
    return pool.selector.choose(pool, request)


cdef Worker choose_prompt_worker(Pool pool, Request request):
    """A client that gives up quickly shows nothing of its worker. But if it has done so twice, it tries another."""
    cdef Worker worker = choose(pool, request)
    if worker.give_ups < 2 or worker.given_up_tokens != request.num_tokens or worker.is_pinned:
        return worker
    if request.routing_key is not None and (pool.selector.sticky_keys is not None or not pool.selector.block_size):
        return worker  # the key has chosen it, not the prompt
    worker.give_ups = 1
    cdef list others = [other for other in pool.candidates() if other is not worker]
    return pool.choose_among(pool.selector, request, others) if others else worker


cdef Worker choose_lone_decoder(Pool pool, Request request, double most_tokens):
    if pool.index.sent is None:  # few policies for decoding keep an index of their own
        pool.index.adopt(pool.index.new_sent(DECODE_BLOCK_SIZE), DECODE_BLOCK_SIZE, -1)
    pool.locate(request)
    if is_pinned_in(pool, request):
        return choose(pool, request) if most_tokens == INFINITY else None
    cdef Worker worker
    cdef list holders = []
    cdef double fewest = INFINITY
    for worker in pool.candidates():
        fewest = min(fewest, worker.open_routes)
    for worker in pool.candidates():
        if worker.open_routes <= MORE_ROUTES * fewest + FEW_ROUTES and holds_enough(pool, request, worker, most_tokens):
            holders.append(worker)
    if holders:
        return pool.choose_among(pool.selector, request, holders)
    return choose(pool, request) if most_tokens == INFINITY else None


cdef inline bint holds_enough(Pool pool, Request request, Worker worker, double most_tokens) noexcept:
    cdef int64_t matched = pool.matched(request, worker)
    return matched >= DECODE_BLOCK_SIZE and request.num_tokens - matched <= min(matched, most_tokens)
