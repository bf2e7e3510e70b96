"""The selector of `least_delay`. Delays are measured in tokens of prefill work."""

cimport cython
from libc.math cimport INFINITY
from libc.stdint cimport INT32_MAX, int32_t, int64_t, uint16_t

from radixlib._core.kernels cimport shortest_queue
from radixlib._core.memory cimport deallocate
from radixlib._core.tree cimport NO_NODE, ROOT, NodeId
from radixlib.routing._fleet.pool cimport Pool, Request, Selector
from radixlib.routing._fleet.worker cimport Charge, Worker
from radixlib.routing._index.holdings cimport HeldNode, Holding, HoldingId, grow_zeroed
from radixlib.routing._index.sent cimport SentIndex
from radixlib.routing._selectors.warm_up cimport WarmUp


# A prefill that runs late is not done: this share of it is owed until its first token.
cdef double UNFINISHED = 0.1
# Where first tokens are never reported, most open routes are past their prefill, and only this share of it is owed.
cdef double UNSEEN_UNFINISHED = 0.02
# Each request in prefill on an average worker waits for a recomputed token this many times over, and each in decode
# that many.
cdef double PREFILL_BYSTANDERS = 2
cdef double DECODE_BYSTANDERS = 0.05
# The weight of the latest request in the running means of load and of prefill speed.
cdef double SMOOTHING = 1.0 / 64
# The price of copying a prefix to another worker falls with the new conversations that each holder could expect from
# it. First it falls so far that only a holder with nothing to do keeps an edge, and much later to nothing.
cdef double FORKS_FOR_A_CHEAP_COPY = 4
cdef double FORKS_FOR_A_FREE_COPY = 16
cdef double CHEAP = 0.001
# A worker that has had nothing while the average one had this many routes is left out: it is new, or never warmed up.
cdef int64_t ROUTES_TO_BE_LEFT_OUT = 16
# The share of a new conversation that a repeated prompt counts for: a few samples of one prompt belong together.
cdef double FORKS_PER_REPEAT = 1.0 / 8
# Of a prefix with more holders than this, each request weighs only so many, in turn.
cdef int32_t MAX_WEIGHED = 32
# Delays saturate here, so that a vector scan can hold them in 32 bits.
cdef double MAX_DELAY = 1 << 29
cdef double MAX_RATE = 1e9


cdef struct Backlog:
    double done_at      # the value of `progress` at which the queue should be empty
    int64_t work        # the worker's `prefill_work`, when last seen
    double last_output  # the time of its latest first token


