"""The one radix tree: descent, split, merge and unlink over symbols of a fixed width."""

cimport cython
from libc.stdint cimport INT32_MAX
from libc.string cimport memcmp, memcpy, memset

from radixlib._core.kernels cimport digest_blocks, mismatch, mismatch_wide, mix, narrow_words
from radixlib._core.memory cimport allocate_zeroed, deallocate, reallocate
from radixlib._core.spans cimport (
    is_packed,
    span_append,
    span_append_part,
    span_capacity,
    span_drop_back,
    span_drop_front,
    span_free,
    span_reserve,
)

from radixlib.errors import RadixError


cdef extern from *:
    """
    #ifndef __GNUC__
    #define __builtin_prefetch(address) ((void)0)
    #endif
    """
    void prefetch "__builtin_prefetch"(const void* address) noexcept


cdef Py_ssize_t FIRST_CAPACITY = 16
# Each new node moves this many buckets of an outgrown edge table, so that no call pays for all of a large one.
cdef size_t BUCKETS_PER_STEP = 256

ctypedef fused word:
    uint32_t
    uint64_t


@cython.final
@cython.no_gc
@cython.internal
cdef class Space:
    """A namespace, kept for as long as the root has a child in it."""

    cdef object name
    cdef Py_ssize_t branches


