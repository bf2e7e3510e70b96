"""What KV events mean: which blocks each worker holds in each tier, and how far a prompt matches them."""

cimport cython
from libc.string cimport memset

from radixlib._core.arguments cimport check_flag
from radixlib._core.block_table cimport (
    BlockPlace,
    table_bucket,
    table_free,
    table_prefetch,
    table_remove,
    table_reserve,
)
from radixlib._core.event_types cimport GPU, BlockRemoved, hashes_of, tokens_of
from radixlib._core.ids cimport MAX_LENGTH
from radixlib._core.kernels cimport mismatch
from radixlib._core.memory cimport deallocate
from radixlib._core.spans cimport Span
from radixlib._core.tree cimport ROOT, NodeId, TreeNode
from radixlib.routing._index.block_runs cimport (
    NO_RUN,
    Block,
    BlockRun,
    RunId,
    block_count,
    blocks_of,
    depth_after,
    hash_of,
)
from radixlib.routing._index.holdings cimport grow_zeroed

from radixlib.errors import RadixError


cdef enum:
    LOOKAHEAD = 12           # blocks whose buckets are on their way from memory
    PENDING = -1             # the run of a block that has its bucket and is not yet in the tree
    RECENT_TOKENS = 1048576  # about one GPU's cache
    SWEEP_STEPS = 4096       # the work that one call gives to freeing runs, if looking at one costs 1
    STEPS_TO_FREE = 16

# The share of its prefill that a block saves when it must first be loaded from the host, or from further away.
cdef double HOST_CREDIT = 0.75
cdef double STORAGE_CREDIT = 0.25


