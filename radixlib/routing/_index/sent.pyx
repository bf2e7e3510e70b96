"""The approximate index: the prompts that each worker was sent, trimmed as its cache would trim them."""

cimport cython
from libc.math cimport llround
from libc.stdint cimport INT64_MAX

from radixlib._core.heap cimport HeapEntry
from radixlib._core.tree cimport NO_NODE, ROOT, Edge, TreeNode
from radixlib.routing._index.holdings cimport REVIVED, HeldNode, HoldingId


cdef enum:
    CHARACTER_WEIGHT = 256

# An insert tries to merge only nodes with at most this many holders, since trying visits them all.
cdef int32_t FEW_HOLDERS = 8
# The most holdings that one call trims: a fraction of a millisecond.
cdef int TRIMS_PER_CALL = 256
# The holdings whose ages are looked at. Any further tokens are taken to be as old as the last of them.
cdef int AGES_SAMPLED = 32
# The rank in `by_age` of a holder that has forgotten holdings to free.
cdef int64_t FORGOTTEN = -1

# What the allocator takes for the shortest key, and Python for a namespace.
cdef int64_t KEY_BYTES = 32
cdef int64_t SPACE_BYTES = 256
# Long prompts need a small part of this. Short ones reach it first, since a node may stand for one character.
cdef double OVERHEAD_PER_UNIT = 2
cdef double LEAST_OVERHEAD = 16 << 20