@cython.final
cdef class Tree:
    def __cinit__(self, size_t width):
        if width == 0:
            raise ValueError("width must be at least 1")
        self.width = width
        self.spaces = {}
        self.heaps = []
        self.edges = new_table(2 * FIRST_CAPACITY)
        self.claim(sizeof(TreeNode))

    def __dealloc__(self):
        free_all_spans(self)
        deallocate(self.records)
        deallocate(self.edges.buckets)
        deallocate(self.outgrown.buckets)

    cdef Py_ssize_t claim(self, size_t size) except -1:
        cdef size_t offset = self.record_size, record_size = offset + (size + 7) // 8 * 8
        if self.used > 1:
            raise RadixError("a tree's layout is fixed once it has nodes")
        self.records = <char*>reallocate(self.records, FIRST_CAPACITY * record_size)
        self.record_size, self.capacity = record_size, FIRST_CAPACITY
        start_afresh(self)
        return offset

    cdef int add_lane(self, size_t offset, size_t width) except -1:
        if self.lane_count == MAX_LANES:
            raise RadixError(f"a tree has at most {MAX_LANES} lanes")
        self.lanes[self.lane_count] = Lane(offset, width)
        self.lane_count += 1
        return 0

    cdef Heap new_heap(self):
        cdef Heap heap = Heap()
        heap.reserve(self.capacity)
        self.heaps.append(heap)
        return heap

    cdef Position descend(self, NodeId start, object namespace, const uint32_t* words, Py_ssize_t symbols) noexcept:
        return follow(self, start, namespace, words, symbols, NULL)

    cdef Position descend_wide(self, NodeId start, object namespace, const uint64_t* ids, Py_ssize_t symbols,
                               uint32_t* scratch) noexcept:
        return follow(self, start, namespace, ids, symbols, scratch)

    cdef NodeId add_leaf(self, NodeId parent, object namespace, const uint32_t* words, Py_ssize_t symbols,
                         Py_ssize_t spare=0, const uint64_t* wide=NULL) except -1:
        cdef Span key = Span(NULL, 0, 0)
        cdef PyObject* space = self.at(parent).space
        check_depth(self.at(parent), symbols)
        make_room(self)
        span_reserve(&key, (symbols + spare) * self.width)
        if wide == NULL:
            span_append(&key, words, symbols * self.width)
        else:
            key.length = symbols * self.width
            if narrow_words(wide, key.data, key.length) >> 32:
                span_free(&key)
                raise OverflowError("an id does not fit in 32 bits")
        if parent == ROOT and namespace is not None:
            try:
                space = enter_space(self, namespace)
            except BaseException:
                span_free(&key)
                raise
        # `words` may be the caller's own array, which another thread can have written to since the descent.
        if self.at(parent).first_child != NO_NODE and find_child(self, parent, space, key.data) != NO_NODE:
            span_free(&key)
            if parent == ROOT and space != NULL:
                leave_space(self, <Space>space)
            raise ValueError("the tokens changed during the call: another thread is writing to them")
        cdef NodeId leaf = take_record(self)
        cdef TreeNode* node = self.at(leaf)
        memset(node, 0, self.record_size)
        node.key, node.space, node.serial = key, space, next_serial(self)
        node.length, node.depth = symbols, self.at(parent).depth + symbols
        node.first_child = NO_NODE
        link(self, parent, leaf)
        return leaf

    cdef int extend(self, NodeId leaf, const uint32_t* words, Py_ssize_t symbols) except -1:
        cdef TreeNode* node = self.at(leaf)
        cdef Span block = block_up_to(node)
        check_depth(node, symbols)
        span_append(&block, words, symbols * self.width)
        point_keys_at(self, leaf, block.data)
        node.key.length += symbols * self.width
        node.length += symbols
        node.depth += symbols
        return 0

    cdef NodeId split(self, NodeId node, Py_ssize_t head) except -1:
        cdef Span copies[MAX_LANES]
        cdef Span* whole
        cdef size_t upper_words
        cdef int i
        make_room(self)
        cdef TreeNode* lower = self.at(node)
        cdef Py_ssize_t tail = lower.length - head

        # The longer half of each lane keeps the block, so a split never copies more than was matched.
        memset(copies, 0, self.lane_count * sizeof(Span))
        try:
            for i in range(self.lane_count):
                whole = lane_of(self, node, i)
                upper_words = words_before_tail(self, whole, i, tail)
                if 2 * upper_words <= whole.length:
                    span_append_part(&copies[i], whole, 0, upper_words)
                else:
                    span_append_part(&copies[i], whole, upper_words, whole.length - upper_words)
        except BaseException:
            for i in range(self.lane_count):
                span_free(&copies[i])
            raise

        cdef NodeId parent = take_record(self)
        cdef TreeNode* upper = self.at(parent)
        memcpy(upper, lower, self.record_size)
        for i in range(self.lane_count):
            whole = lane_of(self, node, i)
            if 2 * words_before_tail(self, whole, i, tail) <= whole.length:
                lane_of(self, parent, i)[0] = copies[i]
                span_drop_front(whole, copies[i].length)
            else:
                span_drop_back(lane_of(self, parent, i), copies[i].length)
                whole[0] = copies[i]
        upper.key.length = head * self.width
        lower.key.data += upper.key.length
        lower.key.skipped += upper.key.length
        lower.key.length -= upper.key.length
        upper.serial, upper.first_child, upper.heir = next_serial(self), NO_NODE, node
        upper.length, upper.depth, lower.length = head, lower.depth - tail, tail
        take_place(self, node, parent)
        link(self, parent, node)
        return parent

    cdef int absorb_parent(self, NodeId node) except -1:
        cdef TreeNode* lower = self.at(node)
        cdef NodeId parent = lower.parent
        cdef Span* head
        cdef Span* tail
        cdef int i
        for i in range(self.lane_count):
            if lane_of(self, parent, i).length:
                span_reserve(lane_of(self, parent, i), lane_of(self, node, i).length)
        if self.at(parent).heir != node:
            move_keys_behind_parent(self, node)
        remove_edge(self, node)
        lower.key = Span(self.at(parent).key.data, self.at(parent).key.length + lower.key.length,
                         self.at(parent).key.skipped)
        for i in range(self.lane_count):
            head, tail = lane_of(self, parent, i), lane_of(self, node, i)
            if head.length:
                span_append_part(head, tail, 0, tail.length)
                head[0], tail[0] = tail[0], head[0]
        lower.length += self.at(parent).length
        take_place(self, parent, node)
        free_record(self, parent)
        return 0

    cdef void trim(self, NodeId leaf, Py_ssize_t symbols) noexcept:
        cdef TreeNode* node = self.at(leaf)
        cdef Span* span
        cdef int i
        cdef Span block = block_up_to(node)
        span_drop_back(&block, symbols * self.width)
        node.key.length -= symbols * self.width
        point_keys_at(self, leaf, block.data)
        if symbols == node.length:
            unlink(self, leaf)
            free_record(self, leaf)
            return
        for i in range(self.lane_count):
            span = lane_of(self, leaf, i)
            span_drop_back(span, span.length - words_before_tail(self, span, i, symbols))
        node.length -= symbols
        node.depth -= symbols
        node.serial = next_serial(self)

    cdef void hide(self, NodeId node) noexcept:
        remove_edge(self, node)
        self.at(node).edge_hash = ~self.at(node).edge_hash
        add_edge(table_for(self, self.at(node).edge_hash), Edge(self.at(node).edge_hash, node))

    cdef void clear(self) noexcept:
        free_all_spans(self)
        memset(self.edges.buckets, 0, table_bytes(&self.edges))
        drop_outgrown(self)
        self.spaces.clear()
        for heap in self.heaps:
            (<Heap>heap).clear()
        start_afresh(self)

    cdef void warm(self, NodeId leaf) noexcept:
        cdef TreeNode* node = self.at(leaf)
        cdef Span* span
        cdef uint32_t word
        cdef int i
        prefetch(&self.edges.buckets[node.edge_hash & self.edges.mask])
        prefetch(node.key.data - node.key.skipped - 1)
        prefetch(node.key.data + node.key.length)
        prefetch(self.at(node.parent))
        for i in range(self.lane_count):
            span = lane_of(self, leaf, i)
            if span.length:
                prefetch(span.data - 1)
            if not is_packed(span):
                for word in range(0, min(span.length, 1024), 16):
                    prefetch(span.data + span.length - word)

    cdef object namespace_of(self, NodeId node):
        return (<Space>self.at(node).space).name if self.at(node).space != NULL else None

    cdef NodeId next_below(self, NodeId top, NodeId node, bint enter) noexcept:
        if enter and self.at(node).first_child != NO_NODE:
            return self.at(node).first_child
        while node != top and self.at(node).next_sibling == NO_NODE:
            node = self.at(node).parent
        return self.at(node).next_sibling if node != top else NO_NODE

    cdef size_t bytes_used(self) noexcept:
        cdef size_t total = self.capacity * self.record_size + table_bytes(&self.edges) + table_bytes(&self.outgrown)
        cdef NodeId node
        cdef int i
        for heap in self.heaps:
            total += (<Heap>heap).bytes_used()
        for node in range(self.used):
            if starts_a_block(self.at(node)):
                total += 4 * span_capacity(&self.at(node).key)
            for i in range(self.lane_count):
                total += 4 * span_capacity(lane_of(self, node, i))
        return total

    cdef int check(self) except -1:
        cdef Py_ssize_t nodes = 0, edges = count_edges(&self.edges) + count_edges(&self.outgrown)
        cdef dict branches = {}
        cdef NodeId node = self.next_below(ROOT, ROOT, True)
        while node != NO_NODE and nodes <= self.node_count:
            check_node(self, node)
            nodes += 1
            if self.at(node).parent == ROOT and self.at(node).space != NULL:
                branches[self.namespace_of(node)] = branches.get(self.namespace_of(node), 0) + 1
            node = self.next_below(ROOT, node, True)
        if not nodes == edges == self.node_count:
            raise RadixError(f"the tree counts {self.node_count} nodes, but has {nodes} nodes and {edges} edges")
        if branches != {name: (<Space>space).branches for name, space in self.spaces.items()}:
            raise RadixError("the tree's namespaces do not match its branches")
        for heap in self.heaps:
            (<Heap>heap).check()
        return 0


