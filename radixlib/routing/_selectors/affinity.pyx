"""The cache-aware rules of SGLang's gateway, LightLLM and Dynamo, over an index that knows every holder."""

cimport cython
from libc.math cimport INFINITY, exp
from libc.stdint cimport INT64_MAX, int64_t

from radixlib._core.tree cimport NO_NODE, ROOT, NodeId
from radixlib.routing._fleet.pool cimport Pool, Request, Selector
from radixlib.routing._fleet.worker cimport DECODE, PREFILL, REGULAR, Charge, Worker
from radixlib.routing._index.sent cimport SentIndex


# A prefix with this many different continuations is no one conversation's own.
cdef int COMMON_BRANCHES = 4


cdef inline double hit_ratio(Pool pool, Request request, Worker worker, double threshold, int64_t start) noexcept:
    """The matched share of the prompt from `start` on, or 0 unless it is above `threshold`."""
    cdef int64_t matched = pool.index.matches.lengths[worker.slot] - start
    cdef double ratio = <double>matched / (request.prompt.length - start) if matched > 0 else 0
    return ratio if ratio > threshold else 0


cdef inline double ranked(Request request, int tier, double ratio, double load) noexcept:
    """A score that orders by tier, then by longer match, then by load, which stays below one matched token's worth."""
    return 2 * tier + 1 - ratio + load / (load + 1024) / (request.prompt.length + 1)


@cython.final
cdef class CacheAware(Selector):
    cdef double cache_threshold
    cdef double abs_threshold
    cdef double rel_threshold
    cdef double usage_spread
    cdef double usage_limit

    # For the current request.
    cdef int64_t least_load
    cdef double least_usage
    cdef int64_t spilled  # the length of a common prefix that has overloaded one of its holders

    def __cinit__(self, int64_t block_size, int64_t max_size, policy):
        self.block_size, self.max_size, self.cache_threshold = block_size, max_size, policy.cache_threshold
        self.abs_threshold, self.rel_threshold = policy.balance_abs_threshold, policy.balance_rel_threshold
        self.usage_spread = policy.balance_token_usage_threshold
        self.usage_limit = policy.overload_token_usage_threshold

    cdef int prepare(self, Pool pool, Request request) except -1:
        cdef Worker worker
        cdef int64_t most_load = 0
        pool.index.collect()
        self.least_load, self.least_usage, self.spilled = INT64_MAX, 1, 0
        for candidate in pool.candidates():
            worker = <Worker>candidate
            self.least_load, most_load = min(self.least_load, worker.open_routes), max(most_load, worker.open_routes)
            if worker.is_fresh(&worker.usage):
                self.least_usage = min(self.least_usage, worker.usage_now())
        if self.is_overloaded(most_load):
            self.spilled = self.find_spilled(pool, request)
        return 0

    cdef inline bint is_overloaded(self, int64_t load) noexcept:
        return load - self.least_load > self.abs_threshold and load > self.rel_threshold * self.least_load

    cdef int64_t find_spilled(self, Pool pool, Request request) except -1:
        """If such a prefix counted as a match, it would overload the workers one by one and leave the rest idle."""
        cdef int64_t length = common_length(pool.index.sent, request)
        cdef Worker worker
        for worker in pool.candidates():
            if self.is_overloaded(worker.open_routes) and pool.index.matches.lengths[worker.slot] >= length:
                return length
        return 0

    cdef double score(self, Pool pool, Request request, Worker worker) noexcept:
        cdef int64_t load = worker.open_routes
        cdef bint is_hot = self.is_overloaded(load)
        cdef double usage
        if worker.is_fresh(&worker.usage):
            usage = min(worker.usage_now(), 1.0)
            is_hot |= usage > self.usage_limit or usage - self.least_usage > self.usage_spread
        cdef double ratio = 0 if is_hot else hit_ratio(pool, request, worker, self.cache_threshold, self.spilled)
        return ranked(request, is_hot, ratio, load)


cdef int64_t common_length(SentIndex index, Request request) noexcept:
    """Of the longest prefix that many prompts continue in ways of their own, short of the whole prompt."""
    cdef NodeId node = index.reached.node, child
    cdef int64_t length
    cdef int branches
    while node != ROOT:
        child, branches = index.tree.at(node).first_child, 0
        while child != NO_NODE and branches < COMMON_BRANCHES:
            child, branches = index.tree.at(child).next_sibling, branches + 1
        length = index.length_at(index.tree.at(node).depth)
        if branches == COMMON_BRANCHES and index.tree.at(node).depth <= index.reached.depth:
            if length < request.prompt.length:
                return length
        node = index.tree.at(node).parent
    return 0


