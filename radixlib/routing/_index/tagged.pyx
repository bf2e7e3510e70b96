"""A text prompt's way from its route, through its engine's events, to its links."""

cimport cython
from libc.string cimport memcpy

from radixlib._core.event_types cimport GPU, BlockStored, hashes_of
from radixlib.routing._index.chains cimport Chain
from radixlib.routing._index.fading cimport fading_add, fading_add_text
from radixlib.routing._index.links cimport digest_tail
from radixlib.routing._index.openings cimport opening_digest
from radixlib.routing._index.prompts cimport Symbols


cdef double TOLERANCE = 1.4  # the factor by which a stretch of text may have more tokens than usual, or fewer


@cython.final
cdef class TaggedPrompts:
    def __cinit__(self, AnnouncedIndex announced not None):
        self.announced, self.chains, self.links, self.text = announced, Chains(), Links(announced), Text()
        self.followed, self.block_sizes, self.in_characters = {}, {}, Matches()

    cdef int follow(self, int32_t slot) except -1:
        if slot not in self.followed:
            self.links.reserve(slot + 1)
            self.in_characters.reserve(slot + 1)
            self.followed[slot] = 0
        return 0

    cdef bint match(self, str characters, double chars_per_token) except -1:
        self.is_matched = self.links.count > 0 and has_whole_block(self.sent)
        if not self.is_matched:
            return False
        read_located(self)
        self.text.characters, self.text.chars_per_token = characters, chars_per_token
        try:
            self.links.match(self.text)
        finally:
            self.text.characters = None
        return self.links.matches.count > 0

    cdef bint wants_tag(self, int32_t slot) noexcept:
        return self.sent is not None and has_whole_block(self.sent) and slot in self.followed

    cdef bint describe(self, int32_t slot, str characters, TextFacts* facts) noexcept:
        if self.is_matched:
            self.links.describe(slot, facts)
        self.text.characters, self.text.block = characters, self.sent.shared.blocks[True]
        try:
            facts.length, facts.tail = len(characters), digest_tail(self.text, len(characters))
        except MemoryError:
            return False
        finally:
            self.text.characters = None
        return True

    cdef bint open(
        self, int32_t slot, uint64_t tag, TextFacts facts, Placement placement, double now, bint is_peers
    ) noexcept:
        cdef Chain chain
        try:
            if not self.is_matched:
                read_located(self)
            chain = self.chains.open(slot, tag, self.announced.lifetime_of(slot), now, is_peers)
        except MemoryError:
            return False
        chain.digests, chain.space, chain.text_block = self.text.digests, self.text.space, self.text.block
        chain.text, chain.placement = facts, placement
        return True

    cdef void prefilled(self, int32_t slot, uint64_t tag, bint is_timely) noexcept:
        cdef Chain chain = self.chains.find(slot, tag)
        if chain is not None and not chain.is_prefilled:
            chain.is_prefilled, chain.events_before_token = True, len(chain.event_ends) if is_timely else -1

    cdef void counted(self, int32_t slot, uint64_t tag, int64_t prompt_tokens, int64_t cached_tokens) noexcept:
        cdef Chain chain = self.chains.find(slot, tag)
        if chain is not None:
            chain.prompt_tokens = max(chain.prompt_tokens, prompt_tokens)
            chain.cached_tokens = max(chain.cached_tokens, cached_tokens)

    cdef void close(self, int32_t slot, uint64_t tag, double now) noexcept:
        cdef Chain chain = self.chains.find(slot, tag)
        if chain is not None and chain.open_routes:
            self.chains.close(chain, now)
            settle(self, chain)

    cdef void hear(self, int32_t slot, list events, double now, bint may_be_early) noexcept:
        cdef BlockStored event
        cdef Chain chain, late = None
        cdef int64_t start
        for each in events:
            if type(each) is not BlockStored or (<BlockStored>each).session_id is None:
                continue
            event = <BlockStored>each
            if event.tier_index != GPU or not event.count or not self.announced.has_whole_prefixes(slot, event):
                continue
            start = self.announced.start_of(slot, hashes_of(event)[0]) if event.has_parent else 0
            try:
                chain = self.chains.hear(slot, event, start, self.announced.lifetime_of(slot), now, may_be_early)
            except MemoryError:
                continue
            if chain is not None and not chain.open_routes and chain is not late:
                if late is not None:
                    settle(self, late)
                late = chain
        if late is not None:
            settle(self, late)


