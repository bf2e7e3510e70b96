"""What `adaptive` remembers of past requests.

A prompt is digested in segments that double in length with each octave of depth. So nothing depends on the page size
or on how much text a token stands for, and a prompt of any length takes a few hundred digests at most.
"""

cimport cython
from libc.stdint cimport int32_t, uint64_t

from radixlib._core.kernels cimport digest_blocks
from radixlib._core.spans cimport span_free, span_reserve
from radixlib._core.tree cimport NO_NODE, ROOT, Position, TreeNode
from radixlib.cache.eviction._adaptive.hazards cimport GROUPS, KINDS_PER_GROUP
from radixlib.cache.eviction._adaptive.rival cimport (
    RivalPart,
    rival_drop,
    rival_evict,
    rival_odds,
    rival_score,
    rival_split,
    rival_use,
)
from radixlib.cache.eviction._adaptive.scan_detector cimport add_first_return, add_new_pages


cdef enum:
    SEGMENTS = 32          # in an octave
    SWEEP = 32             # runs whose wait is booked on each request
    REFIT_INTERVAL = 32    # requests
    MEMORY = 5000          # the fewest requests over which evidence fades, while it serves well
    SHORTEST_MEMORY = 300  # and while it does not
    FIRST_DOUBTS = 700     # requests, after which the model begins to be trusted
    HISTORY_FACTOR = 16    # the history covers this many times the most that the cache has held
    OFTEN = 16             # uses, beyond which the count tells nothing more

# What the margin gains for each hit that LRU would have had, per hit that it would have missed.
cdef double CAUTION = 1.2


# Pages that were last used by the same request and have the same kind.
cdef struct UseRecord:
    int64_t used_at
    int64_t booked_until
    float weight  # its share of the pages of that kind in that request, so that long prompts do not outvote short ones
    uint8_t uses
    uint8_t kind
    uint8_t ending
    uint32_t arrival  # see `ScanDetector`


# Of one request, measured against the recent traffic.
cdef struct Traits:
    int growth        # the size class of its new pages
    int pace          # the size class of the wait since its deepest known pages were last used
    int earlier_uses  # of those pages