@cython.final
cdef class LeastDelay(Selector):
    cdef double decode_weight
    cdef double rate            # tokens a second
    cdef double recent_tokens   # running means, whose ratio is the rate
    cdef double recent_seconds
    cdef bint sees_first_tokens
    cdef double bystanders
    cdef double progress        # what a busy worker has computed since some point in the past
    cdef double progress_at
    cdef WarmUp warm_up         # a prompt that one of them is owed counts as cached there

    # By slot. A worker's queue is `max(least_queues[i], done_at[i] - progress)`, so time passes without
    # touching either array.
    cdef Backlog* backlogs
    cdef int32_t* least_queues
    cdef int32_t* done_at
    cdef Py_ssize_t capacity
    cdef Py_ssize_t cursor      # where the search among equals starts

    # For the current request.
    cdef double token_cost
    cdef int64_t common         # the length of a prefix that many conversations share
    cdef double common_price    # what a token of it counts for, from 0 to 1
    cdef int32_t idlest
    cdef int32_t best
    cdef double best_delay

    def __cinit__(self, int64_t block_size, int64_t max_size, double prefill_rate, double decode_weight):
        self.block_size, self.max_size, self.decode_weight = block_size, max_size, decode_weight
        self.rate, self.progress_at = min(prefill_rate, MAX_RATE), -INFINITY
        self.estimates, self.prefill_rate = True, prefill_rate
        self.warm_up = WarmUp()

    def __dealloc__(self):
        deallocate(self.backlogs)
        deallocate(self.least_queues)
        deallocate(self.done_at)

    cdef int add(self, Pool pool, Worker worker) except -1:
        cdef Py_ssize_t capacity = 2 * len(pool.slots), slot
        if len(pool.slots) > self.capacity:
            self.backlogs = <Backlog*>grow_zeroed(self.backlogs, self.capacity, capacity, sizeof(Backlog))
            self.least_queues = <int32_t*>grow_zeroed(self.least_queues, self.capacity, capacity, sizeof(int32_t))
            self.done_at = <int32_t*>grow_zeroed(self.done_at, self.capacity, capacity, sizeof(int32_t))
            for slot in range(self.capacity, capacity):
                self.least_queues[slot] = INT32_MAX
            self.capacity = capacity
        self.backlogs[worker.slot] = Backlog(0, 0, -INFINITY)
        return self.warm_up.add(pool, worker)

    cdef int remove(self, Pool pool, Worker worker) except -1:
        return self.warm_up.remove(worker.slot)

    cdef void changed(self, Pool pool, Worker worker) noexcept:
        cdef Backlog* backlog = &self.backlogs[worker.slot]
        advance(self, pool.guard.now)
        cdef double queue = max(0.0, backlog.done_at - self.progress) + max(0, worker.prefill_work - backlog.work)
        queue = min(queue, <double>worker.prefill_work)
        backlog.done_at, backlog.work = self.progress + queue, worker.prefill_work

        # Where first tokens are reported, only the oldest prefill can have made progress unseen.
        cdef double floor = UNSEEN_UNFINISHED * worker.prefill_work
        if self.sees_first_tokens and worker.first_prefill != NULL:
            floor = worker.prefill_work - (1 - UNFINISHED) * worker.first_prefill.uncached
        cdef double other = worker.foreign_work + self.decode_weight * worker.open_routes
        self.least_queues[worker.slot] = <int32_t>min(floor + other, MAX_DELAY) if worker.is_candidate else INT32_MAX
        self.done_at[worker.slot] = <int32_t>(min(queue + other, MAX_DELAY) + self.progress)

    cdef int prepare(self, Pool pool, Request request) except -1:
        advance(self, pool.guard.now)
        cdef Py_ssize_t slots = min(len(pool.slots), self.capacity)
        self.idlest = shortest_queue(self.least_queues, self.done_at, <int32_t>self.progress, slots, self.cursor)
        if request.has_exclusions:
            self.idlest = longest_unused(self, pool, self.idlest)
        self.token_cost = 1 + self.bystanders
        find_common_prefix(self, pool, request)
        self.warm_up.prepare(pool, request)
        return 0

    cdef double score(self, Pool pool, Request request, Worker worker) noexcept:
        cdef double cost = cost_of(self, request, pool.matched(request, worker))
        return (queue_of(self, worker.slot) + (0 if worker.slot == self.warm_up.owed else cost)) / self.rate

    cdef Worker choose(self, Pool pool, Request request):
        """Only the worker with the shortest queue, and those that hold more of the prompt than it does, can be best."""
        cdef Py_ssize_t i
        cdef int32_t slot
        self.prepare(pool, request)
        cdef int32_t idlest = self.idlest
        self.best = idlest
        self.best_delay = queue_of(self, idlest) + cost_of(self, request, pool.matched(request, pool.at(idlest)))
        if self.warm_up.owed >= 0:
            consider(self, pool, self.warm_up.owed, 0)
        if pool.index.has_announced:
            for i in range(pool.index.announced.matches.count):
                slot = pool.index.announced.matches.found[i]
                consider(self, pool, slot, cost_of(self, request, pool.index.announced.matches.lengths[slot]))
        consider_holders(self, pool, request)
        return pool.at(self.best)

    cdef int routed(self, Pool pool, Request request, Worker worker) except -1:
        cdef double prefills = pool.prefills if self.sees_first_tokens else guess_prefills(self, pool)
        cdef double bystanders = PREFILL_BYSTANDERS * prefills + DECODE_BYSTANDERS * (pool.open_routes - prefills)
        self.bystanders += SMOOTHING * (bystanders / pool.size - self.bystanders)
        if worker.slot == self.idlest:
            self.cursor = worker.slot + 1
        if pool.index.sent.stopped_at != ROOT:
            count_unseen_fork(pool.index.sent, request, pool.stamp)
        return self.warm_up.routed(pool, request, worker, self.rate)

    cdef void prefilled(self, Pool pool, Worker worker, const Charge* charge, int64_t cached) noexcept:
        cdef Backlog* backlog = &self.backlogs[worker.slot]
        cdef double now = pool.guard.now
        cdef int64_t computed = charge.tokens - cached if cached >= 0 else charge.uncached
        advance(self, now)
        self.sees_first_tokens = True
        self.recent_tokens += SMOOTHING * (computed - self.recent_tokens)
        self.recent_seconds += SMOOTHING * (now - max(charge.started, backlog.last_output) - self.recent_seconds)
        if self.recent_seconds > 0 and self.recent_tokens > 0:
            self.rate = min(max(self.recent_tokens / self.recent_seconds, 1.0), MAX_RATE)
        backlog[0] = Backlog(self.progress + worker.prefill_work, worker.prefill_work, now)


