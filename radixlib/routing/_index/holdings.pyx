"""Which worker holds which node: records that are linked by node, by worker in order of use, and by hash."""

cimport cython

from radixlib._core.memory cimport deallocate, reallocate


@cython.final
cdef class Holdings:
    def __cinit__(self, size_t width):
        self.tree = Tree(width)
        self.offset = self.tree.claim(sizeof(HeldNode))
        self.first_unused = 1
        self.reserve(0)
        self.bucket_count, self.buckets[0] = 1, 0

    def __dealloc__(self):
        deallocate(self.records)
        deallocate(self.buckets)
        deallocate(self.holders)

    cdef int reserve_holders(self, Py_ssize_t count) except -1:
        if count > self.holder_capacity:
            self.holders = <SentWorker*>grow_zeroed(self.holders, self.holder_capacity, 2 * count, sizeof(SentWorker))
            self.holder_capacity = 2 * count
        return 0

    cdef int reserve(self, Py_ssize_t extra) except -1:
        cdef Py_ssize_t capacity = max(self.capacity, 16)
        if self.count + extra < self.capacity:
            return 0
        while capacity <= self.count + extra:
            capacity *= 2
        if capacity > 1 << 30:
            raise MemoryError("an index has at most 2**30 holdings")
        self.records = <Holding*>reallocate(self.records, capacity * sizeof(Holding))
        self.buckets = <HoldingId*>reallocate(self.buckets, capacity * sizeof(HoldingId))
        self.capacity = capacity
        return 0

    cdef HoldingId add(self, NodeId node, int32_t holder, HoldingId older) noexcept:
        cdef HoldingId holding = self.first_free
        if holding:
            self.first_free = self.records[holding].next
        else:
            holding = self.first_unused
            self.first_unused += 1
            self.records[holding].lifetimes = 0
            add_bucket(self)
        self.count += 1
        self.records[holding].holder, self.records[holding].claims, self.records[holding].linked_in = holder, 0, 0
        enter_node(self, holding, node)
        enter_holder(self, holding, older)
        return holding

    cdef void drop(self, HoldingId holding) noexcept:
        leave_node(self, holding)
        leave_holder(self, holding)
        self.records[holding].holder, self.records[holding].next = -1, self.first_free
        self.records[holding].claims = 0
        self.records[holding].lifetimes += 1
        self.first_free = holding
        self.count -= 1

    cdef void move(self, HoldingId holding, NodeId node) noexcept:
        leave_node(self, holding)
        enter_node(self, holding, node)

    cdef void make_newest(self, HoldingId holding) noexcept:
        if self.records[holding].newer:
            leave_holder(self, holding)
            enter_holder(self, holding, self.holders[self.records[holding].holder].newest)


cdef inline void enter_bucket(Holdings table, HoldingId holding) noexcept:
    cdef Holding* record = &table.records[holding]
    cdef HoldingId* bucket = table.bucket(record.node, record.holder)
    record.chained, bucket[0] = bucket[0], holding


cdef void add_bucket(Holdings table) noexcept:
    """It takes its share of the one bucket that has stood in for it."""
    cdef size_t bucket = table.bucket_count
    if bucket > table.bucket_mask:
        table.bucket_mask = 2 * table.bucket_mask + 1
    cdef HoldingId* shared = &table.buckets[bucket & (table.bucket_mask >> 1)]
    cdef HoldingId following = shared[0], holding
    shared[0] = table.buckets[bucket] = 0
    table.bucket_count += 1
    while following:
        holding, following = following, table.records[following].chained
        enter_bucket(table, holding)


cdef inline void enter_node(Holdings table, HoldingId holding, NodeId node) noexcept:
    cdef Holding* record = &table.records[holding]
    cdef HeldNode* held = table.at(node)
    record.node, record.previous, record.next = node, 0, held.first
    if held.first:
        table.records[held.first].previous = holding
    held.first = holding
    held.holder_count += 1
    enter_bucket(table, holding)


cdef inline void leave_node(Holdings table, HoldingId holding) noexcept:
    cdef Holding* record = &table.records[holding]
    cdef HoldingId* link = table.bucket(record.node, record.holder)
    while link[0] != holding:
        link = &table.records[link[0]].chained
    link[0] = record.chained
    if record.previous:
        table.records[record.previous].next = record.next
    else:
        table.at(record.node).first = record.next
    if record.next:
        table.records[record.next].previous = record.previous
    if table.at(record.node).resume == holding:
        table.at(record.node).resume = record.next
    table.at(record.node).holder_count -= 1


cdef inline HoldingId* link_after(Holdings table, int32_t holder, HoldingId holding) noexcept:
    return &table.records[holding].newer if holding else &table.holders[holder].oldest


cdef inline HoldingId* link_before(Holdings table, int32_t holder, HoldingId holding) noexcept:
    return &table.records[holding].older if holding else &table.holders[holder].newest


cdef inline void enter_holder(Holdings table, HoldingId holding, HoldingId older) noexcept:
    cdef Holding* record = &table.records[holding]
    record.older, record.newer = older, link_after(table, record.holder, older)[0]
    link_after(table, record.holder, older)[0] = holding
    link_before(table, record.holder, record.newer)[0] = holding


cdef inline void leave_holder(Holdings table, HoldingId holding) noexcept:
    cdef Holding* record = &table.records[holding]
    link_after(table, record.holder, record.older)[0] = record.newer
    link_before(table, record.holder, record.newer)[0] = record.older


@cython.final
cdef class Matches:
    def __dealloc__(self):
        deallocate(self.lengths)
        deallocate(self.found)

    cdef int reserve(self, Py_ssize_t holders) except -1:
        if holders > self.capacity:
            self.lengths = <int32_t*>grow_zeroed(self.lengths, self.capacity, 2 * holders, sizeof(int32_t))
            self.found = <int32_t*>grow_zeroed(self.found, self.capacity, 2 * holders, sizeof(int32_t))
            self.capacity = 2 * holders
        return 0

    cdef void clear(self) noexcept:
        while self.count:
            self.count -= 1
            self.lengths[self.found[self.count]] = 0