cdef inline Position follow(Tree tree, NodeId start, object namespace, const word* words, Py_ssize_t symbols,
                            uint32_t* scratch) noexcept:
    cdef TreeNode* node = tree.at(start)
    cdef Position reached = Position(start, node.length, node.depth)
    cdef PyObject* space = node.space
    cdef size_t width = tree.width
    cdef NodeId child
    cdef int32_t same
    if start == ROOT and namespace is not None:
        entry = tree.spaces.get(namespace)
        if entry is None:
            return reached
        space = <PyObject*>entry
    while symbols and node.first_child != NO_NODE:
        if word is uint32_t:
            child = find_child(tree, reached.node, space, words)
        elif narrow_words(words, scratch, width) >> 32:
            break
        else:
            child = find_child(tree, reached.node, space, scratch)
        if child == NO_NODE:
            break
        node = tree.at(child)
        same = min(<Py_ssize_t>node.length, symbols)
        if same > 1:
            if word is uint32_t:
                same = 1 + mismatch(node.key.data + width, words + width, (same - 1) * width) // width
            else:
                same = 1 + mismatch_wide(node.key.data + width, words + width, (same - 1) * width) // width
        reached = Position(child, same, reached.depth + same)
        if same < node.length:
            break
        words += same * width
        symbols -= same
    return reached