cdef inline void advance(LeastDelay selector, double now) noexcept:
    cdef Py_ssize_t slot
    if now <= selector.progress_at:
        return
    selector.progress += selector.rate * (now - selector.progress_at) if selector.progress_at > -INFINITY else 0
    selector.progress_at = now
    if selector.progress > MAX_DELAY:
        for slot in range(selector.capacity):
            selector.backlogs[slot].done_at = max(0.0, selector.backlogs[slot].done_at - selector.progress)
            selector.done_at[slot] = <int32_t>max(0.0, selector.done_at[slot] - selector.progress)
        selector.progress = 0


cdef double guess_prefills(LeastDelay selector, Pool pool) noexcept:
    """Each request looks at one more worker, and takes the share of its work that should be left for the pool's."""
    cdef Backlog* backlog = &selector.backlogs[pool.stamp % min(len(pool.slots), selector.capacity)]
    return pool.prefills * max(0.0, backlog.done_at - selector.progress) / backlog.work if backlog.work else 0


cdef inline double queue_of(LeastDelay selector, int32_t slot) noexcept:
    return max(selector.least_queues[slot], selector.done_at[slot] - <int32_t>selector.progress)


cdef int32_t longest_unused(LeastDelay selector, Pool pool, int32_t slot) noexcept:
    """Among those with as short a queue. One cursor over candidates that keep changing would starve some of them."""
    cdef double queue = queue_of(selector, slot)
    cdef int32_t other
    for other in range(min(len(pool.slots), selector.capacity)):
        if queue_of(selector, other) == queue and pool.at(other).last_routed < pool.at(slot).last_routed:
            slot = other
    return slot


cdef inline double cost_of(LeastDelay selector, Request request, int64_t matched) noexcept:
    cdef double own = request.num_tokens - max(matched, selector.common)
    return selector.token_cost * (own + selector.common_price * max(0, selector.common - matched))


