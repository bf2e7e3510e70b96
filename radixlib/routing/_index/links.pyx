"""Links text to the engines' blocks, so that KV events speak for prompts whose tokens the router does not know."""

cimport cython
from libc.math cimport llround
from libc.stdint cimport INT64_MAX, uint32_t

from radixlib._core.kernels cimport mismatch
from radixlib._core.memory cimport deallocate
from radixlib._core.spans cimport Span
from radixlib._core.tree cimport NO_NODE, ROOT, NodeId, TreeNode
from radixlib.routing._index.announced cimport ANYWHERE, IN_MEMORY, ON_GPU, add_lower_tiers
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
from radixlib.routing._index.fading cimport fading_value
from radixlib.routing._index.holdings cimport grow_zeroed
from radixlib.routing._index.prompts cimport digest_text

from radixlib.errors import RadixError


cdef enum:
    WORDS = 2  # of the tree's, for one block of text
    SWEPT_RUNS = 8  # for each one that is added

    # Flags beside a link's tokens.
    BORROWED = 1 << 30  # its block is one that the prompt hit, which may stay for others long after this text
    OBSERVED = 1 << 29  # its tokens are the hit of a prompt that parted from the linked text in the next block
    TOKENS = OBSERVED - 1

    NO_BLOCK = 0  # as a link's hash: its text is less than one of the engine's blocks


# A place in a text, in blocks, and the tokens before it.
cdef struct Knot:
    double place
    double tokens


@cython.final
@cython.no_gc
cdef class Text:
    pass


@cython.final
cdef class Links:
    def __cinit__(self, AnnouncedIndex announced not None):
        self.announced, self.runs, self.max_count = announced, Runs(), INT64_MAX
        self.answers_hit = Fading(32, 64)
        self.matches, self.in_memory, self.anywhere = Matches(), Matches(), Matches()
        self.depths, self.answers_from, self.answer_sizes = Matches(), Matches(), Matches()

    def __dealloc__(self):
        deallocate(self.sequels)

    cdef int reserve(self, Py_ssize_t workers) except -1:
        for each in self.matches, self.in_memory, self.anywhere, self.depths, self.answers_from, self.answer_sizes:
            (<Matches>each).reserve(workers)
        return 0

    cdef int match(self, Text text) except -1:
        cdef uint32_t tiers = self.announced.used_tiers
        self.tokens = self.known_length = 0
        self.answers_from.clear()
        self.answer_sizes.clear()
        find_matches(self, text, ON_GPU, self.matches)
        if tiers & ~ON_GPU:
            find_matches(self, text, IN_MEMORY, self.in_memory)
            if tiers & ~IN_MEMORY:
                find_matches(self, text, ANYWHERE, self.anywhere)
            add_lower_tiers(self.matches, self.in_memory, self.anywhere if tiers & ~IN_MEMORY else self.in_memory)
        return 0

    cdef void describe(self, int32_t worker, TextFacts* facts) noexcept:
        facts.linked_hit = max(self.matches.lengths[worker], self.in_memory.lengths[worker])
        facts.linked_blocks = self.depths.lengths[worker] // WORDS
        facts.answer_from, facts.answer_size = self.answers_from.lengths[worker], self.answer_sizes.lengths[worker]

    cdef int link(self, Chain chain, int64_t start, int64_t prompt_tokens) except -1:
        cdef Py_ssize_t capacity = 2 * self.runs.used + 16, kept
        cdef RunId run
        if self.runs.used >= self.sequel_capacity:
            self.sequels = <Sequel*>grow_zeroed(self.sequels, self.sequel_capacity, capacity, sizeof(Sequel))
            self.sequel_capacity = capacity
        sweep(self)
        run, kept = deepest_held(self, chain)
        cdef bint goes_on = kept and is_next_turn(self, run, kept, chain, start)
        cdef Knot knot = Knot(0, 0)
        if goes_on:
            knot = Knot(self.sequels[run].length / <double>chain.text_block, self.sequels[run].prompt_tokens)
        elif kept:
            knot = learn_from_hit(self, run, kept, chain, start)
        cdef Py_ssize_t depth = depth_after(&self.runs.records[run], kept) if kept else 0
        drop_evicted(self, chain, depth)
        run = add_links(self, run, kept, chain, knot, start, prompt_tokens, 0 if goes_on else BORROWED)

        cdef int64_t end = start + chain.block_size * chain.stored()
        if run != NO_RUN and 4 * end_of(self, run) == len(chain.digests) and prompt_tokens < end + chain.block_size:
            self.sequels[run] = Sequel(
                chain.block_size, end_of(self, run), chain.text.length, chain.text.tail,
                prompt_tokens, hash_before(chain, prompt_tokens - start), end, chain.hash_at(chain.stored() - 1),
            )
        return 0

    cdef int check(self) except -1:
        self.runs.check()
        if self.count != sum([block_count(&self.runs.records[run]) for run in range(NO_RUN + 1, self.runs.used)]):
            raise RadixError("the links are miscounted")
        return 0