@cython.final
cdef class SentIndex:
    def __cinit__(self, int64_t block_size, double chars_per_token):
        cdef int64_t shared_size = block_size if block_size > 1 else SHARED_BLOCK_SIZE
        self.shared = Symbols(shared_size, max(1, llround(shared_size * chars_per_token)))
        self.symbols = self.shared if block_size > 1 else Symbols(1, 1)
        self.holdings = Holdings(self.symbols.width)
        self.tree = self.holdings.tree
        self.by_age = Heap()
        self.max_size = self.max_overhead = INT64_MAX
        self.weights[0], self.weights[1] = max(1, llround(CHARACTER_WEIGHT * chars_per_token)), CHARACTER_WEIGHT

    cdef int add_holder(self, int32_t holder, int64_t capacity) except -1:
        self.holdings.reserve_holders(holder + 1)
        self.by_age.reserve(self.holdings.holder_capacity)
        self.set_capacity(holder, capacity)
        self.holdings.holders[holder].live_from = self.last_stamp + 1
        self.doubt_events(holder)
        return 0

    cdef void doubt_events(self, int32_t holder) noexcept:
        cdef SentWorker* state = &self.holdings.holders[holder]
        state.trusted_from, state.link_epoch = 0, state.link_epoch + 1 or 1

    cdef void set_chars_per_token(self, double chars_per_token) noexcept:
        cdef int64_t before = self.weights[0], text, claimed_text
        cdef SentWorker* state
        cdef Py_ssize_t holder
        self.weights[0] = max(1, llround(CHARACTER_WEIGHT * chars_per_token))
        for holder in range(self.holdings.holder_capacity):
            state = &self.holdings.holders[holder]
            text, claimed_text = CHARACTER_WEIGHT * state.text_length, CHARACTER_WEIGHT * state.claimed_text_length
            state.weight = text + (state.weight - text) // before * self.weights[0]
            state.claimed_weight = claimed_text + (state.claimed_weight - claimed_text) // before * self.weights[0]

    cdef void set_capacity(self, int32_t holder, int64_t capacity) noexcept:
        cdef bint is_bounded = 0 < capacity < INT64_MAX // self.weights[0]
        self.holdings.holders[holder].max_weight = capacity * self.weights[0] if is_bounded else INT64_MAX

    cdef void clear_holder(self, int32_t holder) noexcept:
        self.holdings.holders[holder].live_from = self.last_stamp + 1
        if self.holdings.holders[holder].oldest:
            self.by_age.put(holder, FORGOTTEN, 0)
            self.trim_all()

    cdef int locate(self, object space) except -1:
        self.space, self.trusts_all = space, self.symbols.is_text
        self.reached = self.tree.descend(ROOT, space, self.symbols.data, self.symbols.count)
        return 0

    cdef Symbols to_share(self):
        if self.shared is not self.symbols:
            self.shared.encode_exact(self.symbols)
        return self.shared

    cdef int64_t matched(self, int32_t holder) noexcept:
        cdef NodeId node = self.reached.node
        cdef HoldingId holding
        while node != ROOT:
            holding = self.holdings.find(node, holder)
            if holding and self.trusts(&self.holdings.records[holding]):
                return self.length_at(self.holdings.records[holding].depth)
            node = self.tree.at(node).parent
        return 0

    cdef void collect(self, Matches matches) noexcept:
        cdef NodeId node = self.reached.node
        cdef Py_ssize_t seen = 0
        cdef Holding* record
        cdef HoldingId holding
        while node != ROOT:
            # Whoever holds a node holds its parent, so a parent with no more holders has no news.
            if self.holdings.at(node).holder_count > seen:
                holding, seen = self.holdings.at(node).first, 0
                while holding:
                    record = &self.holdings.records[holding]
                    if self.trusts(record):
                        matches.note(record.holder, self.length_at(record.depth))
                        seen += 1
                    holding = record.next
            node = self.tree.at(node).parent

    cdef int insert(self, int32_t holder, int64_t stamp, double now, Placement* placement) except -1:
        cdef HoldingId holding = hold_path(self, make_path(self, holder), holder, stamp, now)
        placement[0] = Placement(stamp, holding, self.holdings.records[holding].lifetimes if holding else 0, True)
        self.last_stamp = stamp
        if not self.by_age.holds(holder):
            self.by_age.put(holder, stamp, 0)
        return 0

    cdef int restore(self, int32_t holder, double used_at) except -1:
        cdef Holdings holdings = self.holdings
        cdef int64_t stamp = holdings.holders[holder].live_from
        cdef NodeId node = make_path(self, holder)
        cdef HoldingId oldest = holdings.holders[holder].oldest, holding = 0, tip = 0
        if oldest:
            used_at = min(used_at, holdings.records[oldest].used_at)
        while node != ROOT and not holdings.find(node, holder):
            holding = add_holding(self, node, holder, holding)
            holdings.records[holding].stamp, holdings.records[holding].used_at = stamp, used_at
            tip, node = tip or holding, self.tree.at(node).parent
        if not tip:
            return 0
        self.last_stamp = max(self.last_stamp, stamp)  # or clearing the holder would spare it
        self.by_age.put(holder, stamp, microseconds(used_at))
        cdef Placement placement = Placement(stamp, tip, holdings.records[tip].lifetimes, True)
        self.confirm(holder, &placement)
        return 0

    cdef bint has_room(self, int32_t holder) noexcept:
        cdef SentWorker* state = &self.holdings.holders[holder]
        if state.weight - state.claimed_weight >= state.max_weight:
            return False
        return self.size < self.max_size and self.overhead() < self.max_overhead

    cdef void confirm(self, int32_t holder, const Placement* placement) noexcept:
        cdef HoldingId tip = tip_of(self, holder, placement), holding = tip
        cdef Py_ssize_t confirmed = 0
        while holding and self.holdings.records[holding].claims:
            set_claims(self, &self.holdings.records[holding], 0)
            holding = self.holdings.above(holding)
            confirmed += 1
        if not confirmed:
            return
        cdef NodeId node = self.holdings.records[tip].node, parent
        for _ in range(confirmed):
            parent = self.tree.at(node).parent
            if parent == ROOT:
                break
            if self.holdings.at(parent).holder_count > FEW_HOLDERS or not merge_with_child(self, parent):
                node = parent
        self.trim(holder)

    cdef void withdraw(self, int32_t holder, const Placement* placement) noexcept:
        cdef HoldingId following = tip_of(self, holder, placement), holding
        cdef Holding* record
        while following and self.holdings.records[following].claims:
            holding, following = following, self.holdings.above(following)
            record = &self.holdings.records[holding]
            if record.claims == 1:
                shorten(self, holding, 0)
            elif record.claims == REVIVED + 1:  # older holdings may hang below it, so it waits its turn to be trimmed
                set_claims(self, record, 0)
                record.stamp = 0
            else:
                record.claims -= 1

    cdef void touch(self, int32_t holder, const Placement* placement, double now) noexcept:
        cdef HoldingId holding = tip_of(self, holder, placement)
        while holding:
            self.holdings.make_newest(holding)
            self.holdings.records[holding].used_at = now
            holding = self.holdings.above(holding)

    cdef void leave_to_links(self, int32_t holder, const Placement* placement) noexcept:
        cdef HoldingId holding = tip_of(self, holder, placement)
        while holding and self.holdings.records[holding].stamp == placement.stamp:
            self.holdings.records[holding].linked_in = self.holdings.holders[holder].link_epoch
            holding = self.holdings.above(holding)

    cdef int64_t held_tokens(self, int32_t holder) noexcept:
        return self.holdings.holders[holder].weight // self.weights[0]

    cdef int64_t unused_tokens(self, int32_t holder, double before, int64_t wanted) noexcept:
        cdef SentWorker* state = &self.holdings.holders[holder]
        cdef HoldingId holding = state.oldest
        cdef Holding* record
        cdef int64_t weight = 0, enough = min(wanted, INT64_MAX // self.weights[0]) * self.weights[0]
        while holding and weight < enough:
            record = &self.holdings.records[holding]
            if record.used_at >= before and record.stamp >= state.live_from:
                break
            weight += weight_of(self, record)
            holding = record.newer
        return weight // self.weights[0]

    cdef double recent_among_oldest(self, int32_t holder, int64_t tokens, double half_age) noexcept:
        cdef SentWorker* state = &self.holdings.holders[holder]
        cdef HoldingId holding = state.oldest
        cdef Holding* record
        cdef double left = tokens, recent = 0, recency = 0, taken
        for _ in range(AGES_SAMPLED):
            if not holding or left <= 0:
                break
            record = &self.holdings.records[holding]
            recency = half_age / (half_age + self.last_stamp - record.stamp) if record.stamp >= state.live_from else 0
            taken = min(left, weight_of(self, record) / <double>self.weights[0])
            recent, left, holding = recent + recency * taken, left - taken, record.newer
        return recent + recency * max(0.0, left)

    cdef void trim(self, int32_t holder) noexcept:
        cdef SentWorker* state = &self.holdings.holders[holder]
        cdef int64_t weight, excess
        for _ in range(TRIMS_PER_CALL):
            excess = state.weight - state.claimed_weight - state.max_weight
            if excess <= 0:
                break
            weight = self.weights[self.holdings.at(self.holdings.records[state.oldest].node).is_text]
            shorten(self, state.oldest, depth_without(self, state.oldest, (excess - 1) // weight + 1))
        self.trim_all()

    cdef bint trim_all(self) noexcept:
        for _ in range(TRIMS_PER_CALL):
            if not self.by_age.size:
                return False
            if self.by_age.entries[0].major == FORGOTTEN:
                free_forgotten(self)
            elif self.overhead() > self.max_overhead:
                trim_oldest(self, INT64_MAX)
            elif self.size > self.max_size:
                trim_oldest(self, self.size - self.max_size)
            else:
                return False
        return True

    cdef int64_t overhead(self) noexcept:
        return (
            self.tree.node_count * (self.tree.record_size + 4 * sizeof(Edge) + KEY_BYTES)
            + self.holdings.count * (sizeof(Holding) + sizeof(HoldingId))
            + self.head_symbols * 4 * self.symbols.width
            + len(self.tree.spaces) * SPACE_BYTES
        )


cdef int64_t overhead_for(double size) noexcept:
    return <int64_t>min(max(OVERHEAD_PER_UNIT * size, LEAST_OVERHEAD), INT64_MAX // 2)


cdef inline HoldingId tip_of(SentIndex index, int32_t holder, const Placement* placement) noexcept:
    """0 if it has been trimmed, forgotten, or merged into a later and longer prompt's."""
    if not placement.tip or placement.stamp < index.holdings.holders[holder].live_from:
        return 0
    return placement.tip if index.holdings.records[placement.tip].lifetimes == placement.lifetimes else 0


cdef inline void count_growth(SentIndex index, NodeId node, int32_t old_depth, int32_t depth) noexcept:
    index.size += length_between(index, node, old_depth, depth)
    index.head_symbols += head_between(index, node, old_depth, depth)


cdef inline void add_weight(SentIndex index, const Holding* record, int64_t weight, int64_t claimed_weight) noexcept:
    cdef SentWorker* state = &index.holdings.holders[record.holder]
    state.weight += weight
    state.claimed_weight += claimed_weight
    if index.holdings.at(record.node).is_text:
        state.text_length += weight // CHARACTER_WEIGHT
        state.claimed_text_length += claimed_weight // CHARACTER_WEIGHT


cdef inline void set_depth(SentIndex index, Holding* record, int32_t depth) noexcept:
    cdef int64_t gained = weight_between(index, record.node, record.depth, depth)
    add_weight(index, record, gained, gained if record.claims else 0)
    record.depth = depth


cdef inline void set_claims(SentIndex index, Holding* record, int32_t claims) noexcept:
    add_weight(index, record, 0, ((claims != 0) - (record.claims != 0)) * weight_of(index, record))
    record.claims = claims


# Growing


cdef NodeId split(SentIndex index, NodeId node, int32_t depth) except -1:
    cdef Holdings holdings = index.holdings
    holdings.reserve(holdings.at(node).holder_count)
    cdef NodeId parent = index.tree.split(node, depth - start_of(index, node))
    cdef HoldingId holding, following = holdings.at(node).first
    cdef Holding* lower
    cdef Holding* upper
    holdings.at(parent)[0] = HeldNode(0, 0, 0, holdings.at(node).is_text)
    while following:
        holding, following = following, holdings.records[following].next
        if holdings.records[holding].depth <= depth:
            holdings.move(holding, parent)
        else:
            lower = &holdings.records[holding]
            upper = &holdings.records[holdings.add(parent, lower.holder, holding)]
            upper.stamp, upper.used_at, upper.claims, upper.depth = lower.stamp, lower.used_at, lower.claims, depth
            upper.linked_in = lower.linked_in
    return parent


cdef NodeId add_leaf(SentIndex index, NodeId parent) except -1:
    cdef Symbols symbols = index.symbols
    cdef int32_t start = index.reached.depth
    cdef NodeId leaf = index.tree.add_leaf(
        parent, index.space, symbols.data + start * symbols.width, symbols.count - start
    )
    index.holdings.at(leaf).is_text = symbols.is_text
    count_growth(index, leaf, start, symbols.count)
    return leaf


cdef NodeId make_path(SentIndex index, int32_t holder) except -1:
    """The node in which the located prompt now ends, with room for a holding on each node that the holder lacks."""
    cdef NodeId node = index.reached.node, tip = node
    cdef HoldingId holding = 0
    cdef Py_ssize_t missing = 0
    while node != ROOT:
        holding = index.holdings.find(node, holder)
        if holding:
            break
        node = index.tree.at(node).parent
        missing += 1
    # What the holder had of a node must stay apart from what it gains, which may be withdrawn.
    if holding and index.holdings.records[holding].depth < min(index.tree.at(node).depth, index.reached.depth):
        split(index, node, index.holdings.records[holding].depth)
    if index.reached.depth < index.tree.at(tip).depth:
        tip = split(index, tip, index.reached.depth)
    index.holdings.reserve(missing + 2)
    if index.reached.depth < index.symbols.count:
        tip = add_leaf(index, tip)
    return tip


cdef inline HoldingId add_holding(SentIndex index, NodeId node, int32_t holder, HoldingId older) noexcept:
    """Of the whole node, with one claim."""
    cdef HoldingId holding = index.holdings.add(node, holder, older)
    cdef Holding* record = &index.holdings.records[holding]
    record.depth, record.claims = start_of(index, node), 1
    set_depth(index, record, index.tree.at(node).depth)
    return holding


cdef HoldingId hold_path(SentIndex index, NodeId tip, int32_t holder, int64_t stamp, double now) noexcept:
    """Returns the holding of `tip`."""
    cdef Holdings holdings = index.holdings
    cdef NodeId node = tip, child = NO_NODE
    cdef HoldingId holding, deepest = 0
    cdef Holding* record
    while node != ROOT:
        holding = holdings.find(node, holder)
        if holding:
            holdings.make_newest(holding)
            record = &holdings.records[holding]
            if record.claims and record.stamp >= holdings.holders[holder].live_from:
                record.claims += 1
            elif not index.trusts(record):
                set_claims(index, record, REVIVED + 1)
        else:
            holding = add_holding(index, node, holder, holdings.holders[holder].newest)
            record = &holdings.records[holding]
        record.stamp, record.used_at, record.linked_in = stamp, now, 0
        deepest = deepest or holding
        if child == NO_NODE or holdings.at(node).holder_count > FEW_HOLDERS or not merge_with_child(index, node):
            child = node
        node = index.tree.at(child).parent
    return deepest


# Shrinking


cdef bint merge_with_child(SentIndex index, NodeId node) noexcept:
    """A node whose every holder last used it together with its only child says nothing of its own."""
    cdef Holdings holdings = index.holdings
    cdef NodeId child = index.tree.at(node).first_child
    if node == ROOT or child == NO_NODE or not index.tree.is_only_child(child):
        return False
    if holdings.at(node).holder_count != holdings.at(child).holder_count:
        return False
    cdef HoldingId holding = holdings.at(child).first
    cdef Holding* above
    while holding:
        above = &holdings.records[holdings.find(node, holdings.records[holding].holder)]
        if above.stamp != holdings.records[holding].stamp or above.claims != holdings.records[holding].claims:
            return False
        if above.linked_in != holdings.records[holding].linked_in:
            return False
        holding = holdings.records[holding].next
    try:
        index.tree.absorb_parent(child)
    except MemoryError:  # two nodes do as well as one
        return False
    while holdings.at(node).first:  # a freed record keeps its claimed bytes
        holdings.drop(holdings.at(node).first)
    return True


cdef inline int32_t depth_without(SentIndex index, HoldingId holding, int64_t length) noexcept:
    cdef Holding* record = &index.holdings.records[holding]
    cdef bint is_text = index.holdings.at(record.node).is_text
    return index.symbols.depth_within(max(0, index.symbols.length_at(record.depth, is_text) - length), is_text)


cdef void shorten(SentIndex index, HoldingId holding, int32_t depth) noexcept:
    """Cut a holding that has none below it back to `depth`, and its node to what anyone still holds."""
    cdef NodeId node = index.holdings.records[holding].node
    cdef TreeNode* record = index.tree.at(node)
    cdef int32_t start = start_of(index, node), kept
    cdef NodeId parent = record.parent
    set_depth(index, &index.holdings.records[holding], max(depth, start))
    if depth <= start:
        index.holdings.drop(holding)
    if record.first_child != NO_NODE:
        merge_with_child(index, node)
        return
    kept = deepest_hold(index, node, 0)
    if kept < record.depth:
        count_growth(index, node, record.depth, kept)
        index.tree.trim(node, record.depth - kept)
        if kept == start:
            merge_with_child(index, parent)


cdef void free_forgotten(SentIndex index) noexcept:
    """One step. What a holder has forgotten is older than all else that it holds."""
    cdef int32_t holder = index.by_age.first()
    cdef SentWorker* state = &index.holdings.holders[holder]
    if state.oldest and index.holdings.records[state.oldest].stamp < state.live_from:
        shorten(index, state.oldest, 0)
    else:
        index.by_age.put(holder, 0, 0)


cdef void trim_oldest(SentIndex index, int64_t excess) noexcept:
    """One step towards a size that is smaller by `excess`."""
    cdef int32_t holder = index.by_age.first(), shared
    cdef HoldingId holding = index.holdings.holders[holder].oldest
    cdef Holding* record = &index.holdings.records[holding]
    cdef HeapEntry first = index.by_age.entries[0]
    if not holding:
        index.by_age.discard(holder)
    elif record.stamp > first.major or (record.stamp == first.major and microseconds(record.used_at) > first.minor):
        index.by_age.put(holder, record.stamp, microseconds(record.used_at))  # restored holdings share their stamps
    else:
        shared = deepest_hold(index, record.node, holding)
        if shared >= record.depth:
            shorten(index, holding, 0)
        else:
            shorten(index, holding, max(shared, depth_without(index, holding, excess)))
