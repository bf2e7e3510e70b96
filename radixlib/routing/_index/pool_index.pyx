"""A pool's two indexes as one: what each worker was sent, corrected by what it has announced."""

cimport cython
from libc.math cimport ceil, fabs
from libc.stdint cimport INT64_MAX, uint64_t

from radixlib._core.event_types cimport AllBlocksCleared, BlockRemoved, EventsMissed
from radixlib._core.kernels cimport mix
from radixlib._core.tree cimport ROOT
from radixlib.routing._index.fading cimport fading_add_text, fading_value
from radixlib.routing._index.openings cimport locate_sealed
from radixlib.routing._index.prompts cimport digest_namespace
from radixlib.routing._index.sent cimport overhead_for
from radixlib.routing._index.sent_check cimport check_sent


# The tokens or characters that an index keeps for all workers of unknown capacity together.
cdef int64_t DEFAULT_MAX_SIZE = 1 << 26
# However large the capacities, nodes take no more bytes than this unless the policy sets a size.
cdef int64_t MOST_OVERHEAD = 512 << 20
# The configured characters for a token count as much as a prompt of so many tokens does.
cdef double ASSUMED_TOKENS = 1024
# The learnt figure moves in steps of this share, since each step weighs every worker's text anew.
cdef double LEAST_CHANGE = 0.02


@cython.final
cdef class PoolIndex:
    def __cinit__(self, double chars_per_token, Copies event_copies):
        self.chars_per_token, self.event_copies = chars_per_token, event_copies
        self.capacities, self.matches = {}, Matches()
        self.learnt_chars_per_token = chars_per_token
        self.counted_text = Fading(chars_per_token * ASSUMED_TOKENS, ASSUMED_TOKENS)

    cdef SentIndex sent_for(self, int64_t block_size):
        if block_size == self.block_size:
            return self.sent
        return self.new_sent(block_size) if block_size else None

    cdef SentIndex new_sent(self, int64_t block_size):
        cdef SentIndex sent = SentIndex(block_size, self.chars_per_token)
        sent.set_chars_per_token(self.learnt_chars_per_token)
        sent.last_stamp = self.last_stamp  # open routes' placements were in another index
        for slot, capacity in self.capacities.items():
            sent.add_holder(slot, capacity)
        return sent

    cdef void adopt(self, SentIndex sent, int64_t block_size, int64_t max_size) noexcept:
        self.sent, self.block_size, self.max_size = sent, block_size, max_size
        if self.tagged is not None:
            self.tagged.sent = sent
        fit(self)

    cdef int add_worker(self, int32_t slot, int64_t capacity) except -1:
        self.matches.reserve(slot + 1)
        if self.sent is not None:
            self.sent.add_holder(slot, capacity)
        self.capacities[slot] = capacity
        count_capacity(self, capacity, 1)
        fit(self)
        return 0

    cdef int remove_worker(self, int32_t slot) except -1:
        count_capacity(self, self.capacities.pop(slot), -1)
        self.clear_worker(slot)
        if self.tagged is not None:
            self.tagged.followed.pop(slot, None)
            self.tagged.chains.remove_worker(slot)
        fit(self)
        return 0

    cdef int set_capacity(self, int32_t slot, int64_t capacity) except -1:
        count_capacity(self, self.capacities[slot], -1)
        count_capacity(self, capacity, 1)
        self.capacities[slot] = capacity
        if self.sent is not None:
            self.sent.set_capacity(slot, capacity)
            self.sent.trim(slot)
        fit(self)
        return 0

    cdef void clear_worker(self, int32_t slot) noexcept:
        if self.sent is not None:
            self.sent.clear_holder(slot)
        if self.announced is not None:
            self.announced.remove_worker(slot)

    cdef int apply_events(self, int32_t slot, list events, int64_t unfinished_from, double now) except -1:
        if self.tagged is None:
            self.tagged = TaggedPrompts(AnnouncedIndex(self.event_copies))
            self.announced, self.tagged.sent = self.tagged.announced, self.sent
            self.tagged.chars_per_token = &self.counted_text
            fit(self)
        self.announced.apply(slot, events)
        self.tagged.follow(slot)
        if self.sent is None:
            return 0
        for event in events:
            if type(event) is AllBlocksCleared:
                self.sent.clear_holder(slot)
            elif type(event) is EventsMissed:
                self.sent.doubt_events(slot)
            elif type(event) is BlockRemoved:
                # What was sent is taken on trust until the engine removes something. By then it has announced every
                # prompt that it has finished, and only its own word counts for those.
                self.sent.holdings.holders[slot].trusted_from = unfinished_from
        if self.announced.misses_blocks_of(slot):
            # Its events miss too many blocks, so keep matching on what we sent it.
            self.sent.holdings.holders[slot].trusted_from = 0
        self.tagged.hear(slot, events, now, self.seals_openings)
        return 0

    cdef void count_text(self, int64_t length, int64_t tokens) noexcept:
        fading_add_text(&self.counted_text, length, tokens)

    cdef int locate(self, Prompt prompt, object model, object namespace) except -1:
        self.announced_matches = None
        if prompt.text is not None:
            follow_counts(self)
            self.tokens = <int64_t>ceil(prompt.length / self.learnt_chars_per_token)
        if self.sent is None:
            return 0
        self.sent.symbols.encode(prompt)
        self.sent.locate(space_of(prompt.text is not None, model, namespace))
        self.matched_elsewhere = (
            self.seals_openings and self.sent.symbols.width > 1 and locate_sealed(self.sent, self.has_short_openings)
        )
        if self.announced is None:
            return 0
        if prompt.text is not None:
            return match_text(self, prompt.text)
        if namespace is not None and not self.announced.has_namespaces:
            self.sent.trusts_all = True  # the engines are not told of namespaces, or are too old to announce them
        if self.announced.match_tiers(namespace, prompt.ids.data, prompt.length):
            self.announced_matches = self.announced.matches
        return 0

    cdef int64_t matched(self, int32_t slot) noexcept:
        if self.sent is None:
            return 0
        cdef int64_t length = self.sent.matched(slot)
        if self.announced_matches is None or slot >= self.announced_matches.capacity:
            return length
        return max(length, <int64_t>self.announced_matches.lengths[slot])

    cdef void collect(self) noexcept:
        cdef Py_ssize_t i
        self.matches.clear()
        if self.sent is None:
            return
        self.sent.collect(self.matches)
        for i in range(0 if self.announced_matches is None else self.announced_matches.count):
            slot = self.announced_matches.found[i]
            self.matches.note(slot, self.announced_matches.lengths[slot])

    cdef int insert(self, int32_t slot, int64_t stamp, double now, Placement* placement) except -1:
        placement.tip, self.last_stamp = 0, stamp
        cdef SentIndex sent = self.sent
        if sent is None:
            return 0
        if self.matched_elsewhere:
            sent.reached = sent.tree.descend(ROOT, sent.space, sent.symbols.data, sent.symbols.count)
        return sent.insert(slot, stamp, now, placement)

    cdef void trim(self) noexcept:
        if self.sent is not None:
            self.sent.trim_all()

    cdef void confirm(self, int32_t slot, Placement* placement) noexcept:
        if self.sent is not None and placement.is_open:
            self.sent.confirm(slot, placement)
        placement.is_open = False

    cdef void withdraw(self, int32_t slot, Placement* placement) noexcept:
        if self.sent is not None and placement.is_open:
            self.sent.withdraw(slot, placement)
        placement.is_open, placement.tip = False, 0

    cdef void release(self, int32_t slot, Placement* placement, double now) noexcept:
        if self.follows_releases and self.sent is not None:
            self.sent.touch(slot, placement, now)
        self.confirm(slot, placement)

    cdef int64_t size(self) noexcept:
        return 0 if self.sent is None else self.sent.size

    cdef int check(self) except -1:
        if self.sent is not None:
            check_sent(self.sent)
        if self.announced is not None:
            self.announced.check()
            self.tagged.links.check()
        return 0


