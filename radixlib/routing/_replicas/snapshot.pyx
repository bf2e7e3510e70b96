"""What a router knows of its workers' caches, as records that restore it: the newest that fit, oldest first."""

from itertools import islice

from libc.stdint cimport int32_t, uint32_t
from libc.string cimport memcpy

from radixlib._core.heap cimport Heap
from radixlib._core.tree cimport ROOT, NodeId, TreeNode
from radixlib.routing._fleet.pool cimport Pool
from radixlib.routing._fleet.sticky_keys cimport Assignment
from radixlib.routing._fleet.worker cimport Worker
from radixlib.routing._index.holdings cimport Holding, HoldingId
from radixlib.routing._index.sent cimport SentIndex
from radixlib.routing._replicas.wire cimport HELD, BatchHead, Held, Name, RecordHead, StickyKey, Writer


cdef bytes snapshot_of(Fleet fleet, object names, size_t max_bytes):
    """Names and sticky keys get a quarter of the room each at most, and the pools share what is left."""
    cdef Writer writer = Writer()
    cdef list pools = list(dict.fromkeys([(<Worker>worker).pool for worker in fleet.workers.values()]))
    cdef size_t room = max_bytes - sizeof(BatchHead), done
    cdef Pool pool
    for name, url in newest(names.items(), room // 4 // sizeof(Name)):
        if url in fleet.workers:
            writer.add_name(name, (<Worker>fleet.workers[url]).digest)
    for pool in pools:
        if pool.selector.sticky_keys is not None:
            write_keys(writer, pool, room // 4 // len(pools) // sizeof(StickyKey))
    for done in range(<size_t>len(pools)):
        pool = pools[done]
        if pool.index.sent is not None:
            write_prompts(writer, pool, (room - writer.size) // (len(pools) - done))
    return writer.finish(0, 0)


cdef object newest(object items, size_t count):
    return islice(items, max(0, len(items) - <Py_ssize_t>count), None)


cdef int write_keys(Writer writer, Pool pool, size_t count) except -1:
    cdef Assignment assignment
    for assignment in newest(pool.selector.sticky_keys.assignments.values(), count):
        if assignment.home is not None and assignment.used_at >= pool.guard.now - pool.selector.sticky_keys.max_idle:
            writer.add_sticky_key(assignment)
    return 0


cdef int write_prompts(Writer writer, Pool pool, size_t room) except -1:
    cdef Writer backwards = Writer()
    cdef RecordHead* record
    for start in reversed(write_newest_first(backwards, pool, room)):
        record = <RecordHead*>(backwards.data + <size_t>start)
        memcpy(writer.add(HELD, record.size), record, record.size)
    return 0


cdef list write_newest_first(Writer writer, Pool pool, size_t room):
    """A record for each holding in which a prompt ends, merged from the holders' lists. Returns where each starts."""
    cdef SentIndex sent = pool.index.sent
    cdef Holding* records = sent.holdings.records
    cdef Heap heap = Heap()
    cdef list starts = []
    cdef HoldingId holding, older
    cdef int32_t holder, holders = len(pool.slots)
    cdef size_t start
    cdef Held* held
    heap.reserve(holders)
    for holder in range(min(holders, sent.holdings.holder_capacity)):
        holding = sent.holdings.holders[holder].newest
        if holding:
            heap.put(holder, -records[holding].stamp, holding)
    while heap.size:
        holder, holding = heap.first(), heap.entries[0].minor
        older = records[holding].older
        if older:
            heap.put(holder, -records[older].stamp, older)
        else:
            heap.remove(holder)
        if is_live(sent, holding) and not (older and is_live(sent, older) and sent.holdings.above(older) == holding):
            spell(sent, &records[holding])
            start, space = writer.size, sent.tree.namespace_of(records[holding].node)
            held = <Held*>writer.add_with_prompt(HELD, sizeof(Held), sent.symbols, space)
            held.worker = pool.at(holder).digest
            if writer.size > room:
                break
            starts.append(start)
    return starts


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
