"""The selector of `least_delay`. Delays are in tokens of prefill on a worker of typical speed."""

cimport cython
from libc.math cimport INFINITY, pow
from libc.stdint cimport INT32_MAX, int32_t, int64_t, uint64_t

from radixlib._core.kernels cimport mix, shortest_queue
from radixlib._core.memory cimport deallocate
from radixlib._core.tree cimport NO_NODE, ROOT, NodeId
from radixlib.routing._fleet.forecast cimport Outlook
from radixlib.routing._fleet.pool cimport Pool, Request, Selector
from radixlib.routing._fleet.worker cimport Charge, Worker
from radixlib.routing._index.holdings cimport HeldNode, Holding, HoldingId, Matches, grow_zeroed
from radixlib.routing._index.sent cimport SentIndex


# How many times over another request waits for a computed token, by whether it is in prefill or in decode.
cdef double PREFILL_WAITS = 2
cdef double DECODE_WAITS = 0.01
# A computed token pushes another out of the cache. Where nearly all tokens hit, that costs as much as this many more.
cdef double DISPLACEMENT = 2
# Where most tokens hit, a long new prompt also pays for how recently the tokens that it would push out were used: up to
# this share of its work. It is taken to grow to so many times its length.
cdef double FRESHNESS_PRICE = 0.2
cdef int64_t GROWTH = 3
cdef int64_t LONG_PROMPT = 8192
# The pool's share of hits is over about this many routes.
cdef double HITS_SPAN = 256
# Below this share of unstreamed routes, those without a first token are taken to be in prefill.
cdef double MOSTLY_SEEN = 0.005
# A prefill of up to this many tokens fits into a step beside the decodes, which hardly notice it.
cdef double SHORT_WORK = 512
# Reading this many tokens of context slows a step as much as one more answer in the batch.
cdef double CONTEXT_PER_ROUTE = 6400
# The span of what counts as recent, in routes. Branches are recent for so many routes a worker.
cdef double RECENT = 64
# A prefix is free to copy once it has so many recent branches for each holder, the new one included.
cdef double BRANCHES_TO_BE_FREE = 16
# A worker's count of routes, and its credit, fade over so many routes a worker.
cdef double FADING = 16
# A worker that gets less than this much of an even split is underused.
cdef double UNDERUSED = 0.75
# The credit that it earns when it loses a request, for each open route that the winner has more. Queues earn nothing,
# since they pass by themselves.
cdef double CREDIT_PER_ROUTE = 64
# A request weighs so many workers in turn, and so many holders and branches of a prefix.
cdef int32_t MAX_WEIGHED = 32
# Queues saturate here, so that a vector scan can hold them in 32 bits.
cdef double MAX_QUEUE = 1 << 29


# What a request needs to know of one worker.
cdef struct Standing:
    double late_at   # from this time on, its least queue grows
    double price     # of a token that it computes, to the request itself
    int64_t decodes
    int64_t last_routed
    double routes    # the recent ones, as of `last_routed`
    double credit    # as of `credited_at`
    int64_t credited_at