cdef uint64_t digest_tail(Text text, int64_t length) except? 0:
    return digest_text(text.characters[length // text.block * text.block:length])


cdef inline int64_t tokens_of(const BlockRun* run, Py_ssize_t link) noexcept:
    return blocks_of(run)[link].copies & TOKENS


cdef inline Py_ssize_t end_of(Links links, RunId run) noexcept:
    return depth_after(&links.runs.records[run], block_count(&links.runs.records[run]))


cdef inline uint64_t hash_before(Chain chain, int64_t tokens) noexcept:
    """Of the last block that ends within so many tokens of the chain's start."""
    if tokens >= chain.block_size:
        return chain.hash_at(tokens // chain.block_size - 1)
    return chain.parent if chain.has_parent else NO_BLOCK


cdef uint64_t hash_for_link(Links links, Chain chain, int64_t tokens, int64_t start) noexcept:
    """A hit may end a few tokens into what only some prompts share. So a link within it keeps clear of its end."""
    if tokens >= start + chain.block_size or not chain.has_parent:
        return hash_before(chain, tokens - start)
    cdef int64_t clear = start - llround(chain.tokens_in_text_block())
    tokens = max(1, min(tokens, clear) // chain.block_size) * chain.block_size
    return links.announced.ancestor_of(chain.worker, chain.parent, tokens)


cdef inline bint holds(Links links, const BlockRun* run, uint64_t block_hash, uint32_t tiers) noexcept:
    return block_hash == NO_BLOCK or links.announced.copies_of(run.worker, block_hash) & tiers != 0


cdef Py_ssize_t held_links(Links links, const BlockRun* run, Py_ssize_t most, uint32_t tiers) noexcept:
    """Engines evict a block before its parent, so those that are held come first."""
    if most == 0 or holds(links, run, hash_of(&blocks_of(run)[most - 1]), tiers):
        return most
    cdef Py_ssize_t low = 0, high = most - 1, middle
    while low < high:
        middle = (low + high) // 2
        if holds(links, run, hash_of(&blocks_of(run)[middle]), tiers):
            low = middle + 1
        else:
            high = middle
    return low


# A walk down the tree along a prompt's digests


cdef struct Walk:
    NodeId node
    Py_ssize_t depth


cdef inline bint step_down(Links links, Walk* walk, object space, bytes digests) noexcept:
    cdef const uint32_t* words = <const uint32_t*><const char*>digests
    cdef Py_ssize_t length = len(digests) // 4
    if walk.depth == length or walk.depth < links.runs.tree.at(walk.node).depth:
        return False
    cdef NodeId child = links.runs.tree.descend(walk.node, space, words + walk.depth, 1).node
    if child == walk.node:
        return False
    cdef TreeNode* record = links.runs.tree.at(child)
    walk.depth += mismatch(record.key.data, words + walk.depth, min(<Py_ssize_t>record.length, length - walk.depth))
    walk.node = child
    return True


cdef inline Py_ssize_t links_within(const BlockRun* run, Py_ssize_t depth) noexcept:
    return max(0, min(block_count(run), (depth - run.start) // WORDS))


# Matching


cdef int find_matches(Links links, Text text, uint32_t tiers, Matches matches) except -1:
    cdef Walk walk = Walk(ROOT, 0)
    cdef const Span* listed
    cdef BlockRun* run
    cdef Py_ssize_t held
    cdef size_t i
    matches.clear()
    links.depths.clear()
    while step_down(links, &walk, text.space, text.digests):
        listed = links.runs.listed_at(walk.node)
        for i in range(listed.length):
            run = &links.runs.records[listed.data[i]]
            if links.depths.lengths[run.worker] >= run.start:
                if held := held_links(links, run, links_within(run, walk.depth), tiers):
                    links.depths.note(run.worker, depth_after(run, held))
                    matches.note(run.worker, <int32_t>hit_of(links, text, listed.data[i], held, tiers))
    return 0


cdef int64_t hit_of(Links links, Text text, RunId number, Py_ssize_t held, uint32_t tiers) except -1:
    """The tokens that the engine has of a text that matches so many of a run's links."""
    cdef const BlockRun* run = &links.runs.records[number]
    cdef const Sequel* sequel = &links.sequels[number]
    cdef int64_t tokens = tokens_of(run, held - 1), size = sequel.block_size, length = len(text.characters)
    cdef int64_t known = depth_after(run, held) // WORDS * text.block, hit = tokens, answer = 0
    cdef bint has_prompt = has_sequel(links, number, held) and holds(links, run, sequel.prompt_hash, tiers)
    if has_prompt and length >= sequel.length and digest_tail(text, sequel.length) == sequel.tail:
        known, tokens, hit = sequel.length, sequel.prompt_tokens, sequel.prompt_tokens // size * size
        if holds(links, run, sequel.answer_hash, tiers):
            answer = min(sequel.answer_end, tokens + llround((length - known) / text.chars_per_token))
            answer = max(0, answer // size * size - hit)
        links.answers_from.note(run.worker, hit)
        if links.answers_from.lengths[run.worker] == hit:
            links.answer_sizes.note(run.worker, answer)
    elif not blocks_of(run)[held - 1].copies & OBSERVED:  # it parts from the linked text somewhere in the next block
        if has_prompt:
            hit = (tokens + sequel.prompt_tokens) // 2
        elif held < block_count(run) and holds(links, run, hash_of(&blocks_of(run)[held]), tiers):
            hit = (tokens + tokens_of(run, held)) // 2
    if known > links.known_length:
        links.known_length, links.tokens = known, tokens + (length - known) / text.chars_per_token
    return hit // size * size + llround(answer * fading_value(&links.answers_hit))


cdef inline bint has_sequel(Links links, RunId run, Py_ssize_t count) noexcept:
    """Whether a prompt ended after so many of the run's links."""
    return links.sequels[run].depth == end_of(links, run) == depth_after(&links.runs.records[run], count)


# Linking


cdef (RunId, Py_ssize_t) deepest_held(Links links, Chain chain) noexcept:
    """The run with the worker's last held link along the chain's text, and its links up to that one."""
    cdef Walk walk = Walk(ROOT, 0)
    cdef const Span* listed
    cdef BlockRun* run
    cdef RunId last = NO_RUN
    cdef Py_ssize_t depth = 0, kept = 0, held
    cdef size_t i
    while step_down(links, &walk, chain.space, chain.digests):
        listed = links.runs.listed_at(walk.node)
        for i in range(listed.length):
            run = &links.runs.records[listed.data[i]]
            if run.worker == chain.worker and run.start <= depth:
                held = held_links(links, run, links_within(run, walk.depth), ANYWHERE)
                if held and depth_after(run, held) > depth:
                    last, kept, depth = listed.data[i], held, depth_after(run, held)
    return last, kept


cdef inline bint is_next_turn(Links links, RunId run, Py_ssize_t kept, Chain chain, int64_t start) noexcept:
    cdef const Sequel* sequel = &links.sequels[run]
    if not has_sequel(links, run, kept) or chain.text.length <= sequel.length:
        return False
    return chain.text.answer_from > 0 or start > sequel.prompt_tokens


cdef Knot learn_from_hit(Links links, RunId number, Py_ssize_t kept, Chain chain, int64_t start) except *:
    """The chain's text parts from the linked one after this link. Its hit shows how many tokens that far really is.

    Links are only estimates, and one at the end of a system prompt would make every request err in the same way.
    """
    cdef Block* link = &blocks_of(&links.runs.records[number])[kept - 1]
    cdef Knot knot = Knot(depth_after(&links.runs.records[number], kept) // WORDS, link.copies & TOKENS)
    cdef uint64_t block_hash = hash_of(link)
    if not chain.knows_start() or (<const char*>&block_hash)[:8] in chain.hashes:  # it was evicted, and is back
        return knot
    cdef double expected = max(knot.tokens, (knot.place + 1) * chain.tokens_in_text_block())
    if start > 2 * (expected + chain.block_size):  # it has hit a prompt that was never linked
        return knot
    block_hash = hash_for_link(links, chain, start, start)
    if knot.tokens >= start + chain.block_size:
        lower_links(links, chain, block_hash, start)
    link[0] = Block(<uint32_t>block_hash, block_hash >> 32, BORROWED | OBSERVED | min(start, <int64_t>TOKENS))
    return Knot(knot.place + 0.5, start + chain.block_size / 2)


cdef void lower_links(Links links, Chain chain, uint64_t shared, int64_t start) noexcept:
    """All along the chain's text, to its hit."""
    cdef Walk walk = Walk(ROOT, 0)
    cdef const Span* listed
    cdef BlockRun* run
    cdef Py_ssize_t link
    cdef size_t i
    while step_down(links, &walk, chain.space, chain.digests):
        listed = links.runs.listed_at(walk.node)
        for i in range(listed.length):
            run = &links.runs.records[listed.data[i]]
            link = held_links(links, run, links_within(run, walk.depth), ANYWHERE) if run.worker == chain.worker else 0
            while link and tokens_of(run, link - 1) >= start + chain.block_size:
                link -= 1
                blocks_of(run)[link] = Block(<uint32_t>shared, shared >> 32, BORROWED | min(start, <int64_t>TOKENS))


cdef void drop_evicted(Links links, Chain chain, Py_ssize_t depth) noexcept:
    """The worker's links past `depth` that lie wholly on the chain's text. The chain's own take their place."""
    cdef Walk walk = Walk(ROOT, 0)
    cdef const Span* listed
    cdef RunId run
    cdef size_t i
    while step_down(links, &walk, chain.space, chain.digests):
        listed = links.runs.listed_at(walk.node)
        for i in range(listed.length):
            run = listed.data[i]
            if links.runs.records[run].worker == chain.worker and depth < end_of(links, run) <= walk.depth:
                shorten(links, run, links_within(&links.runs.records[run], depth))
                walk = Walk(ROOT, 0)  # the tree has changed
                break


cdef RunId add_links(
    Links links, RunId run, Py_ssize_t kept, Chain chain, Knot knot, int64_t start, int64_t prompt_tokens, int if_hit
) except -1:
    """Spreads the text after `knot` evenly over the tokens after it. Those within the hit get the flags `if_hit`."""
    cdef Py_ssize_t first = depth_after(&links.runs.records[run], kept) // WORDS if kept else 0, count = 0, i
    cdef Py_ssize_t most = len(chain.digests) // 8 - first
    cdef double rest = max(0.5, chain.text.length / <double>chain.text_block - knot.place)
    cdef double step = max(0, prompt_tokens - knot.tokens) / rest
    cdef double first_tokens = min(knot.tokens, prompt_tokens) + (first + 1 - knot.place) * step
    cdef bytearray hashes = bytearray(8 * most)
    cdef int64_t tokens, unstored = min(start + chain.block_size * (chain.stored() + 1), <int64_t>TOKENS)
    while count < most and (tokens := llround(first_tokens + count * step)) < unstored:
        (<uint64_t*><char*>hashes)[count] = hash_for_link(links, chain, tokens, start)
        count += 1
    if not count:
        return run
    run = links.runs.add(
        chain.worker, run, kept, chain.space, <const uint64_t*><const char*>hashes,
        <const uint32_t*><const char*>chain.digests + WORDS * first, count, WORDS,
    )
    links.count += count
    links.sequels[run] = Sequel(chain.block_size, 0, 0, 0, 0, 0, 0, 0)
    cdef Block* added = blocks_of(&links.runs.records[run]) + block_count(&links.runs.records[run]) - count
    for i in range(count):
        tokens = llround(first_tokens + i * step)
        added[i].copies = tokens | (if_hit if tokens < start + chain.block_size else 0)
        added[i].copies |= BORROWED if hash_of(&added[i]) == NO_BLOCK else 0
    return run


# Forgetting. No event touches a link, so those of evicted blocks are found by going round the runs.


cdef void sweep(Links links) noexcept:
    cdef BlockRun* run
    cdef RunId number
    for _ in range(min(<Py_ssize_t>SWEPT_RUNS, links.runs.used - 1)):
        number = links.next_swept = links.next_swept % (links.runs.used - 1) + 1
        run = &links.runs.records[number]
        if links.count > links.max_count:
            shorten(links, number, 0)
        else:
            shorten(links, number, held_links(links, run, block_count(run), ANYWHERE))
            if block_count(run):
                shorten(links, number, links_of_use(links, number))


cdef Py_ssize_t links_of_use(Links links, RunId number) noexcept:
    """Without the borrowed links at its end, once its own blocks are gone and no other text goes on from them."""
    cdef const BlockRun* run = &links.runs.records[number]
    cdef const Sequel* sequel = &links.sequels[number]
    cdef const TreeNode* tip = links.runs.tree.at(run.tip)
    cdef const Span* listed = links.runs.listed_at(run.tip)
    cdef Py_ssize_t kept = block_count(run)
    cdef size_t i
    if tip.first_child != NO_NODE or not blocks_of(run)[kept - 1].copies & BORROWED:
        return kept
    if has_sequel(links, number, kept) and holds(links, run, sequel.answer_hash, ANYWHERE):
        return kept
    for i in range(listed.length):
        if links.runs.records[listed.data[i]].worker == run.worker:
            if end_of(links, listed.data[i]) > end_of(links, number):
                return kept
    while kept and blocks_of(run)[kept - 1].copies & BORROWED and depth_after(run, kept) > tip.depth - tip.length:
        kept -= 1
    return kept


cdef inline void shorten(Links links, RunId run, Py_ssize_t kept) noexcept:
    if kept < block_count(&links.runs.records[run]):
        links.count -= block_count(&links.runs.records[run]) - kept
        links.runs.shorten(run, kept)