@cython.final
cdef class AnnouncedIndex:
    def __cinit__(self, Copies copies):
        self.runs, self.copies = Runs(), copies
        self.matches, self.in_memory, self.anywhere = Matches(), Matches(), Matches()

    def __dealloc__(self):
        cdef Py_ssize_t worker
        for worker in range(self.capacity):
            table_free(&self.holders[worker].table)
            table_free(&self.holders[worker].strays)
        deallocate(self.holders)

    cdef int apply(self, int32_t worker, list events) except -1:
        if worker >= self.capacity:
            make_room(self, 2 * <Py_ssize_t>worker + 8)
        for event in events:
            if type(event) is BlockStored:
                store(self, worker, <BlockStored>event)
                sweep(self)
            elif type(event) is BlockRemoved:
                remove(self, &self.holders[worker], <BlockRemoved>event)
            else:
                self.remove_worker(worker)
        return 0

    cdef Py_ssize_t match(self, object namespace, const uint32_t* tokens, Py_ssize_t length, uint32_t tiers) noexcept:
        find_matches(self, self.matches, namespace, tokens, length, tiers)
        return self.matches.count

    cdef Py_ssize_t match_tiers(self, object namespace, const uint32_t* tokens, Py_ssize_t length) noexcept:
        self.match(namespace, tokens, length, ON_GPU)
        if not self.used_tiers & ~ON_GPU:
            return self.matches.count
        find_matches(self, self.in_memory, namespace, tokens, length, IN_MEMORY)
        if self.used_tiers & ~IN_MEMORY:
            find_matches(self, self.anywhere, namespace, tokens, length, ANYWHERE)
        add_lower_tiers(self.matches, self.in_memory, self.anywhere if self.used_tiers & ~IN_MEMORY else self.in_memory)
        return self.matches.count

    cdef void remove_worker(self, int32_t worker) noexcept:
        if worker >= self.capacity:
            return
        cdef AnnouncedWorker* holder = &self.holders[worker]
        cdef uint32_t lifetime = holder.lifetime
        self.forgotten_blocks += holder.table.size
        table_free(&holder.table)
        table_free(&holder.strays)
        memset(holder, 0, sizeof(AnnouncedWorker))
        holder.lifetime = lifetime + 1
        sweep(self)

    cdef void free_forgotten(self) noexcept:
        while self.forgotten_blocks:
            sweep(self)

    cdef uint64_t ancestor_of(self, int32_t worker, uint64_t block_hash, int64_t tokens) noexcept:
        if not 0 < tokens <= self.start_of(worker, block_hash):
            return block_hash
        cdef const BlockRun* run = &self.runs.records[table_bucket(&self.holders[worker].table, block_hash).run]
        cdef NodeId node = run.tip
        cdef const Span* listed
        cdef size_t i
        if tokens > run.start:
            return hash_of(&blocks_of(run)[max(0, (tokens - run.start) // run.block_size - 1)])
        while self.runs.tree.at(node).depth - self.runs.tree.at(node).length >= tokens:
            node = self.runs.tree.at(node).parent
        listed = self.runs.listed_at(node)
        for i in range(listed.length):
            run = &self.runs.records[listed.data[i]]
            if run.worker == worker and run.lifetime == self.holders[worker].lifetime:
                if depth_after(run, 1) <= tokens <= depth_after(run, block_count(run)):
                    return hash_of(&blocks_of(run)[(tokens - run.start) // run.block_size - 1])
        return block_hash

    cdef dict stats(self):
        self.free_forgotten()
        cdef dict stats = self.counts
        stats["blocks"] = sum([self.holders[worker].table.size for worker in range(self.capacity)])
        stats["nodes"] = self.runs.tree.node_count
        return stats

    cdef int check(self) except -1:
        cdef list blocks = [0] * self.capacity, gpu_tokens = [0] * self.capacity
        cdef BlockPlace* place
        cdef BlockRun* run
        cdef Py_ssize_t number, i
        self.free_forgotten()
        self.runs.check()
        for number in range(NO_RUN + 1, self.runs.used):
            run = &self.runs.records[number]
            if block_count(run) == 0:
                continue
            for i in range(block_count(run)):
                place = table_bucket(&self.holders[run.worker].table, hash_of(&blocks_of(run)[i]))
                if place.run != number or place.index != i:
                    raise RadixError(f"block {i} of run {number} is not where its hash leads")
            on_gpu = [blocks_of(run)[i].copies & ON_GPU != 0 for i in range(block_count(run))]
            if run.gpu_blocks != [*on_gpu, False].index(False) or not blocks_of(run)[block_count(run) - 1].copies:
                raise RadixError(f"run {number} miscounts its blocks on the GPU, or ends with one that is gone")
            blocks[run.worker] += block_count(run)
            gpu_tokens[run.worker] += sum(on_gpu) * run.block_size
        for i in range(self.capacity):
            if blocks[i] != self.holders[i].table.size or gpu_tokens[i] != self.holders[i].gpu_tokens:
                raise RadixError(f"worker {i} miscounts its blocks")
        return 0


cdef Copies read_copies(object value, str name) except *:
    return BY_ENGINE if value is None else COUNTED if check_flag(value, name) else NOT_COUNTED


cdef void add_lower_tiers(Matches matches, Matches in_memory, Matches anywhere) noexcept:
    cdef Py_ssize_t i
    cdef int32_t worker, on_gpu, near
    cdef double credit
    for i in range(anywhere.count):
        worker = anywhere.found[i]
        on_gpu, near = matches.lengths[worker], in_memory.lengths[worker]
        credit = HOST_CREDIT * (near - on_gpu) + STORAGE_CREDIT * (anywhere.lengths[worker] - near)
        matches.note(worker, on_gpu + <int32_t>credit)


cdef int make_room(AnnouncedIndex index, Py_ssize_t capacity) except -1:
    index.matches.reserve(capacity)
    index.in_memory.reserve(capacity)
    index.anywhere.reserve(capacity)
    index.holders = <AnnouncedWorker*>grow_zeroed(index.holders, index.capacity, capacity, sizeof(AnnouncedWorker))
    index.capacity = capacity
    return 0


cdef inline object tree_namespace(object namespace):
    """No adapter and no salt is no namespace."""
    if type(namespace) is tuple and len(<tuple>namespace) == 2:
        if (<tuple>namespace)[0] is None and (<tuple>namespace)[1] is None:
            return None
    return namespace


cdef void sweep(AnnouncedIndex index) noexcept:
    """Frees some of the runs of removed workers."""
    cdef Py_ssize_t steps = SWEEP_STEPS
    cdef BlockRun* run
    while index.forgotten_blocks and steps > 0:
        index.next_swept = index.next_swept % (index.runs.used - 1) + 1
        run = &index.runs.records[index.next_swept]
        steps -= 1
        if block_count(run) and run.lifetime != index.holders[run.worker].lifetime:
            index.forgotten_blocks -= block_count(run)
            index.runs.shorten(index.next_swept, 0)
            steps -= STEPS_TO_FREE


# Matching


cdef void find_matches(
    AnnouncedIndex index, Matches matches, object namespace, const uint32_t* tokens, Py_ssize_t length, uint32_t tiers
) noexcept:
    cdef NodeId node = ROOT, child
    cdef TreeNode* record
    cdef Py_ssize_t depth = 0
    matches.clear()
    namespace = tree_namespace(namespace)
    while depth < length:
        child = index.runs.tree.descend(node, namespace, tokens + depth, 1).node
        if child == node:
            break
        node, record = child, index.runs.tree.at(child)
        depth += mismatch(record.key.data, tokens + depth, min(<Py_ssize_t>record.length, length - depth))
        credit_runs(index, matches, index.runs.listed_at(node), depth, tiers)
        if depth < record.depth:
            break


cdef void credit_runs(
    AnnouncedIndex index, Matches matches, const Span* listed, Py_ssize_t depth, uint32_t tiers
) noexcept:
    """Moves each worker's length on over its whole blocks up to `depth`, where it has no gap before them."""
    cdef BlockRun* run
    cdef Py_ssize_t blocks, before
    cdef size_t i
    for i in range(listed.length):
        run = &index.runs.records[listed.data[i]]
        before = matches.lengths[run.worker]
        if before < run.start or (index.forgotten_blocks and run.lifetime != index.holders[run.worker].lifetime):
            continue
        if tiers == ON_GPU:
            blocks = run.gpu_blocks
        else:
            blocks = max((before - run.start) // run.block_size, run.gpu_blocks if tiers & ON_GPU else 0)
            while blocks < block_count(run) and depth_after(run, blocks) < depth:
                if not blocks_of(run)[blocks].copies & tiers:
                    break
                blocks += 1
        if depth_after(run, blocks) > depth:
            blocks = <uint32_t>(depth - run.start) // <uint32_t>run.block_size
        matches.note(run.worker, depth_after(run, blocks))


# Storing


cdef bint follows_group(AnnouncedIndex index, int32_t worker, BlockStored event) noexcept:
    """A hybrid model announces each hash once for each group of layers, and its groups evict on their own.

    One group is followed: the first with full attention, since only that has a whole prefix, and till then the first.
    """
    cdef AnnouncedWorker* holder = &index.holders[worker]
    if event.group_index == NO_GROUP or event.group_index == holder.group - 1:
        return True
    if holder.group:
        if holder.full_attention or not event.full_attention or len(event.tokens) == 0:
            return False
        index.remove_worker(worker)
    holder.group, holder.full_attention = event.group_index + 1, event.full_attention and len(event.tokens) != 0
    return True


cdef int store(AnnouncedIndex index, int32_t worker, BlockStored event) except -1:
    cdef BlockTable* table = &index.holders[worker].table
    cdef const uint64_t* hashes = hashes_of(event)
    cdef BlockPlace last = BlockPlace(0, NO_RUN, -1), known
    cdef bint placed = len(event.tokens) != 0  # whether new blocks have tokens, and a known block or the root before
    cdef Py_ssize_t i, end
    if not follows_group(index, worker, event):
        index.counts.other_groups += event.count
        return 0
    table_reserve(table, event.count)
    index.holders[worker].counts_copies |= event.counts_copies
    index.used_tiers |= <uint32_t>ON_GPU << 8 * event.tier_index
    if tree_namespace(event.namespace) is not None:
        index.has_namespaces = True
    cdef int64_t orphans_before = index.counts.orphans
    for i in range(min(event.count, <Py_ssize_t>LOOKAHEAD)):
        table_prefetch(table, hashes[i])
    if event.has_parent:
        for i in range(event.count):
            if hashes[i] == event.parent:
                index.counts.refused += event.count
                return 0
        last = table_bucket(table, event.parent)[0]
        placed = placed and last.run != NO_RUN

    cdef bint is_counted = counts_copies(index, worker, event)
    if not placed:
        store_strays(&index.holders[worker], event, last.run == NO_RUN, is_counted)
    i = 0
    while i < event.count:
        known = table_bucket(table, hashes[i])[0]
        if placed:
            end = depth_after_place(index, last) + event.block_size
            # A hash stands for a whole prefix, so it cannot be at two depths.
            if end > MAX_LENGTH or (known.run != NO_RUN and depth_after_place(index, known) != end):
                index.counts.refused += event.count - i
                return 0
        if known.run != NO_RUN:
            add_copy(index, &index.runs.records[known.run], known.index, event.tier_index, is_counted)
            last, placed = known, len(event.tokens) != 0
            i += 1
        elif placed:
            i += add_new_blocks(index, worker, event, i, &last)
        else:
            index.counts.orphans += 1
            i += 1
    if event.tier_index == GPU:
        note_stored(&index.holders[worker], event, index.counts.orphans - orphans_before)
    return 0


cdef int store_strays(AnnouncedWorker* holder, BlockStored event, bint lacks_parent, bint is_counted) except -1:
    """Text is linked to blocks by their tag, so they are of use although no tokens can be matched to them.

    A router that starts late never hears of a system prompt that stays cached, so all of its blocks are such.
    """
    cdef bint is_tagged = event.session_id is not None and event.has_parent and lacks_parent
    if not (is_tagged or holder.strays.size):
        return 0
    cdef BlockTable* strays = &holder.strays
    cdef BlockPlace* place
    cdef Py_ssize_t i
    table_reserve(strays, event.count + 1)
    if is_tagged and not (place := table_bucket(strays, event.parent)).run:  # the request has just hit it
        place[0], strays.size = BlockPlace(event.parent, 1, with_copy(0, event.tier_index, False)), strays.size + 1
    for i in range(event.count):
        place = table_bucket(strays, hashes_of(event)[i])
        if place.run:
            place.index = with_copy(place.index, event.tier_index, is_counted)
        elif is_tagged:
            place[0] = BlockPlace(hashes_of(event)[i], 1, with_copy(0, event.tier_index, False))
            strays.size += 1
    return 0


cdef inline uint32_t with_copy(uint32_t copies, int tier, bint is_counted) noexcept:
    cdef uint32_t in_tier = copies >> 8 * tier & 0xFF
    return copies + (<uint32_t>(in_tier == 0 or (is_counted and in_tier < 0xFF)) << 8 * tier)


cdef inline void note_stored(AnnouncedWorker* holder, BlockStored event, int64_t orphans) noexcept:
    holder.recent_tokens += event.count * event.block_size
    holder.recent_orphans += orphans * event.block_size
    while holder.recent_tokens > RECENT_TOKENS:
        holder.recent_tokens >>= 1
        holder.recent_orphans >>= 1


cdef inline Py_ssize_t depth_after_place(AnnouncedIndex index, BlockPlace place) noexcept:
    return depth_after(&index.runs.records[place.run], place.index + 1) if place.run != NO_RUN else 0


cdef Py_ssize_t add_new_blocks(
    AnnouncedIndex index, int32_t worker, BlockStored event, Py_ssize_t first, BlockPlace* last
) except -1:
    """Adds the event's blocks from `first` up to the next known one after `last`, which moves on. Returns how many."""
    cdef BlockTable* table = &index.holders[worker].table
    cdef const uint64_t* hashes = hashes_of(event) + first
    cdef Py_ssize_t room = MAX_LENGTH - depth_after_place(index, last[0])
    cdef Py_ssize_t most = min(event.count - first, room // event.block_size), count = 0, i
    cdef BlockPlace* place
    cdef RunId number
    while count < most:
        if count + LOOKAHEAD < most:
            table_prefetch(table, hashes[count + LOOKAHEAD])
        place = table_bucket(table, hashes[count])
        if place.run != NO_RUN:
            break
        place[0] = BlockPlace(hashes[count], PENDING, 0)
        count += 1
    table.size += count
    try:
        number = index.runs.add(
            worker, last.run, last.index + 1, tree_namespace(event.namespace),
            hashes, tokens_of(event) + first * event.block_size, count, event.block_size,
        )
    except BaseException:
        for i in range(count):
            table_remove(table, hashes[i])
        raise
    cdef BlockRun* run = &index.runs.records[number]
    run.lifetime = index.holders[worker].lifetime
    for i in range(count):
        last[0] = BlockPlace(hashes[i], number, block_count(run) - count + i)
        table_bucket(table, hashes[i])[0] = last[0]
        add_copy(index, run, last.index, event.tier_index, False)
    return count


cdef inline bint counts_copies(AnnouncedIndex index, int32_t worker, BlockStored event) noexcept:
    """Left to the engine, a repeat counts only where it must be a second copy, or the block would never be forgotten.

    A lower tier has one copy of each hash. And on request, vLLM announces a prefix again, from its start, on each hit.
    """
    if index.copies == BY_ENGINE:
        return index.holders[worker].counts_copies and event.tier_index == GPU and event.has_parent
    return index.copies == COUNTED


cdef inline void add_copy(AnnouncedIndex index, BlockRun* run, Py_ssize_t place, int tier, bint is_counted) noexcept:
    cdef Block* blocks = blocks_of(run)
    cdef uint32_t copies = blocks[place].copies >> 8 * tier & 0xFF
    blocks[place].copies = with_copy(blocks[place].copies, tier, is_counted)
    if copies:
        index.counts.repeats += 1
        return
    index.counts.stored += 1
    if tier == GPU:
        index.holders[run.worker].gpu_tokens += run.block_size
        while run.gpu_blocks < block_count(run) and blocks[run.gpu_blocks].copies & ON_GPU:
            run.gpu_blocks += 1


# Removing


cdef void remove(AnnouncedIndex index, AnnouncedWorker* holder, BlockRemoved event) noexcept:
    cdef const uint64_t* hashes = hashes_of(event)
    cdef int shift = 8 * event.tier_index
    cdef BlockPlace place
    cdef BlockRun* run
    cdef Block* block
    cdef Py_ssize_t i
    if event.group_index != NO_GROUP and holder.group and event.group_index != holder.group - 1:
        index.counts.other_groups += event.count
        return
    if holder.strays.size:
        remove_strays(&holder.strays, event)
    if holder.table.size == 0:
        index.counts.unknown_removals += event.count
        return
    for i in range(event.count):
        if i + LOOKAHEAD < event.count:
            table_prefetch(&holder.table, hashes[i + LOOKAHEAD])
        place = table_bucket(&holder.table, hashes[i])[0]
        run = &index.runs.records[place.run]
        if place.run == NO_RUN or not blocks_of(run)[place.index].copies >> shift & 0xFF:
            index.counts.unknown_removals += 1
            continue
        block = &blocks_of(run)[place.index]
        block.copies -= <uint32_t>1 << shift
        if block.copies >> shift & 0xFF:
            continue
        index.counts.removed += 1
        if event.tier_index == GPU:
            holder.gpu_tokens -= run.block_size
            run.gpu_blocks = min(run.gpu_blocks, place.index)
        if block.copies == 0 and place.index == block_count(run) - 1:
            forget_tail(index, holder, place.run)


cdef void remove_strays(BlockTable* strays, BlockRemoved event) noexcept:
    cdef BlockPlace* place
    cdef Py_ssize_t i
    for i in range(event.count):
        place = table_bucket(strays, hashes_of(event)[i])
        if place.run and <uint32_t>place.index >> 8 * event.tier_index & 0xFF:
            place.index = <uint32_t>place.index - (<uint32_t>1 << 8 * event.tier_index)
            if not place.index:
                table_remove(strays, place.hash)


cdef void forget_tail(AnnouncedIndex index, AnnouncedWorker* holder, RunId number) noexcept:
    """A block that is gone keeps its place while later ones of its run are held: the engine may store it again."""
    cdef BlockRun* run = &index.runs.records[number]
    cdef Py_ssize_t kept = block_count(run)
    while kept and blocks_of(run)[kept - 1].copies == 0:
        kept -= 1
        table_remove(&holder.table, hash_of(&blocks_of(run)[kept]))
    index.runs.shorten(number, kept)