@cython.final
cdef class LeastDelay(Selector):
    cdef double decode_weight
    cdef double cost_to_others  # of a computed token: how many times over other requests wait for it
    cdef double mean_tokens     # of recent prompts
    cdef double mean_matched
    cdef double hit_share
    cdef double cache_worth     # from 0 to 1, and small unless nearly all tokens hit
    cdef double recent_routes   # of all workers
    cdef double rate            # tokens a second, on a typical worker
    cdef double progress        # what such a worker, always busy, has computed since some point in the past
    cdef double progress_at

    # By slot. Until a worker is late, its queue is `max(least_queues[i], done_at[i] - progress)`, so time passes
    # without touching either array.
    cdef Standing* standings
    cdef int32_t* least_queues  # INT32_MAX unless it is a candidate
    cdef int32_t* done_at
    cdef int32_t capacity
    cdef int32_t cursor         # where the search among equal queues starts

    # For the current request.
    cdef int64_t tokens
    cdef int64_t opening        # a match no longer than this is ignored
    cdef int64_t shared         # the length of a prefix that many prompts branch from
    cdef double shared_price    # of a token of it, from 0 to 1
    cdef double margin          # within which choices are close, for a replica; else 0
    cdef uint64_t salt          # of its draws
    cdef int32_t idlest
    cdef double least_queue     # its queue
    cdef double least_price     # of a token, on any worker
    cdef double discount        # what its credit takes off its delay
    cdef double earned          # by it, if `best` gets the request
    cdef int32_t best
    cdef double best_delay
    cdef int64_t best_match

    def __cinit__(self, int64_t block_size, int64_t max_size, double prefill_rate, double decode_weight):
        self.block_size, self.max_size, self.decode_weight = block_size, max_size, decode_weight
        self.estimates, self.prefill_rate, self.progress_at = True, prefill_rate, -INFINITY

    def __dealloc__(self):
        deallocate(self.standings)
        deallocate(self.least_queues)
        deallocate(self.done_at)

    cdef int add(self, Pool pool, Worker worker) except -1:
        cdef int32_t capacity = 2 * len(pool.slots), slot
        if len(pool.slots) > self.capacity:
            self.standings = <Standing*>grow_zeroed(self.standings, self.capacity, capacity, sizeof(Standing))
            self.least_queues = <int32_t*>grow_zeroed(self.least_queues, self.capacity, capacity, sizeof(int32_t))
            self.done_at = <int32_t*>grow_zeroed(self.done_at, self.capacity, capacity, sizeof(int32_t))
            for slot in range(self.capacity, capacity):
                self.least_queues[slot] = INT32_MAX
            self.capacity = capacity
        self.standings[worker.slot].credit = self.standings[worker.slot].routes = 0
        return 0

    cdef void changed(self, Pool pool, Worker worker) noexcept:
        advance(self, pool)
        cdef Standing* standing = &self.standings[worker.slot]
        cdef double now = pool.guard.now, rate = self.rate
        cdef Outlook outlook = pool.forecast.outlook(worker)
        cdef double batch = worker.open_routes + worker.open_tokens / CONTEXT_PER_ROUTE
        cdef double other = worker.slowness * (worker.foreign_work + self.decode_weight * batch)
        cdef double least = other + rate * (outlook.least + max(0.0, now - outlook.late_at))
        cdef double queue = other + rate * max(0.0, outlook.done_at - now)
        self.least_queues[worker.slot] = <int32_t>min(least + 0.5, MAX_QUEUE) if worker.is_candidate else INT32_MAX
        self.done_at[worker.slot] = <int32_t>min(queue + 0.5, MAX_QUEUE) + <int32_t>self.progress
        standing.late_at, standing.last_routed = max(now, outlook.late_at), worker.last_routed
        standing.decodes = worker.open_routes - worker.prefills
        # A slow worker's cache is no smaller. Charged in full for its speed, it would leave the others' to overflow,
        # and the more of the traffic hits, the more that costs.
        standing.price = 1 if worker.slowness == 1 else pow(worker.slowness, (1 - self.hit_share) / 2)

    cdef int prepare(self, Pool pool, Request request) except -1:
        weigh(self, pool, request, False)
        return 0

    cdef double score(self, Pool pool, Request request, Worker worker) noexcept:
        cdef double delay = delay_of(self, pool, worker.slot, pool.matched(request, worker))
        return (delay - (self.discount if worker.slot == self.idlest else 0)) / self.rate

    cdef Worker choose(self, Pool pool, Request request):
        weigh(self, pool, request, True)
        return pool.at(self.best)

    cdef int routed(self, Pool pool, Request request, Worker worker) except -1:
        learn_cost_to_others(self, pool, request, worker)
        if worker.slot == self.idlest and self.discount:
            add_credit(self, pool, self.idlest, -self.discount)
        elif worker.slot == self.best and self.earned:
            add_credit(self, pool, self.idlest, self.earned)
        if worker.slot == self.idlest or self.earned:
            self.cursor = self.idlest + 1
        self.discount = self.earned = 0
        count_route(self, pool, worker.slot)
        return 0

    cdef int routed_by_peer(self, Pool pool, Worker worker, const Charge* charge) except -1:
        count_route(self, pool, worker.slot)
        return 0


# Queues


cdef inline void advance(LeastDelay selector, Pool pool) noexcept:
    cdef int32_t slot
    selector.rate = 1 / pool.forecast.pace
    if pool.guard.now <= selector.progress_at:
        return
    selector.progress += selector.rate * (pool.guard.now - selector.progress_at)
    selector.progress_at = pool.guard.now
    if selector.progress > MAX_QUEUE:
        for slot in range(selector.capacity):
            selector.done_at[slot] = <int32_t>max(0.0, selector.done_at[slot] - selector.progress)
        selector.progress = 0


