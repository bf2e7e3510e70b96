"""What a router knows of its workers' caches, as records that restore it: newest first, as many as fit."""

from itertools import islice

from libc.stdint cimport SIZE_MAX, int32_t, uint32_t
from libc.string cimport memcpy

from radixlib._core.heap cimport Heap
from radixlib._core.tree cimport NO_NODE, ROOT, NodeId, TreeNode
from radixlib.routing._fleet.sticky_keys cimport Assignment
from radixlib.routing._fleet.worker cimport Worker
from radixlib.routing._index.holdings cimport Holding, HoldingId
from radixlib.routing._index.sent cimport SentIndex, microseconds
from radixlib.routing._replicas.wire cimport HELD, BatchHead, Held, Name, StickyKey, Writer, as_seconds


cdef bytes snapshot_of(Fleet fleet, object names, size_t max_bytes):
    """Names and sticky keys get a quarter of the room each at most, and the pools share what is left."""
    cdef Writer writer = Writer()
    cdef list pools = list(dict.fromkeys([(<Worker>worker).pool for worker in fleet.workers.values()]))
    cdef size_t room = max_bytes - sizeof(BatchHead), done
    cdef Pool pool
    for name, url in islice(reversed(names.items()), room // 4 // sizeof(Name)):
        if url in fleet.workers:
            writer.add_name(name, (<Worker>fleet.workers[url]).digest)
    for pool in pools:
        if pool.selector.sticky_keys is not None:
            write_keys(writer, pool, room // 4 // len(pools) // sizeof(StickyKey))
    for done in range(<size_t>len(pools)):
        pool = pools[done]
        if pool.index.sent is not None:
            write_prompts(writer, pool, writer.size + (room - writer.size) // (len(pools) - done))
    return writer.finish(0, 0, 0)


cdef bytes prompts_of(Pool pool):
    cdef Writer writer = Writer()
    write_prompts(writer, pool, SIZE_MAX)
    return writer.finish(0, 0, 0)


cdef int write_keys(Writer writer, Pool pool, size_t count) except -1:
    cdef Assignment assignment
    for assignment in islice(reversed(pool.selector.sticky_keys.assignments.values()), count):
        if assignment.home is not None and assignment.used_at >= pool.guard.now - pool.selector.sticky_keys.max_idle:
            writer.add_sticky_key(assignment, pool.guard.now)
    return 0


cdef int write_prompts(Writer writer, Pool pool, size_t end) except -1:
    """A record for each holding in which a prompt ends, newest first, merged from the holders' lists."""
    cdef SentIndex sent = pool.index.sent
    cdef Holding* records = sent.holdings.records
    cdef Heap heap = Heap()
    cdef int32_t holder, holders = min(len(pool.slots), sent.holdings.holder_capacity)
    cdef list reached = [sent.holdings.holders[holder].newest for holder in range(holders)]
    cdef HoldingId holding
    cdef size_t start
    cdef Held* held
    heap.reserve(holders)
    for holder in range(holders):
        line_up(heap, sent, holder, reached[holder])
    while heap.size:
        holder = heap.first()
        holding = reached[holder]
        reached[holder] = records[holding].older
        line_up(heap, sent, holder, records[holding].older)
        if is_live(sent, holding) and ends_a_prompt(sent, holding):
            spell(sent, &records[holding])
            start, space = writer.size, sent.tree.namespace_of(records[holding].node)
            held = <Held*>writer.add_with_prompt(HELD, sizeof(Held), sent.to_share(), space)
            held.worker, held.age = pool.at(holder).digest, as_seconds(pool.guard.now - records[holding].used_at)
            if writer.size > end:
                writer.size = start
                break
    return 0


cdef inline void line_up(Heap heap, SentIndex sent, int32_t holder, HoldingId holding) noexcept:
    cdef Holding* record = &sent.holdings.records[holding]
    if holding:
        heap.put(holder, -microseconds(record.used_at), -record.stamp)
    else:
        heap.discard(holder)


cdef inline bint ends_a_prompt(SentIndex sent, HoldingId holding) noexcept:
    cdef Holding* record = &sent.holdings.records[holding]
    if record.older and is_live(sent, record.older) and sent.holdings.above(record.older) == holding:
        return False
    # Where prompts part within their first block, digests of ever longer prefixes would spell them out.
    cdef bint is_opening = record.depth < sent.shared.blocks[sent.holdings.at(record.node).is_text]
    return not is_opening or sent.tree.at(record.node).first_child == NO_NODE


cdef inline bint is_live(SentIndex sent, HoldingId holding) noexcept:
    cdef Holding* record = &sent.holdings.records[holding]
    return record.stamp >= sent.holdings.holders[record.holder].live_from


cdef int spell(SentIndex sent, const Holding* record) except -1:
    """Puts the path to the end of a holding into the index's `symbols`."""
    cdef uint32_t* words = sent.symbols.blank(record.depth, sent.holdings.at(record.node).is_text)
    cdef size_t width = sent.symbols.width, start
    cdef NodeId node = record.node
    cdef TreeNode* part
    while node != ROOT:
        part = sent.tree.at(node)
        start = part.depth - part.length
        memcpy(words + start * width, part.key.data, 4 * width * (min(part.depth, record.depth) - start))
        node = part.parent
    return 0
