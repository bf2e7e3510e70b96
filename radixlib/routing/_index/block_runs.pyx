"""Runs of engines' blocks, laid along the tree. A split touches the runs of a node, and never their blocks."""

cimport cython
from libc.stdint cimport INT32_MAX
from libc.string cimport memmove

from radixlib._core.kernels cimport mismatch
from radixlib._core.memory cimport deallocate, reallocate
from radixlib._core.spans cimport span_drop_back, span_free, span_reserve
from radixlib._core.tree cimport NO_NODE, ROOT, Position, TreeNode

from radixlib.errors import RadixError


@cython.final
@cython.no_gc
cdef class Runs:
    def __cinit__(self):
        self.tree = Tree(1)
        self.list_offset = self.tree.claim(sizeof(Span))
        self.used = NO_RUN + 1

    def __dealloc__(self):
        cdef Py_ssize_t i
        for i in range(NO_RUN + 1, self.used):
            span_free(&self.records[i].blocks)
        if self.list_offset:
            for i in range(self.tree.used):
                span_free(self.listed_at(i))
        deallocate(self.records)

    cdef RunId add(
        self, int32_t worker, RunId parent, Py_ssize_t kept, object namespace,
        const uint64_t* hashes, const uint32_t* tokens, Py_ssize_t count, Py_ssize_t block_size,
    ) except -1:
        cdef Py_ssize_t depth = 0, i
        cdef NodeId node = ROOT
        cdef RunId run = NO_RUN
        if parent != NO_RUN:
            depth, node = depth_after(&self.records[parent], kept), self.records[parent].tip
            while start_of(self, node) >= depth:
                node = self.tree.at(node).parent
            if kept == block_count(&self.records[parent]) and block_size == self.records[parent].block_size:
                run = parent
        cdef bint is_new = run == NO_RUN
        if is_new:
            run = take_record(self)
            self.records[run] = BlockRun(Span(NULL, 0, 0), worker, depth, block_size, 0, 0, ROOT)

        cdef BlockRun* record = &self.records[run]
        cdef NodeId tip = ROOT
        cdef Py_ssize_t unlisted_from = listed_from(self, run) if is_new else depth
        try:
            span_reserve(&record.blocks, BLOCK_WORDS * count)
            tip = lay_tokens(self, node, depth, namespace, tokens, count * block_size)
            node = tip
            while is_unlisted(self, node, unlisted_from, is_new):
                span_reserve(self.listed_at(node), 1)
                node = self.tree.at(node).parent
        except BaseException:
            if is_new:
                free_record(self, run)
            tidy(self, tip)
            raise

        node = record.tip = tip
        while is_unlisted(self, node, unlisted_from, is_new):
            enlist(self, self.listed_at(node), run)
            node = self.tree.at(node).parent
        cdef Block* blocks = blocks_of(record) + block_count(record)
        for i in range(count):
            blocks[i] = Block(<uint32_t>hashes[i], hashes[i] >> 32, 0)
        record.blocks.length += BLOCK_WORDS * count
        return run

    cdef void shorten(self, RunId run, Py_ssize_t kept) noexcept:
        cdef BlockRun* record = &self.records[run]
        cdef NodeId old_tip = record.tip, node = old_tip
        cdef Py_ssize_t end = depth_after(record, kept) if kept else listed_from(self, run)
        while is_unlisted(self, node, end, kept == 0):
            unlist(self, node, run)
            node = self.tree.at(node).parent
        if kept:
            record.tip = node
            span_drop_back(&record.blocks, record.blocks.length - BLOCK_WORDS * kept)
        else:
            free_record(self, run)
        tidy(self, old_tip)

    cdef int check(self) except -1:
        cdef dict expected = {}
        cdef RunId run
        cdef NodeId node
        self.tree.check()
        for run in range(NO_RUN + 1, self.used):
            if self.records[run].blocks.length:
                node = self.records[run].tip
                if not start_of(self, node) < end_of(self, run) <= self.tree.at(node).depth:
                    raise RadixError(f"run {run} does not end in its tip")
                while self.tree.at(node).depth > listed_from(self, run):
                    expected.setdefault(node, []).append(run)
                    node = self.tree.at(node).parent
        node = self.tree.next_below(ROOT, ROOT, True)
        while node != NO_NODE:
            listed = [self.listed_at(node).data[i] for i in range(self.listed_at(node).length)]
            starts = [self.records[run].start for run in listed]
            if sorted(listed) != expected.get(node, []) or starts != sorted(starts):
                raise RadixError(f"node {node} does not list its runs, in order")
            if self.tree.at(node).first_child == NO_NODE and unneeded_tail(self, node):
                raise RadixError(f"leaf {node} has tokens that no run needs")
            node = self.tree.next_below(ROOT, node, True)
        return 0


cdef inline Py_ssize_t start_of(Runs runs, NodeId node) noexcept:
    return runs.tree.at(node).depth - runs.tree.at(node).length


cdef inline Py_ssize_t listed_from(Runs runs, RunId run) noexcept:
    """The depth before the last token of the run's first block."""
    return depth_after(&runs.records[run], 1) - 1


cdef inline Py_ssize_t end_of(Runs runs, RunId run) noexcept:
    return depth_after(&runs.records[run], block_count(&runs.records[run]))


cdef RunId take_record(Runs runs) except -1:
    cdef RunId run = runs.first_free
    if run != NO_RUN:
        runs.first_free = runs.records[run].tip
        return run
    if runs.used >= runs.capacity:
        if 2 * runs.used + 16 > INT32_MAX:
            raise MemoryError("an event index holds at most 2**30 runs of blocks")
        runs.records = <BlockRun*>reallocate(runs.records, (2 * runs.used + 16) * sizeof(BlockRun))
        runs.capacity = 2 * runs.used + 16
    runs.used += 1
    return runs.used - 1