cdef inline double queue_of(LeastDelay selector, int32_t slot) noexcept:
    cdef double lateness = selector.rate * max(0.0, selector.progress_at - selector.standings[slot].late_at)
    return max(selector.least_queues[slot] + lateness, selector.done_at[slot] - <int32_t>selector.progress)


cdef int32_t find_idlest(LeastDelay selector, Pool pool, int32_t slots) noexcept:
    """The scan knows of a worker's lateness only as of its last change, so a late winner is brought up to date."""
    cdef int32_t slot = 0, start = selector.cursor % slots
    for _ in range(MAX_WEIGHED):
        slot = shortest_queue(selector.least_queues, selector.done_at, <int32_t>selector.progress, slots, start)
        if selector.progress_at <= selector.standings[slot].late_at:
            break
        selector.changed(pool, pool.at(slot))
    return slot


cdef inline void learn_cost_to_others(LeastDelay selector, Pool pool, Request request, Worker worker) noexcept:
    """On average a prefill holds up as many prefills as it finds ahead of it, which in a large pool is hardly any."""
    selector.mean_tokens += (request.num_tokens - selector.mean_tokens) / HITS_SPAN
    selector.mean_matched += (pool.matched(request, worker) - selector.mean_matched) / HITS_SPAN
    selector.hit_share = selector.mean_matched / selector.mean_tokens if selector.mean_tokens else 0
    selector.cache_worth = (selector.hit_share * selector.hit_share) * (selector.hit_share * selector.hit_share)
    cdef double computing = share_in_prefill(pool, worker)
    cdef double decodes = (pool.open_routes - computing * pool.prefills) / pool.size
    cdef double cost = PREFILL_WAITS * computing * worker.prefills + DECODE_WAITS * decodes
    cost += DISPLACEMENT * selector.cache_worth if worker.kv_tokens else 0
    selector.cost_to_others += (cost - selector.cost_to_others) / RECENT


cdef inline double share_in_prefill(Pool pool, Worker worker) noexcept:
    """Of its routes without a first token. Where none will be reported, that is the share of their work left."""
    if pool.forecast.first_tokens and pool.unstreamed_share < MOSTLY_SEEN:
        return 1
    if not worker.prefill_effort:
        return 0
    cdef double left = max(0.0, worker.done_at - pool.guard.now)
    return min(1.0, left / pool.forecast.seconds_for(worker, worker.prefill_effort))


# The choice


cdef inline double work_of(LeastDelay selector, int64_t matched) noexcept:
    """The tokens that a worker with this match is charged for."""
    if matched <= selector.opening:
        matched = 0
    return selector.tokens - max(matched, selector.shared) + selector.shared_price * max(0, selector.shared - matched)


cdef inline double delay_of(LeastDelay selector, Pool pool, int32_t slot, int64_t matched) noexcept:
    cdef Standing* standing = &selector.standings[slot]
    cdef double work = work_of(selector, matched)
    cdef double delay = queue_of(selector, slot) + work * (standing.price + selector.cost_to_others)
    delay += standing.price * DECODE_WAITS * standing.decodes * max(0.0, work - SHORT_WORK)
    if selector.hit_share > 0.5 and selector.tokens - matched > max(matched, LONG_PROMPT):
        delay += FRESHNESS_PRICE * selector.cache_worth * work * freshness(pool, slot, selector.tokens - matched)
    return delay + handicap(selector, pool, slot, work) if selector.margin else delay


cdef inline double freshness(Pool pool, int32_t slot, int64_t uncached) noexcept:
    cdef int64_t capacity = pool.at(slot).kv_tokens, wanted = min(capacity, GROWTH * uncached)
    cdef int64_t excess = pool.index.sent.held_tokens(slot) + wanted - capacity
    return pool.index.sent.recent_among_oldest(slot, excess, FADING * pool.size) / wanted if capacity else 0


cdef double handicap(LeastDelay selector, Pool pool, int32_t slot, double work) noexcept:
    """Where the choice is close, a replica prefers its own share of the workers, and draws lots after that."""
    cdef double lot = (mix(selector.salt + slot) >> 32) / 4294967296.0
    return min(selector.margin, 1 + work) * ((not pool.at(slot).is_in_share) + lot / 4)


