"""The approximate index: the prompts that each worker was sent, trimmed as its cache would trim them."""

cimport cython
from libc.math cimport exp, llround
from libc.stdint cimport INT64_MAX

from radixlib._core.tree cimport NO_NODE, ROOT, TreeNode
from radixlib.routing._index.holdings cimport HeldNode, HoldingId, SentWorker

from radixlib.errors import RadixError


cdef int64_t CHARACTER_WEIGHT = 256
# An insert tries to merge only nodes with at most this many holders, since trying visits them all.
cdef int32_t FEW_HOLDERS = 8
# The space of text with no model and no namespace. No other space is a str.
cdef str PLAIN_TEXT = "text"


@cython.final
cdef class SentIndex:
    def __cinit__(self, int64_t block_size, double chars_per_token):
        self.symbols = Symbols(block_size, 1 if block_size == 1 else max(1, llround(block_size * chars_per_token)))
        self.holdings = Holdings(self.symbols.width)
        self.tree = self.holdings.tree
        self.by_age = Heap()
        self.max_size = INT64_MAX
        self.weights[0], self.weights[1] = max(1, llround(CHARACTER_WEIGHT * chars_per_token)), CHARACTER_WEIGHT
        self.fork_memory = 1

    cdef int add_holder(self, int32_t holder, int64_t capacity) except -1:
        self.holdings.reserve_holders(holder + 1)
        self.by_age.reserve(self.holdings.holder_capacity)
        cdef bint is_bounded = 0 < capacity < INT64_MAX // self.weights[0]
        self.holdings.holders[holder].max_weight = capacity * self.weights[0] if is_bounded else INT64_MAX
        self.holdings.holders[holder].trusted_from = 0
        return 0

    cdef void clear_holder(self, int32_t holder) noexcept:
        while self.holdings.holders[holder].oldest:
            shorten(self, self.holdings.holders[holder].oldest, 0)

    cdef int locate(self, Prompt prompt, object model, object namespace) except -1:
        self.symbols.encode(prompt)
        self.trusts_all = self.symbols.is_text
        if model is None and namespace is None:
            self.space = PLAIN_TEXT if self.symbols.is_text else None
        else:
            self.space = (self.symbols.is_text, model, namespace)
        self.reached = self.tree.descend(ROOT, self.space, self.symbols.data, self.symbols.count)
        return 0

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

    cdef int32_t insert(self, int32_t holder, int64_t stamp) except -1:
        cdef NodeId node = self.reached.node, tip = node
        cdef HoldingId holding = 0
        cdef Py_ssize_t missing = 0
        while node != ROOT:
            holding = self.holdings.find(node, holder)
            if holding:
                break
            node = self.tree.at(node).parent
            missing += 1
        cdef int32_t depth_before = min(self.holdings.records[holding].depth, self.reached.depth) if holding else 0
        cdef bint splits = self.reached.within < self.tree.at(tip).length
        self.holdings.reserve(missing + 2 + (self.holdings.at(tip).holder_count if splits else 0))
        if splits:
            tip = split(self, tip, self.reached.within)
        self.stopped_at = ROOT if self.reached.depth < self.symbols.count else tip
        if self.reached.depth < self.symbols.count:
            tip = add_leaf(self, tip, stamp)
        hold_path(self, tip, holder, stamp)
        if not self.by_age.holds(holder):
            self.by_age.put(holder, stamp, 0)
        return depth_before

    cdef void trim(self, int32_t holder) noexcept:
        cdef SentWorker* state = &self.holdings.holders[holder]
        cdef int64_t weight, excess
        while state.weight > state.max_weight:
            weight = self.weights[self.holdings.at(self.holdings.records[state.oldest].node).is_text]
            excess = (state.weight - state.max_weight - 1) // weight + 1
            shorten(self, state.oldest, depth_without(self, state.oldest, excess))
        self.trim_all()

    cdef void trim_all(self) noexcept:
        while self.size > self.max_size:
            trim_oldest(self)

    cdef void withdraw(self, int32_t holder, int64_t stamp, int32_t depth_before) noexcept:
        cdef Holding* records = self.holdings.records
        cdef HoldingId holding = self.holdings.holders[holder].newest, deepest = 0
        while holding and records[holding].stamp >= stamp:
            deepest, holding = holding, records[holding].older
        holding = deepest if deepest and records[deepest].stamp == stamp else 0
        while holding and records[holding].depth > depth_before:
            deepest, holding = holding, records[holding].newer
            if holding and records[holding].stamp != stamp:
                holding = 0
            shorten(self, deepest, depth_before)

    cdef double recent_forks(self, NodeId node, int64_t stamp) noexcept:
        cdef HeldNode* held = self.holdings.at(node)
        return held.forks * exp((held.forked_at - stamp) / self.fork_memory) if held.forks else 0

    cdef void add_forks(self, NodeId node, double forks, int64_t stamp) noexcept:
        self.holdings.at(node).forks = self.recent_forks(node, stamp) + forks
        self.holdings.at(node).forked_at = stamp

    cdef int check(self) except -1:
        cdef NodeId node = self.tree.next_below(ROOT, ROOT, True)
        cdef int64_t size = 0
        cdef Py_ssize_t by_node = 0, by_holder = 0
        cdef int32_t holder
        self.tree.check()
        while node != NO_NODE:
            by_node += check_node(self, node)
            size += length_between(self, node, start_of(self, node), self.tree.at(node).depth)
            node = self.tree.next_below(ROOT, node, True)
        for holder in range(self.holdings.holder_capacity):
            by_holder += check_holder(self, holder)
        if not by_node == by_holder == self.holdings.count or not size == self.size <= self.max_size:
            raise RadixError(f"the index counts size {self.size}, but has {size}, in {by_node} or {by_holder} holdings")
        return 0


