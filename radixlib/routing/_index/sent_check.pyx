"""Recomputing every count and link of the approximate index."""

from libc.stdint cimport int32_t, int64_t

from radixlib._core.tree cimport NO_NODE, ROOT, NodeId
from radixlib.routing._index.holdings cimport REVIVED, Holding, HoldingId, Holdings, SentWorker
from radixlib.routing._index.sent cimport deepest_hold, head_between, length_between, start_of, weight_of

from radixlib.errors import RadixError


cdef int check_sent(SentIndex index) except -1:
    cdef NodeId node = index.tree.next_below(ROOT, ROOT, True)
    cdef int64_t size = 0, head_symbols = 0
    cdef Py_ssize_t by_node = 0, by_holder = 0
    cdef int32_t holder
    index.tree.check()
    while node != NO_NODE:
        by_node += check_node(index, node)
        size += length_between(index, node, start_of(index, node), index.tree.at(node).depth)
        head_symbols += head_between(index, node, start_of(index, node), index.tree.at(node).depth)
        node = index.tree.next_below(ROOT, node, True)
    for holder in range(index.holdings.holder_capacity):
        by_holder += check_holder(index, holder)
    if not by_node == by_holder == index.holdings.count or size != index.size or head_symbols != index.head_symbols:
        raise RadixError(f"the index counts size {index.size}, but has {size}, in {by_node} or {by_holder} holdings")
    return 0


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
        if parent != ROOT and (not above or holdings.records[above].depth != start_of(index, node)):
            raise RadixError(f"a holder of node {node} does not hold its parent")
        if parent != ROOT and 0 < holdings.records[above].claims < <int32_t>REVIVED:
            if not 0 < record.claims <= holdings.records[above].claims:
                raise RadixError(f"a withdrawal could take the parent of node {node} from under it")
        holding = record.next
        count += 1
    if count != holdings.at(node).holder_count or deepest_hold(index, node, 0) != index.tree.at(node).depth:
        raise RadixError(f"node {node} is not covered by the holders that it counts")
    return count


cdef Py_ssize_t check_holder(SentIndex index, int32_t holder) except -1:
    cdef SentWorker* state = &index.holdings.holders[holder]
    cdef HoldingId holding = state.oldest
    cdef Holding* record
    cdef int64_t weight = 0, claimed_weight = 0
    cdef set seen = set()
    while holding:
        record = &index.holdings.records[holding]
        if record.holder != holder or index.holdings.above(holding) in seen:
            raise RadixError(f"the holdings of holder {holder} are out of order")
        seen.add(holding)
        weight += weight_of(index, record)
        claimed_weight += weight_of(index, record) if record.claims else 0
        holding = record.newer
    if weight != state.weight or claimed_weight != state.claimed_weight:
        raise RadixError(f"holder {holder} counts weight {state.weight}, but has {weight}, {claimed_weight} claimed")
    return len(seen)