cdef inline Py_ssize_t pages_in(Py_ssize_t segments) noexcept:
    return segments if segments < 2 * SEGMENTS else (SEGMENTS + segments % SEGMENTS) << (segments // SEGMENTS - 1)


@cython.final
cdef class History:
    def __cinit__(self, Py_ssize_t page_size):
        self.page_size, self.most_nodes = page_size, 64
        self.hazards, self.next_refit = Hazards(), 4
        self.tree = Tree(1)
        self.offset = self.tree.claim(sizeof(UseRecord))
        self.rival.offset = self.tree.claim(sizeof(RivalPart))
        self.leaves = self.tree.new_heap()

    def __dealloc__(self):
        span_free(&self.digests)

    cdef Kinds record(self, object namespace, const uint32_t* words, Py_ssize_t pages, Finding finding) except *:
        self.scans.capacity = max(self.scans.capacity, finding.held, pages)
        self.most_nodes = max(self.most_nodes, finding.nodes)
        forget_beyond(self, HISTORY_FACTOR * self.scans.capacity, HISTORY_FACTOR * self.most_nodes)
        rival_evict(&self.rival, self.tree, finding.held)

        cdef uint64_t tail = digest(self, words, pages)
        cdef Position reached = self.tree.descend(ROOT, namespace, self.digests.data, self.digests.length)
        cdef OpenTurn* turn = same_prompt(self, reached, pages, tail, finding.overlapping)
        if turn != NULL:
            return turn.kinds
        turn = &self.open_turns[(self.clock + 1) % SAMPLE_SPAN]
        turn[0] = OpenTurn(count_request(self, namespace, reached, pages, finding.cached), tail)
        return turn.kinds

    cdef int kind_at(self, Py_ssize_t depth, int deepest) noexcept:
        if self.cursor == ROOT:
            return deepest
        while pages_in(self.tree.at(self.tree.at(self.cursor).parent).depth) >= depth:
            self.cursor = self.tree.at(self.cursor).parent
        return run_at(self, self.cursor).kind

    cdef Py_ssize_t start_of_kind(self) noexcept:
        cdef NodeId node = self.cursor
        while node != ROOT and run_at(self, node).kind == run_at(self, self.cursor).kind:
            node = self.tree.at(node).parent
        return pages_in(self.tree.at(node).depth)

    cdef void ended(self, Kinds kinds, int ending) noexcept:
        cdef NodeId node = kinds.remembered
        cdef OpenTurn* turn = &self.open_turns[kinds.request % SAMPLE_SPAN]
        if turn.kinds.request == kinds.request:
            turn.kinds.remembered = ROOT
        # Stop where a later request has been, or the path has been forgotten.
        while node != ROOT and self.tree.at(node).serial and <uint32_t>run_at(self, node).used_at == kinds.request:
            run_at(self, node).ending = ending
            node = self.tree.at(node).parent

    cdef double margin(self) noexcept:
        """It narrows as evidence comes in, and widens while LRU would do better."""
        cdef double doubt = FIRST_DOUBTS / <double>(self.clock + 1)
        return 1 + max(min(2.0, doubt * doubt), CAUTION * rival_odds(&self.rival))

    cdef size_t bytes_used(self) noexcept:
        return self.tree.bytes_used()


cdef inline UseRecord* run_at(History history, NodeId node) noexcept:
    return <UseRecord*>history.tree.claimed(node, history.offset)


cdef inline Py_ssize_t pages_of(History history, NodeId node) noexcept:
    cdef TreeNode* record = history.tree.at(node)
    return pages_in(record.depth) - pages_in(record.depth - record.length)


cdef Kinds count_request(
    History history, object namespace, Position reached, Py_ssize_t pages, Py_ssize_t cached
) except *:
    cdef NodeId known = cut(history, reached), end = known
    if reached.depth < <int32_t>history.digests.length:
        end = history.tree.add_leaf(known, namespace, history.digests.data + reached.depth,
                                    history.digests.length - reached.depth)
        history.pages += pages_of(history, end)
        history.leaves.discard(known)
    history.clock += 1
    history.typical_pages += (pages - history.typical_pages) / min(history.clock, 1024)

    cdef Py_ssize_t known_pages = max(cached, pages_in(reached.depth))
    if run_at(history, known).uses == 1:
        add_first_return(&history.scans, pages_of(history, known), run_at(history, known).arrival)
    add_new_pages(&history.scans, pages - known_pages)
    if end != known:
        run_at(history, end).arrival = history.scans.new_pages
    cdef Py_ssize_t lru_hit = renew_path(history, end, traits_of(history, known, pages - known_pages))
    # A lease never hits its prompt's last page, so that counts for neither side.
    cdef Py_ssize_t compared = min(pages_in(reached.depth), pages - 1)
    rival_score(&history.rival, min(cached, compared) - min(lru_hit, compared), pages)
    if end != ROOT and history.tree.at(end).first_child == NO_NODE:
        history.leaves.put(end, history.clock, 0)
    learn(history)
    history.cursor = known
    cdef int fresh = run_at(history, end).kind if end != ROOT else 0
    cdef int deepest_known = run_at(history, known).kind if known != ROOT else fresh
    return Kinds(known_pages, deepest_known, fresh, 0, history.clock, end, pages)


cdef OpenTurn* same_prompt(History history, Position reached, Py_ssize_t pages, uint64_t tail, int among) noexcept:
    cdef OpenTurn* turn
    cdef int64_t request
    if reached.node != ROOT and reached.depth == <int32_t>history.digests.length:
        for request in range(history.clock, max(0, history.clock - among), -1):
            turn = &history.open_turns[request % SAMPLE_SPAN]
            if turn.kinds.remembered == reached.node and turn.kinds.asked == pages and turn.tail == tail:
                return turn
    return NULL


cdef void forget_beyond(History history, Py_ssize_t pages, Py_ssize_t nodes) noexcept:
    cdef NodeId leaf, parent
    while history.pages > pages or history.tree.node_count > nodes:
        leaf = history.leaves.first()
        parent = history.tree.at(leaf).parent
        book_wait(history, run_at(history, leaf))
        history.pages -= pages_of(history, leaf)
        history.leaves.discard(leaf)
        rival_drop(&history.rival, history.tree, leaf)
        history.tree.trim(leaf, history.tree.at(leaf).length)
        if parent != ROOT and history.tree.at(parent).first_child == NO_NODE:
            history.leaves.put(parent, run_at(history, parent).used_at, 0)


cdef uint64_t digest(History history, const uint32_t* words, Py_ssize_t pages) except? 0:
    """Fills in `history.digests`, and returns a digest of the pages that are left over."""
    cdef uint64_t digests[2 * SEGMENTS]
    cdef Py_ssize_t i, segment = 1, count = min(pages, 2 * SEGMENTS)
    cdef Span* out = &history.digests
    out.length = 0
    while count:
        span_reserve(out, count)
        if segment * history.page_size == 1:
            for i in range(count):
                digests[i] = words[i]
        else:
            digest_blocks(words, 4 * segment * history.page_size, count, digests)
        for i in range(count):
            out.data[out.length + i] = <uint32_t>digests[i]
        out.length += count
        words += count * segment * history.page_size
        pages -= count * segment
        segment *= 2
        count = min(pages // segment, SEGMENTS)
    if not pages:
        return 1
    digest_blocks(words, 4 * pages * history.page_size, 1, digests)
    return digests[0]


cdef NodeId cut(History history, Position position) except -1:
    if position.within == history.tree.at(position.node).length:
        return position.node
    cdef float pages = pages_of(history, position.node)
    cdef NodeId upper = history.tree.split(position.node, position.within)
    run_at(history, upper).weight *= pages_of(history, upper) / pages
    run_at(history, position.node).weight -= run_at(history, upper).weight
    rival_split(&history.rival, history.tree, upper, position.node, pages_of(history, upper))
    return upper


cdef inline int size_class(double size, double unit, int most) noexcept:
    """0 below `unit`, and one more for each doubling."""
    cdef int doublings = 0
    while doublings < most and size >= unit:
        unit *= 2
        doublings += 1
    return doublings


cdef Traits traits_of(History history, NodeId known, Py_ssize_t new_pages) noexcept:
    cdef UseRecord* last = run_at(history, known)
    cdef int64_t wait = history.clock - last.used_at
    if 0 < last.uses < OFTEN:
        history.returns += 1
        history.typical_wait += (wait - history.typical_wait) / min(history.returns, 1024)
    cdef int growth = size_class(new_pages, history.typical_pages / 12, 7)
    return Traits(growth, size_class(wait, history.typical_wait / 2, 2), last.uses)


cdef int kind_of(int uses, const Traits* request) noexcept:
    """The group is by how often the pages were used before, and the variant by what this request is like."""
    cdef int group, variant = 3 * ((request.growth > 1) + (request.growth > 2))
    if uses >= OFTEN:
        group, variant = GROUPS - 1, 0
    elif uses:
        group, variant = 2 + (uses > 1) + (uses > 2) + (uses > 4), variant + request.pace
    elif 0 < request.earlier_uses < OFTEN:  # a conversation's next turn, not a new one behind a common system prompt
        group, variant = 1, variant + (request.earlier_uses > 1) + (request.earlier_uses > 3)
    else:
        group, variant = 0, request.growth
    return group * KINDS_PER_GROUP + variant


cdef Py_ssize_t renew_path(History history, NodeId node, Traits request) noexcept:
    """Book the hit on each run of the path, and start its next wait under its new kind. Returns LRU's hit."""
    cdef Tree tree = history.tree
    cdef NodeId first
    cdef UseRecord* run
    cdef int kind
    cdef float total
    cdef Py_ssize_t lru_hit = 0
    while node != ROOT:
        first, total = node, 0
        kind = kind_of(run_at(history, node).uses, &request)
        while node != ROOT and kind == kind_of(run_at(history, node).uses, &request):
            total += pages_of(history, node)
            node = tree.at(node).parent
        while first != node:
            run = run_at(history, first)
            if run.uses:
                book_wait(history, run)
                history.hazards.came_back(run.kind, run.ending, run.weight, history.clock - run.used_at)
            run.used_at = run.booked_until = history.clock
            run.weight, run.uses, run.kind = pages_of(history, first) / total, min(run.uses + 1, OFTEN), kind
            run.ending = 0
            lru_hit += rival_use(&history.rival, tree, first, pages_of(history, first))
            first = tree.at(first).parent
    return lru_hit


cdef inline void book_wait(History history, UseRecord* run) noexcept:
    history.hazards.waited(
        run.kind, run.ending, run.weight, run.booked_until - run.used_at, history.clock - run.used_at
    )
    run.booked_until = history.clock


cdef void learn(History history) noexcept:
    """Runs that never come back are evidence too, so each request books the wait of a few, in turn."""
    cdef Tree tree = history.tree
    for _ in range(min(SWEEP, tree.used - 1)):
        history.swept = history.swept + 1 if history.swept + 1 < tree.used else 1
        if tree.at(history.swept).serial:
            book_wait(history, run_at(history, history.swept))
    if history.clock < history.next_refit:
        return
    cdef int interval = 4 if history.clock < 4 * REFIT_INTERVAL else REFIT_INTERVAL
    history.next_refit = history.clock + interval
    # Losing to LRU means that the traffic has changed, so then the old evidence fades quickly.
    cdef double memory = max(<Py_ssize_t>MEMORY, tree.node_count) / max(1.0, 10 * rival_odds(&history.rival) - 9)
    history.hazards.refit(1 - interval / max(<double>SHORTEST_MEMORY, memory))