cdef inline int32_t start_of(SentIndex index, NodeId node) noexcept:
    return index.tree.at(node).depth - index.tree.at(node).length


cdef inline int64_t length_between(SentIndex index, NodeId node, int32_t start, int32_t end) noexcept:
    cdef bint is_text = index.holdings.at(node).is_text
    return index.symbols.length_at(end, is_text) - index.symbols.length_at(start, is_text)


cdef inline void set_depth(SentIndex index, Holding* record, int32_t depth) noexcept:
    cdef int64_t gained = length_between(index, record.node, record.depth, depth)
    index.holdings.holders[record.holder].weight += gained * index.weights[index.holdings.at(record.node).is_text]
    record.depth = depth


# Growing


cdef NodeId split(SentIndex index, NodeId node, int32_t head) except -1:
    cdef Holdings holdings = index.holdings
    cdef NodeId parent = index.tree.split(node, head)
    cdef int32_t depth = index.tree.at(parent).depth
    cdef HoldingId holding, following = holdings.at(node).first, upper
    holdings.at(parent)[0] = HeldNode(0, 0, 0, 0, 0, 0, 0, holdings.at(node).is_text)
    while following:
        holding, following = following, holdings.records[following].next
        if holdings.records[holding].depth <= depth:
            holdings.move(holding, parent)
        else:
            upper = holdings.add(parent, holdings.records[holding].holder, holding)
            holdings.records[upper].stamp, holdings.records[upper].depth = holdings.records[holding].stamp, depth
    return parent


cdef NodeId add_leaf(SentIndex index, NodeId parent, int64_t stamp) except -1:
    cdef Symbols symbols = index.symbols
    cdef int32_t start = index.reached.depth
    cdef NodeId leaf = index.tree.add_leaf(
        parent, index.space, symbols.data + start * symbols.width, symbols.count - start
    )
    index.holdings.at(leaf).is_text = symbols.is_text
    index.size += length_between(index, leaf, start, symbols.count)
    if parent != ROOT and not index.tree.is_only_child(leaf):
        index.add_forks(parent, 1, stamp)
    return leaf


cdef void hold_path(SentIndex index, NodeId tip, int32_t holder, int64_t stamp) noexcept:
    cdef Holdings holdings = index.holdings
    cdef NodeId node = tip, child = NO_NODE
    cdef HoldingId holding
    while node != ROOT:
        holding = holdings.find(node, holder)
        if holding:
            holdings.make_newest(holding)
        else:
            holding = holdings.add(node, holder, holdings.holders[holder].newest)
            holdings.records[holding].depth = start_of(index, node)
        holdings.records[holding].stamp = stamp
        set_depth(index, &holdings.records[holding], index.tree.at(node).depth)
        if child == NO_NODE or holdings.at(node).holder_count > FEW_HOLDERS or not merge_with_child(index, node):
            child = node
        node = index.tree.at(child).parent