cdef void free_record(Runs runs, RunId run) noexcept:
    span_free(&runs.records[run].blocks)
    runs.records[run].tip = runs.first_free
    runs.first_free = run


# The lists of runs


cdef inline bint is_unlisted(Runs runs, NodeId node, Py_ssize_t end, bint is_empty) noexcept:
    """Whether a node on a run's way past `end` is one that does not list the run while it stops at `end`."""
    return runs.tree.at(node).depth > end if is_empty else start_of(runs, node) >= end


cdef void enlist(Runs runs, Span* listed, RunId run) noexcept:
    cdef size_t place = listed.length
    while place and runs.records[listed.data[place - 1]].start > runs.records[run].start:
        listed.data[place] = listed.data[place - 1]
        place -= 1
    listed.data[place] = run
    listed.length += 1


cdef void unlist(Runs runs, NodeId node, RunId run) noexcept:
    cdef Span* listed = runs.listed_at(node)
    cdef size_t place = 0
    while listed.data[place] != <uint32_t>run:
        place += 1
    memmove(listed.data + place, listed.data + place + 1, 4 * (listed.length - place - 1))
    span_drop_back(listed, 1)


# The tokens


cdef NodeId lay_tokens(
    Runs runs, NodeId node, Py_ssize_t depth, object namespace, const uint32_t* tokens, Py_ssize_t count
) except -1:
    """Makes the tree spell `tokens` from `depth`, which is in `node`. Returns the node of the last token."""
    cdef TreeNode* record = runs.tree.at(node)
    cdef Py_ssize_t within = depth - start_of(runs, node)
    cdef Py_ssize_t same = min(record.length - within, count)
    if same:
        same = mismatch(record.key.data + within, tokens, same)
    cdef Position reached = Position(node, within + same, depth + same)
    if reached.within == record.length:
        reached = runs.tree.descend(node, namespace, tokens + same, count - same)
    node, same = reached.node, reached.depth - depth
    if same == count:
        return node
    record = runs.tree.at(node)
    if reached.within < record.length:
        node = split(runs, node, reached.within)
    elif node != ROOT and record.first_child == NO_NODE:
        runs.tree.extend(node, tokens + same, count - same)
        return node
    return runs.tree.add_leaf(node, namespace, tokens + same, count - same)


cdef NodeId split(Runs runs, NodeId node, Py_ssize_t head) except -1:
    cdef Py_ssize_t border = start_of(runs, node) + head
    cdef Span* listed = runs.listed_at(node)
    cdef Span above = Span(NULL, 0, 0)
    cdef size_t count = 0, i
    cdef NodeId upper
    for i in range(listed.length):
        count += listed_from(runs, listed.data[i]) < border
    if count:
        span_reserve(&above, count)
    for i in range(listed.length):
        if listed_from(runs, listed.data[i]) < border:
            enlist(runs, &above, listed.data[i])
    try:
        upper = runs.tree.split(node, head)
    except BaseException:
        span_free(&above)
        raise
    runs.listed_at(upper)[0] = above
    listed, count = runs.listed_at(node), 0
    for i in range(listed.length):
        if end_of(runs, listed.data[i]) > border:
            listed.data[count] = listed.data[i]
            count += 1
        else:
            runs.records[listed.data[i]].tip = upper
    span_drop_back(listed, listed.length - count)
    return upper


cdef Py_ssize_t unneeded_tail(Runs runs, NodeId leaf) noexcept:
    cdef Span* listed = runs.listed_at(leaf)
    cdef Py_ssize_t unneeded = runs.tree.at(leaf).length
    cdef size_t i = listed.length
    while i and unneeded:
        i -= 1
        unneeded = min(unneeded, runs.tree.at(leaf).depth - end_of(runs, listed.data[i]))
    return unneeded


cdef void tidy(Runs runs, NodeId node) noexcept:
    """Trims and frees leaves from `node` upwards, and joins a node that is left with one child to that child."""
    cdef NodeId parent
    cdef Py_ssize_t unneeded
    while node != ROOT and runs.tree.at(node).first_child == NO_NODE:
        unneeded, parent = unneeded_tail(runs, node), runs.tree.at(node).parent
        if unneeded < runs.tree.at(node).length:
            if unneeded:
                runs.tree.trim(node, unneeded)
            return
        span_free(runs.listed_at(node))
        runs.tree.trim(node, unneeded)
        node = parent
    if node != ROOT and runs.tree.is_only_child(runs.tree.at(node).first_child):
        try:
            join(runs, node, runs.tree.at(node).first_child)
        except MemoryError:  # two nodes match as one does
            pass


cdef int join(Runs runs, NodeId parent, NodeId child) except -1:
    cdef Py_ssize_t border = runs.tree.at(parent).depth
    cdef Span* above = runs.listed_at(parent)
    cdef Span* below = runs.listed_at(child)
    cdef size_t count = 0, i
    for i in range(below.length):
        count += listed_from(runs, below.data[i]) >= border
    span_reserve(above, count)
    runs.tree.absorb_parent(child)
    for i in range(above.length):
        if runs.records[above.data[i]].tip == parent:
            runs.records[above.data[i]].tip = child
    for i in range(below.length):
        if listed_from(runs, below.data[i]) >= border:
            enlist(runs, above, below.data[i])
    span_free(below)
    below[0] = above[0]
    above[0] = Span(NULL, 0, 0)
    return 0