cdef inline bint has_whole_block(SentIndex sent) noexcept:
    return sent.symbols.is_text and sent.symbols.count >= sent.shared.blocks[True]


cdef int read_located(TaggedPrompts tagged) except -1:
    cdef Symbols symbols = tagged.sent.to_share()
    cdef Py_ssize_t block = symbols.blocks[True], later = symbols.count - block
    cdef bytearray digests = bytearray(8 * (1 + later))
    (<uint64_t*><char*>digests)[0] = opening_digest(symbols)
    memcpy(<char*>digests + 8, <const uint64_t*>symbols.data + block, 8 * later)
    tagged.text.digests, tagged.text.space, tagged.text.block = bytes(digests), tagged.sent.space, block
    return 0


cdef void settle(TaggedPrompts tagged, Chain chain) noexcept:
    """Links a chain whose routes have ended. Each later event does so again."""
    if chain.open_routes or chain.is_spoilt or chain.digests is None or tagged.sent is None:
        return
    if chain.lifetime != tagged.announced.lifetime_of(chain.worker) or chain.worker not in tagged.followed:
        return
    if not chain.stored():
        # It was all cached, or else its tag never reached the events. Only the first leaves its links to speak for it.
        slack = tagged.block_sizes.get(chain.worker, 0) + chain.tokens_in_text_block()
        if chain.text.linked_hit and chain.text.tokens - chain.text.linked_hit <= slack:
            tagged.sent.leave_to_links(chain.worker, &chain.placement)
        return
    cdef int64_t start, prompt_tokens
    cdef Py_ssize_t i
    if chain.start < 0:
        chain.guessed_start = guess_start(tagged, chain)
    start, prompt_tokens = chain.extent()
    if chain.start < 0:  # so that the prompts which go on from here agree with this one
        tagged.announced.guess_end(chain.worker, chain.parent, start)
        for i in range(chain.stored()):
            tagged.announced.guess_end(chain.worker, chain.hash_at(i), start + (i + 1) * chain.block_size)
    try:
        tagged.links.link(chain, start, prompt_tokens)
        tagged.block_sizes[chain.worker] = chain.block_size
        tagged.followed[chain.worker] += not chain.has_taught
    except MemoryError:
        return
    tagged.sent.leave_to_links(chain.worker, &chain.placement)
    if not chain.has_taught and chain.is_prefilled and chain.knows_start():
        learn(tagged, chain, start, prompt_tokens)
    chain.has_taught = True


cdef int64_t guess_start(TaggedPrompts tagged, Chain chain) noexcept:
    """The first guess rests on one prompt's length. The text that later prompts share shows if it is far off."""
    cdef int64_t guess = tagged.announced.guessed_end(chain.worker, chain.parent)
    cdef double shared = (chain.text.linked_blocks + 0.5) * chain.tokens_in_text_block()
    if guess < 0 or chain.text.answer_from or not chain.text.linked_blocks:
        return guess
    if shared / TOLERANCE <= guess + chain.block_size and guess <= TOLERANCE * shared:
        return guess
    return max(1, <int64_t>shared // chain.block_size) * chain.block_size


cdef void learn(TaggedPrompts tagged, Chain chain, int64_t start, int64_t prompt_tokens) noexcept:
    cdef int64_t size = chain.text.answer_size
    # A hit that falls short of the earlier prompt shows an eviction, and nothing of the template.
    if size and start >= chain.text.answer_from - chain.block_size:
        fading_add(&tagged.links.answers_hit, max(0, min(start - chain.text.answer_from, size)), size)
    if chain.prompt_tokens < 0 <= chain.events_before_token and prompt_tokens:  # the engine's own count teaches anyway
        fading_add_text(tagged.chars_per_token, chain.text.length, prompt_tokens)