cdef inline int check_depth(const TreeNode* node, Py_ssize_t more) except -1:
    if more > INT32_MAX - node.depth:
        raise ValueError("a prefix must be shorter than 2**31")
    return 0


cdef int check_node(Tree tree, NodeId node) except -1:
    cdef TreeNode* record = tree.at(node)
    cdef TreeNode* parent = tree.at(record.parent)
    cdef int i
    if record.serial == 0 or record.length < 1 or record.depth != parent.depth + record.length:
        raise RadixError(f"node {node} has length {record.length} at depth {record.depth}")
    if record.key.length != record.length * tree.width or (record.parent != ROOT and record.space != parent.space):
        raise RadixError(f"node {node} has a key or namespace that does not fit its place")
    if (parent.heir == node) != (record.key.skipped > 0):
        raise RadixError(f"node {node} and its parent disagree on whether their keys share a block")
    if record.key.skipped and record.key.data != parent.key.data + parent.key.length:
        raise RadixError(f"the key of node {node} does not follow its parent's")
    cdef bint hidden = record.edge_hash == <uint32_t>~hash_edge(tree, record.parent, record.space, record.key.data)
    if not hidden and find_child(tree, record.parent, record.space, record.key.data) != node:
        raise RadixError(f"node {node} cannot be reached from its parent")
    if record.next_sibling != NO_NODE and tree.at(record.next_sibling).previous_sibling != node:
        raise RadixError(f"node {node} is not linked to its sibling")
    for i in range(tree.lane_count):
        if lane_of(tree, node, i).length > record.length * tree.lanes[i].width:
            raise RadixError(f"node {node} has more data than symbols")
    return 0


# Records


cdef inline Span* lane_of(Tree tree, NodeId node, int lane) noexcept:
    return <Span*>tree.claimed(node, tree.lanes[lane].offset)


cdef inline size_t words_before_tail(Tree tree, const Span* span, int lane, Py_ssize_t tail) noexcept:
    return span.length - min(<size_t>span.length, tail * tree.lanes[lane].width)


cdef inline uint64_t next_serial(Tree tree) noexcept:
    tree.last_serial += 1
    return tree.last_serial


cdef void start_afresh(Tree tree) noexcept:
    cdef TreeNode* root = tree.at(ROOT)
    memset(root, 0, tree.record_size)
    root.serial = next_serial(tree)
    root.parent = root.first_child = root.next_sibling = root.previous_sibling = NO_NODE
    tree.used, tree.node_count, tree.first_free = 1, 0, NO_NODE


cdef void free_all_spans(Tree tree) noexcept:
    cdef NodeId node
    cdef int i
    for node in range(tree.used):
        if starts_a_block(tree.at(node)):
            span_free(&tree.at(node).key)
        for i in range(tree.lane_count):
            span_free(lane_of(tree, node, i))


cdef int make_room(Tree tree) except -1:
    """For one more node: its record, its place in every heap, and its edge."""
    if tree.node_count + 1 == tree.capacity:
        if 2 * tree.capacity > INT32_MAX:
            raise MemoryError("a tree holds at most 2**30 nodes")
        for heap in tree.heaps:
            (<Heap>heap).reserve(2 * tree.capacity)
        tree.records = <char*>reallocate(tree.records, 2 * tree.capacity * tree.record_size)
        larger = new_table(4 * tree.capacity)
        tree.outgrown, tree.edges, tree.moved = tree.edges, larger, 0
        tree.capacity *= 2
    if tree.outgrown.buckets != NULL:
        move_edges(tree)
    return 0


cdef inline NodeId take_record(Tree tree) noexcept:
    cdef NodeId node = tree.first_free
    if node != NO_NODE:
        tree.first_free = tree.at(node).next_sibling
    else:
        node = tree.used
        tree.used += 1
    tree.node_count += 1
    return node