cdef void weigh(LeastDelay selector, Pool pool, Request request, bint is_choosing) noexcept:
    """Finds `best` among the idlest worker, some others in turn, and those that hold a prefix of the prompt."""
    cdef int32_t slots = min(len(pool.slots), selector.capacity), slot
    cdef Py_ssize_t i
    advance(selector, pool)
    selector.margin = selector.salt = 0
    if pool.settings.draws_ties and is_choosing:
        pool.share.deal(pool.guard, pool.slots)
        selector.margin, selector.salt = 1 + pool.share.unseen_tokens / pool.size, pool.guard.random_bits()
    selector.idlest = selector.best = find_idlest(selector, pool, slots)
    cdef int64_t held = pool.matched(request, pool.at(selector.idlest))
    selector.tokens, selector.opening = request.num_tokens, opening_words(pool.index.sent, request)
    find_shared_prefix(selector, pool, request, held)
    selector.best_delay, selector.best_match = delay_of(selector, pool, selector.idlest, held), held
    selector.least_queue = queue_of(selector, selector.idlest)
    selector.least_price = selector.cost_to_others + (0 if pool.forecast.unusual else 1)

    cdef Matches announced = pool.index.announced_matches
    for i in range(0 if announced is None else announced.count):
        slot = announced.found[i]
        consider(selector, pool, slot, request.to_tokens(announced.lengths[slot]))
    consider_holders(selector, pool, request, is_choosing)
    consider_others(selector, pool, request, slots)

    selector.discount = selector.earned = 0
    if selector.best_match > held and is_underused(selector, pool, selector.idlest):
        apply_credit(selector, pool, held)


cdef inline void consider(LeastDelay selector, Pool pool, int32_t slot, int64_t matched) noexcept:
    if selector.least_queues[slot] == INT32_MAX:
        return
    cdef double delay = delay_of(selector, pool, slot, matched)
    if delay < selector.best_delay or (
        delay == selector.best_delay
        and selector.standings[slot].last_routed < selector.standings[selector.best].last_routed
    ):
        selector.best, selector.best_delay, selector.best_match = slot, delay, matched


cdef inline double longest_queue_to_win(LeastDelay selector, Request request, int64_t matched) noexcept:
    """For a worker with at most this match; negative if none can win.

    The cursor shares out ties, except among candidates that change from request to request, where it would starve some.
    """
    cdef double least_work = selector.least_price * work_of(selector, matched)
    cdef double least = selector.least_queue + least_work
    if least > selector.best_delay or (least == selector.best_delay and not request.has_exclusions):
        return -1
    return selector.best_delay - least_work + 1


cdef void consider_others(LeastDelay selector, Pool pool, Request request, int32_t slots) noexcept:
    """One that holds nothing may beat the idlest by being faster, or by having fewer decodes to hold up."""
    cdef double limit = longest_queue_to_win(selector, request, 0)
    if limit < 0:
        return
    cdef int32_t slot = (<uint64_t>pool.stamp * MAX_WEIGHED + selector.salt) % slots, weighed = 0
    for _ in range(slots):
        if selector.least_queues[slot] <= limit:
            consider(selector, pool, slot, 0)
        weighed += selector.least_queues[slot] != INT32_MAX
        if weighed == MAX_WEIGHED:
            return
        slot = slot + 1 if slot + 1 < slots else 0


cdef void consider_holders(LeastDelay selector, Pool pool, Request request, bint takes_turn) noexcept:
    cdef SentIndex index = pool.index.sent
    cdef NodeId node = index.reached.node
    cdef double limit
    cdef HoldingId holding
    cdef HeldNode* held
    cdef Holding* record
    cdef int64_t length
    while node != ROOT:
        length = request.to_tokens(index.length_at(index.tree.at(node).depth))
        limit = longest_queue_to_win(selector, request, length)
        if limit < 0:
            return
        held = index.holdings.at(node)
        holding = held.resume
        for _ in range(min(held.holder_count, MAX_WEIGHED)):
            record = &index.holdings.records[holding or held.first]
            if selector.least_queues[record.holder] <= limit and index.trusts(record):
                if record.depth < index.tree.at(node).depth:
                    consider(selector, pool, record.holder, request.to_tokens(index.length_at(record.depth)))
                else:
                    consider(selector, pool, record.holder, length)
            holding = record.next
        if takes_turn:
            held.resume = holding
        node = index.tree.at(node).parent