# Shrinking


cdef bint merge_with_child(SentIndex index, NodeId node) noexcept:
    """A node whose every holder last used it together with its only child says nothing of its own."""
    cdef Holdings holdings = index.holdings
    cdef NodeId child = index.tree.at(node).first_child
    if node == ROOT or child == NO_NODE or not index.tree.is_only_child(child):
        return False
    if holdings.at(node).holder_count != holdings.at(child).holder_count:
        return False
    cdef HoldingId holding = holdings.at(child).first, above
    while holding:
        above = holdings.find(node, holdings.records[holding].holder)
        if holdings.records[above].stamp != holdings.records[holding].stamp:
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


cdef int32_t deepest_hold(SentIndex index, NodeId node, HoldingId besides) noexcept:
    cdef int32_t depth = start_of(index, node)
    cdef HoldingId holding = index.holdings.at(node).first
    while holding and depth < index.tree.at(node).depth:
        if holding != besides:
            depth = max(depth, index.holdings.records[holding].depth)
        holding = index.holdings.records[holding].next
    return depth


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
        index.size -= length_between(index, node, kept, record.depth)
        index.tree.trim(node, record.depth - kept)
        if kept == start:
            merge_with_child(index, parent)


cdef void trim_oldest(SentIndex index) noexcept:
    """One step towards `max_size`."""
    cdef int32_t holder = index.by_age.first(), shared
    cdef HoldingId holding = index.holdings.holders[holder].oldest
    cdef Holding* record = &index.holdings.records[holding]
    if not holding:
        index.by_age.discard(holder)
    elif record.stamp > index.by_age.entries[0].major:
        index.by_age.put(holder, record.stamp, 0)
    else:
        shared = deepest_hold(index, record.node, holding)
        if shared >= record.depth:
            shorten(index, holding, 0)
        else:
            shorten(index, holding, max(shared, depth_without(index, holding, index.size - index.max_size)))


# Checking


cdef Py_ssize_t check_node(SentIndex index, NodeId node) except -1:
    cdef Holdings holdings = index.holdings
    cdef NodeId parent = index.tree.at(node).parent
    cdef HoldingId holding = holdings.at(node).first, above
    cdef Holding* record
    cdef Py_ssize_t count = 0
    while holding:
        record = &holdings.records[holding]
        if holdings.find(node, record.holder) != holding or record.node != node:
            raise RadixError(f"a holding of node {node} cannot be found")
        if not start_of(index, node) < record.depth <= index.tree.at(node).depth:
            raise RadixError(f"a holding of node {node} ends outside it")
        above = holdings.find(parent, record.holder)
        if parent != ROOT and (
            not above
            or holdings.records[above].depth != start_of(index, node)
            or holdings.records[above].stamp < record.stamp
        ):
            raise RadixError(f"a holder of node {node} does not hold its parent, or used the parent earlier")
        holding = record.next
        count += 1
    if count != holdings.at(node).holder_count or deepest_hold(index, node, 0) != index.tree.at(node).depth:
        raise RadixError(f"node {node} is not covered by the holders that it counts")
    return count


cdef Py_ssize_t check_holder(SentIndex index, int32_t holder) except -1:
    cdef SentWorker* state = &index.holdings.holders[holder]
    cdef HoldingId holding = state.oldest
    cdef Holding* record
    cdef int64_t weight = 0, stamp = 0
    cdef Py_ssize_t count = 0
    while holding:
        record = &index.holdings.records[holding]
        if record.stamp < stamp or record.holder != holder:
            raise RadixError(f"the holdings of holder {holder} are out of order")
        weight += (
            length_between(index, record.node, start_of(index, record.node), record.depth)
            * index.weights[index.holdings.at(record.node).is_text]
        )
        stamp, holding = record.stamp, record.newer
        count += 1
    if not weight == state.weight <= state.max_weight:
        raise RadixError(f"holder {holder} counts weight {state.weight}, but has {weight} of {state.max_weight}")
    return count