cdef void free_record(Tree tree, NodeId node) noexcept:
    cdef int i
    for i in range(tree.lane_count):
        span_free(lane_of(tree, node, i))
    tree.at(node).serial = 0
    tree.at(node).next_sibling = tree.first_free
    tree.first_free = node
    tree.node_count -= 1


# Keys: a split copies none. Its halves go on sharing one block, which thus holds the keys of a stretch of a path, in
# order. Only leaves are trimmed, so the block only ever shrinks from its end.


cdef inline bint starts_a_block(const TreeNode* node) noexcept:
    return node.serial != 0 and node.key.skipped == 0


cdef inline Span block_up_to(const TreeNode* last) noexcept:
    return Span(last.key.data - last.key.skipped, last.key.skipped + last.key.length, 0)


cdef inline void point_keys_at(Tree tree, NodeId last, uint32_t* block) noexcept:
    """After the block was resized, and so perhaps moved."""
    cdef TreeNode* node = tree.at(last)
    if block == NULL or block + node.key.skipped == node.key.data:
        return
    while node.key.skipped:
        node.key.data = block + node.key.skipped
        node = tree.at(node.parent)
    node.key.data = block


cdef int move_keys_behind_parent(Tree tree, NodeId first) except -1:
    """Append the block that `first` starts to the one that its parent ends."""
    cdef NodeId parent = tree.at(first).parent, node = first
    while tree.at(node).heir != ROOT:
        node = tree.at(node).heir
    cdef Span moving = block_up_to(tree.at(node)), block = block_up_to(tree.at(parent))
    cdef uint32_t offset = block.length
    span_append(&block, moving.data, moving.length)
    span_free(&moving)
    point_keys_at(tree, parent, block.data)
    while first != ROOT:
        tree.at(first).key.skipped += offset
        tree.at(first).key.data = block.data + tree.at(first).key.skipped
        first = tree.at(first).heir
    return 0


# Links


cdef PyObject* enter_space(Tree tree, object namespace) except NULL:
    cdef Space space = tree.spaces.get(namespace)
    if space is None:
        space = Space()
        space.name = namespace
        tree.spaces[namespace] = space
    space.branches += 1
    return <PyObject*>space


cdef void leave_space(Tree tree, Space space) noexcept:
    space.branches -= 1
    if space.branches == 0:
        name = space.name
        del tree.spaces[name]


cdef void link(Tree tree, NodeId parent, NodeId child) noexcept:
    cdef TreeNode* node = tree.at(child)
    node.parent, node.previous_sibling, node.next_sibling = parent, NO_NODE, tree.at(parent).first_child
    if node.next_sibling != NO_NODE:
        tree.at(node.next_sibling).previous_sibling = child
    tree.at(parent).first_child = child
    node.edge_hash = hash_edge(tree, parent, node.space, node.key.data)
    add_edge(table_for(tree, node.edge_hash), Edge(node.edge_hash, child))


cdef inline void repoint_neighbours(Tree tree, const TreeNode* node, NodeId forward, NodeId backward) noexcept:
    if node.previous_sibling != NO_NODE:
        tree.at(node.previous_sibling).next_sibling = forward
    else:
        tree.at(node.parent).first_child = forward
    if node.next_sibling != NO_NODE:
        tree.at(node.next_sibling).previous_sibling = backward


cdef void unlink(Tree tree, NodeId child) noexcept:
    cdef TreeNode* node = tree.at(child)
    remove_edge(tree, child)
    repoint_neighbours(tree, node, node.next_sibling, node.previous_sibling)
    if node.key.skipped:
        tree.at(node.parent).heir = ROOT
    if node.parent == ROOT and node.space != NULL:
        leave_space(tree, <Space>node.space)


cdef void take_place(Tree tree, NodeId old, NodeId new) noexcept:
    """Hang `new`, whose key starts as `old`'s did, where `old` hangs."""
    cdef TreeNode* leaving = tree.at(old)
    cdef TreeNode* node = tree.at(new)
    node.parent, node.edge_hash = leaving.parent, leaving.edge_hash
    node.previous_sibling, node.next_sibling = leaving.previous_sibling, leaving.next_sibling
    repoint_neighbours(tree, node, new, new)
    if tree.at(node.parent).heir == old:
        tree.at(node.parent).heir = new
    cdef EdgeTable* table = table_for(tree, node.edge_hash)
    table.buckets[bucket_of(table, node.edge_hash, old)].child = new