cdef void find_common_prefix(LeastDelay selector, Pool pool, Request request) noexcept:
    """Computing a prefix from which many conversations start is an investment, so it is priced below its cost."""
    cdef SentIndex index = pool.index.sent
    cdef NodeId node = index.reached.node
    cdef double forks, discount, saving = 0
    cdef int32_t holders
    cdef int64_t length = index.length_at(index.reached.depth)
    cdef bint ends_inside = index.reached.within < index.tree.at(node).length
    selector.common, selector.common_price = 0, 0
    # A few opening words that two prompts have in common are not worth a page of any engine's cache.
    if length < index.symbols.blocks[index.symbols.is_text] and 2 * length < request.prompt.length:
        if ends_inside or index.tree.at(node).first_child != NO_NODE:
            selector.common = request.to_tokens(length)
            return
    if ends_inside:
        node = index.tree.at(node).parent
    while node != ROOT:
        if index.holdings.at(node).forks > 1:
            holders = index.holdings.at(node).holder_count
            forks = (index.recent_forks(node, pool.stamp) - 1) / (holders + 1)
            discount = 1 if forks > FORKS_FOR_A_FREE_COPY else min(1 - CHEAP, forks / FORKS_FOR_A_CHEAP_COPY)
            # Long conversations make few forks, but a worker without what most of the others hold would get no work.
            if 2 * holders >= max(pool.size, 4) and is_left_out(pool, selector.idlest):
                discount = 1
            length = request.to_tokens(index.length_at(index.tree.at(node).depth))
            if discount * length > saving:
                saving, selector.common, selector.common_price = discount * length, length, 1 - discount
        node = index.tree.at(node).parent


cdef inline bint is_left_out(Pool pool, int32_t slot) noexcept:
    return pool.stamp - pool.at(slot).last_routed > ROUTES_TO_BE_LEFT_OUT * pool.size


cdef void count_unseen_fork(SentIndex index, Request request, int64_t stamp) noexcept:
    """Prompts that differ only after their last whole block, as short questions do, grow no branches in the index.

    They fill no cache either, so they can make a copy cheap but never free: an idle holder keeps them.
    """
    cdef HeldNode* held = index.holdings.at(index.stopped_at)
    cdef int64_t start = index.length_at(index.symbols.count), length = request.prompt.length - start
    cdef bint repeats = (
        length >= held.tail_length and <uint16_t>request.prompt.digest_part(start, held.tail_length) == held.tail_digest
    )
    if not repeats or length > held.tail_length:
        held.tail_length, held.tail_digest = length, <uint16_t>request.prompt.digest_part(start, length)
    if index.recent_forks(index.stopped_at, stamp) < 2 * FORKS_FOR_A_CHEAP_COPY * (held.holder_count + 1):
        index.add_forks(index.stopped_at, FORKS_PER_REPEAT if repeats else 1, stamp)


cdef inline void consider(LeastDelay selector, Pool pool, int32_t slot, double cost) noexcept:
    cdef double delay = queue_of(selector, slot) + cost
    if selector.least_queues[slot] == INT32_MAX or delay > selector.best_delay:
        return
    if delay < selector.best_delay or (
        selector.best != selector.idlest and pool.at(slot).last_routed < pool.at(selector.best).last_routed
    ):
        selector.best, selector.best_delay = slot, delay


cdef void consider_holders(LeastDelay selector, Pool pool, Request request) noexcept:
    cdef SentIndex index = pool.index.sent
    cdef NodeId node = index.reached.node
    cdef double least_queue = queue_of(selector, selector.idlest), cost, own_cost
    cdef HoldingId holding
    cdef HeldNode* held
    cdef Holding* record
    cdef int32_t depth
    while node != ROOT:
        depth = index.tree.at(node).depth
        cost = cost_of(selector, request, request.to_tokens(index.length_at(depth)))
        if least_queue + cost >= selector.best_delay:
            return
        held = index.holdings.at(node)
        holding = held.resume
        for _ in range(min(held.holder_count, MAX_WEIGHED)):
            record = &index.holdings.records[holding or held.first]
            if index.trusts(record):
                own_cost = cost
                if record.depth < depth:
                    own_cost = cost_of(selector, request, request.to_tokens(index.length_at(record.depth)))
                consider(selector, pool, record.holder, own_cost)
            holding = record.next
        held.resume = holding
        node = index.tree.at(node).parent