cdef int match_text(PoolIndex index, str text) except -1:
    """Links know tokens. They become characters at the prompt's own rate, like every other match of a text."""
    if not index.tagged.match(text, index.learnt_chars_per_token):
        return 0
    cdef Matches linked = index.tagged.links.matches, matches = index.tagged.in_characters
    cdef double tokens = index.tagged.links.tokens
    cdef Py_ssize_t i
    for i in range(linked.count):
        tokens = max(tokens, linked.lengths[linked.found[i]])
    index.tokens, index.announced_matches = max(1, <int64_t>ceil(tokens)), matches
    matches.clear()
    for i in range(linked.count):
        tokens = linked.lengths[linked.found[i]] + 0.5
        matches.note(linked.found[i], min(<Py_ssize_t>ceil(tokens * len(text) / index.tokens), len(text)))
    return 0


cdef inline void follow_counts(PoolIndex index) noexcept:
    cdef double learnt = max(0.01, min(fading_value(&index.counted_text), 1024.0))
    if fabs(learnt - index.learnt_chars_per_token) < LEAST_CHANGE * learnt:
        return
    index.learnt_chars_per_token = learnt
    if index.sent is not None:
        index.sent.set_chars_per_token(learnt)
        for slot, capacity in index.capacities.items():
            index.sent.set_capacity(slot, capacity)
    fit(index)


cdef inline object space_of(bint is_text, object model, object namespace):
    """A digest, so that replicas can share it, with `is_text` as its lowest bit. 0 is None, the tree's fastest."""
    if model is None and namespace is None:
        return 1 if is_text else None
    cdef uint64_t digest = mix(mix(digest_namespace(model) + 1) ^ digest_namespace(namespace))
    return (digest << 1 | is_text) or None


cdef inline void count_capacity(PoolIndex index, int64_t capacity, int sign) noexcept:
    index.total_capacity += sign * capacity
    index.without_capacity += sign * (capacity == 0)


cdef void fit(PoolIndex index) noexcept:
    if index.sent is None:
        return
    cdef double known = ceil(index.total_capacity * max(1.0, index.chars_per_token, index.learnt_chars_per_token))
    if index.max_size >= 0:
        index.sent.max_size, index.sent.max_overhead = index.max_size, overhead_for(index.max_size)
    else:
        index.sent.max_size = <int64_t>min(known + DEFAULT_MAX_SIZE, INT64_MAX // 2)
        known += DEFAULT_MAX_SIZE if index.without_capacity else 0
        index.sent.max_overhead = min(overhead_for(known), MOST_OVERHEAD)
    if index.tagged is not None:  # twice as many, since links of evicted blocks are found only in time
        index.tagged.links.max_count = 2 * index.sent.max_size // index.sent.shared.blocks[True]
    index.sent.trim_all()