# The edge table: linear probing, about half full at most


cdef inline uint32_t hash_edge(Tree tree, NodeId parent, PyObject* space, const uint32_t* symbol) noexcept:
    cdef uint64_t content = symbol[0]
    if tree.width == 2:
        content |= <uint64_t>symbol[1] << 32
    elif tree.width > 2:
        digest_blocks(symbol, 4 * tree.width, 1, &content)
    return <uint32_t>mix(content + (<uint64_t>parent + (<uint64_t><size_t>space << 16)) * 0x9E3779B97F4A7C15ULL)


cdef inline EdgeTable* table_for(Tree tree, uint32_t hash) noexcept:
    return &tree.outgrown if tree.outgrown.buckets != NULL and hash & tree.outgrown.mask >= tree.moved else &tree.edges


cdef inline NodeId find_child(Tree tree, NodeId parent, PyObject* space, const uint32_t* symbol) noexcept:
    cdef uint32_t hash = hash_edge(tree, parent, space, symbol)
    cdef EdgeTable table = table_for(tree, hash)[0]
    cdef size_t bucket = hash & table.mask
    cdef TreeNode* node
    while table.buckets[bucket].child:
        if table.buckets[bucket].hash == hash:
            node = tree.at(table.buckets[bucket].child)
            if node.parent == parent and node.space == space and node.key.data[0] == symbol[0]:
                if tree.width == 1 or memcmp(node.key.data, symbol, 4 * tree.width) == 0:
                    return table.buckets[bucket].child
        bucket = (bucket + 1) & table.mask
    return NO_NODE


cdef inline size_t bucket_of(const EdgeTable* table, uint32_t hash, NodeId child) noexcept:
    cdef size_t bucket = hash & table.mask
    while table.buckets[bucket].child != child:
        bucket = (bucket + 1) & table.mask
    return bucket


cdef inline void add_edge(EdgeTable* table, Edge edge) noexcept:
    cdef size_t bucket = edge.hash & table.mask
    while table.buckets[bucket].child:
        bucket = (bucket + 1) & table.mask
    table.buckets[bucket] = edge


cdef void remove_edge(Tree tree, NodeId child) noexcept:
    cdef uint32_t hash = tree.at(child).edge_hash
    cdef EdgeTable* table = table_for(tree, hash)
    empty_bucket(table[0], bucket_of(table, hash, child))


cdef inline void empty_bucket(EdgeTable table, size_t hole) noexcept:
    """Later entries move back into the hole, so that the table never fills with tombstones."""
    cdef size_t bucket = (hole + 1) & table.mask
    while table.buckets[bucket].child:
        if (bucket - table.buckets[bucket].hash) & table.mask >= (bucket - hole) & table.mask:
            table.buckets[hole] = table.buckets[bucket]
            hole = bucket
        bucket = (bucket + 1) & table.mask
    table.buckets[hole].child = 0


cdef EdgeTable new_table(size_t buckets) except *:
    return EdgeTable(<Edge*>allocate_zeroed(buckets * sizeof(Edge)), buckets - 1)


cdef void move_edges(Tree tree) noexcept:
    cdef EdgeTable old = tree.outgrown
    cdef size_t end = min(tree.moved + BUCKETS_PER_STEP, old.mask + 1), home, bucket
    for home in range(tree.moved, end):
        bucket = home
        while old.buckets[bucket].child:
            if old.buckets[bucket].hash & old.mask == home:
                add_edge(&tree.edges, old.buckets[bucket])
                empty_bucket(old, bucket)
            else:
                bucket = (bucket + 1) & old.mask
    tree.moved = end
    if end > old.mask:
        drop_outgrown(tree)


cdef inline void drop_outgrown(Tree tree) noexcept:
    deallocate(tree.outgrown.buckets)
    tree.outgrown.buckets = NULL


cdef inline size_t table_bytes(const EdgeTable* table) noexcept:
    return (table.mask + 1) * sizeof(Edge) if table.buckets != NULL else 0


cdef Py_ssize_t count_edges(const EdgeTable* table) noexcept:
    cdef Py_ssize_t count = 0
    cdef size_t bucket
    for bucket in range(table_bytes(table) // sizeof(Edge)):
        count += table.buckets[bucket].child != 0
    return count