@cython.final
cdef class LoadBalancedCacheAware(Selector):
    cdef double cache_threshold
    cdef double rel_threshold
    cdef double lowest_threshold
    cdef double highest_threshold
    cdef double step
    cdef int64_t window
    cdef int64_t reports     # in the current window
    cdef double hit_rates    # their sum
    cdef double last_mean    # of the window before, or -1

    # For the current request.
    cdef double most_pending  # for a worker to keep its hit; -1 while any worker is idle

    def __cinit__(self, int64_t block_size, int64_t max_size, policy):
        self.block_size, self.max_size, self.cache_threshold = block_size, max_size, policy.cache_threshold
        self.rel_threshold, self.step = policy.balance_rel_threshold, policy.balance_rel_threshold_step
        self.lowest_threshold = policy.min_balance_rel_threshold
        self.highest_threshold = policy.max_balance_rel_threshold
        self.window, self.last_mean = policy.cache_hit_rate_window_size, -1

    cdef int prepare(self, Pool pool, Request request) except -1:
        cdef int64_t least = INT64_MAX
        pool.index.collect()
        for candidate in pool.candidates():
            if not waiting(<Worker>candidate):
                self.most_pending = -1
                return 0
            least = min(least, pending(<Worker>candidate))
        self.most_pending = self.rel_threshold * (least + request.num_tokens) - request.num_tokens
        return 0

    cdef double score(self, Pool pool, Request request, Worker worker) noexcept:
        cdef bint is_busy = waiting(worker)
        cdef double ratio = hit_ratio(pool, request, worker, self.cache_threshold, 0)
        if is_busy and pending(worker) > self.most_pending:
            ratio = 0
        # LightLLM's workers only prefill. Where they decode too, that breaks ties: it counts for less than a token.
        cdef double decodes = worker.open_routes - worker.prefills if worker.kind == REGULAR else 0
        return ranked(request, is_busy, ratio, (pending(worker) + decodes / (decodes + 64)) / 1024)

    cdef void prefilled(self, Pool pool, Worker worker, const Charge* charge, int64_t cached) noexcept:
        if cached < 0 or not charge.tokens:
            return
        self.reports += 1
        self.hit_rates += <double>cached / charge.tokens
        if self.reports < self.window:
            return
        cdef double mean = self.hit_rates / self.reports
        if self.last_mean >= 0 and mean != self.last_mean:
            self.rel_threshold += self.step if mean > self.last_mean else -self.step
            self.rel_threshold = min(max(self.rel_threshold, self.lowest_threshold), self.highest_threshold)
        self.reports, self.hit_rates, self.last_mean = 0, 0, mean


# A decode worker has no prefills, so there its whole load stands in for them.
cdef inline bint waiting(Worker worker) noexcept:
    return (worker.open_routes if worker.kind == DECODE else worker.prefills) > 0


cdef inline int64_t pending(Worker worker) noexcept:
    return worker.open_tokens if worker.kind == DECODE else worker.prefill_tokens


@cython.final
cdef class KvCost(Selector):
    cdef double tokens_per_block
    cdef double credit
    cdef double credit_decay
    cdef double prefill_scale
    cdef double request_weight
    cdef double temperature

    # For the current request.
    cdef int64_t least_work

    def __cinit__(self, int64_t block_size, int64_t max_size, policy):
        self.block_size, self.max_size, self.tokens_per_block = block_size, max_size, policy.block_size
        self.credit, self.credit_decay = policy.overlap_score_credit, policy.overlap_score_credit_decay
        self.prefill_scale, self.request_weight = policy.prefill_load_scale, policy.decode_active_request_weight
        self.temperature = policy.router_temperature

    cdef int prepare(self, Pool pool, Request request) except -1:
        pool.index.collect()
        self.least_work = INT64_MAX
        for candidate in pool.candidates():
            self.least_work = min(self.least_work, (<Worker>candidate).prefill_work)
        return 0

    cdef double score(self, Pool pool, Request request, Worker worker) noexcept:
        cdef double prefill = 0, decode = 0, credit
        if worker.kind != DECODE:
            credit = self.credit * request.to_tokens(pool.index.matches.lengths[worker.slot])
            credit /= 1 + self.credit_decay * (worker.prefill_work - self.least_work) / max(1, request.num_tokens)
            prefill = self.prefill_scale * max(0.0, worker.prefill_work + request.num_tokens - credit)
        if worker.kind != PREFILL:
            decode = worker.open_tokens
        return (prefill + decode) / self.tokens_per_block + self.request_weight * worker.open_routes

    cdef Worker choose(self, Pool pool, Request request):
        """Above temperature 0, a softmax over the costs, scaled to a range of 1."""
        cdef Worker chosen = Selector.choose(self, pool, request)
        cdef double least = self.score(pool, request, chosen), spread = 0, total = 0, weight
        if not self.temperature:
            return chosen
        for candidate in pool.candidates():
            spread = max(spread, self.score(pool, request, <Worker>candidate) - least)
        for candidate in pool.candidates():
            weight = self.score(pool, request, <Worker>candidate) - least
            weight = exp(-weight / spread / self.temperature) if 0 < spread < INFINITY else 1
            total += weight
            if pool.guard.random_fraction() * total < weight:
                chosen = <Worker>candidate
        return chosen