cdef int64_t opening_words(SentIndex index, Request request) noexcept:
    """The match, if it is only a few words that different prompts begin with. No engine would cache so little."""
    cdef int64_t length = index.length_at(index.reached.depth)
    if length >= index.symbols.blocks[index.symbols.is_text] or 2 * length >= request.prompt.length:
        return 0
    cdef NodeId node = index.reached.node
    if index.reached.within == index.tree.at(node).length and index.tree.at(node).first_child == NO_NODE:
        return 0  # the whole of an earlier prompt
    return request.to_tokens(length)


# A copy of a prefix is an investment, so the request that makes it does not pay for all of it.


cdef void find_shared_prefix(LeastDelay selector, Pool pool, Request request, int64_t held) noexcept:
    """Of the prefixes that are longer than `held`, the one whose branches take the most off its price."""
    cdef SentIndex index = pool.index.sent
    cdef NodeId node = index.reached.node
    cdef double price, saving = 0
    cdef int64_t length
    selector.shared, selector.shared_price = 0, 1
    if index.reached.within < index.tree.at(node).length:
        node = index.tree.at(node).parent
    while node != ROOT:
        length = request.to_tokens(index.length_at(index.tree.at(node).depth))
        if length - held <= saving:
            return
        price = price_of_copy(pool, node)
        if (1 - price) * (length - held) > saving:
            saving, selector.shared, selector.shared_price = (1 - price) * (length - held), length, price
        node = index.tree.at(node).parent


cdef inline double price_of_copy(Pool pool, NodeId node) noexcept:
    """From 1 down to 0. It falls steeply at first, but an idle holder keeps its edge until the very end."""
    cdef int32_t holders = pool.index.sent.holdings.at(node).holder_count + 1
    cdef double branches = max(0.0, recent_branches(pool, node) - 2)  # one edit or retry makes two
    cdef double left = max(0.0, 1 - branches / (BRANCHES_TO_BE_FREE * holders))
    return left * left * left * left


cdef double recent_branches(Pool pool, NodeId node) noexcept:
    """Where there are too many to count, it extrapolates from how long ago the newest of them were used."""
    cdef SentIndex index = pool.index.sent
    cdef NodeId child = index.tree.at(node).first_child
    cdef double window = RECENT * pool.size, age, oldest = 1
    cdef int32_t count = 0
    for _ in range(MAX_WEIGHED):
        if child == NO_NODE:
            return count
        age = pool.stamp - index.holdings.records[index.holdings.at(child).first].stamp
        count, oldest = count + (age < window), max(oldest, age)
        child = index.tree.at(child).next_sibling
    return count * max(1.0, window / oldest)


cdef inline double faded(Pool pool, double amount, int64_t since) noexcept:
    return amount * max(0.0, 1 - (pool.stamp - since) / (FADING * pool.size))


cdef inline void count_route(LeastDelay selector, Pool pool, int32_t slot) noexcept:
    cdef Standing* standing = &selector.standings[slot]
    standing.routes = faded(pool, standing.routes, standing.last_routed) + 1
    selector.recent_routes = faded(pool, selector.recent_routes, pool.stamp - 1) + 1


cdef inline bint is_underused(LeastDelay selector, Pool pool, int32_t slot) noexcept:
    cdef Standing* standing = &selector.standings[slot]
    return faded(pool, standing.routes, standing.last_routed) * pool.size < UNDERUSED * selector.recent_routes


cdef inline double credit_of(LeastDelay selector, Pool pool, int32_t slot) noexcept:
    return faded(pool, selector.standings[slot].credit, selector.standings[slot].credited_at)


cdef inline void add_credit(LeastDelay selector, Pool pool, int32_t slot, double amount) noexcept:
    cdef Standing* standing = &selector.standings[slot]
    standing.credit, standing.credited_at = max(0.0, credit_of(selector, pool, slot) + amount), pool.stamp


cdef void apply_credit(LeastDelay selector, Pool pool, int64_t held) noexcept:
    """If the idlest worker loses only for lack of a prefix, it buys that with its credit or else earns more.

    It pays in full or not at all. A part would tip close choices, and move long contexts that are better left alone.
    """
    cdef double delay_if_held = delay_of(selector, pool, selector.idlest, selector.best_match)
    if delay_if_held >= selector.best_delay:
        return
    cdef double cost = delay_of(selector, pool, selector.idlest, held) - delay_if_held
    cdef int64_t gap = pool.at(selector.best).open_routes - pool.at(selector.idlest).open_routes
    if credit_of(selector, pool, selector.idlest) >= cost:
        selector.best, selector.discount = selector.idlest, cost
    else:
        selector.earned = CREDIT_PER_ROUTE * max(0, gap)
