# What LRU would hold in the same room, kept over the history's tree, and how `adaptive` has been doing against it.
# Whatever misleads the hazard model, such as a change of traffic, shows here as hits that LRU would have had.

from libc.stdint cimport int32_t, int64_t

from radixlib._core.tree cimport ROOT, NodeId, Tree


cdef enum:
    SCORED_REQUESTS = 500  # over which the score fades
    NOISE = 333            # a lead of one page in this many that were asked for tells nothing


# In each node's record. The nodes that LRU holds form a ring through ROOT, whose `older` is the newest.
cdef struct RivalPart:
    NodeId older
    NodeId newer
    int32_t pages  # that LRU holds of this node; with none, it is not in the ring


cdef struct Rival:
    size_t offset
    int64_t pages
    double won    # recent hits that LRU would have missed, in pages
    double lost   # and the reverse
    double asked  # recent pages of all requests
    int64_t lead  # all that was ever won, less all that was lost


cdef inline RivalPart* rival_part(const Rival* rival, Tree tree, NodeId node) noexcept:
    return <RivalPart*>tree.claimed(node, rival.offset)


cdef inline void rival_drop(Rival* rival, Tree tree, NodeId node) noexcept:
    cdef RivalPart* part = rival_part(rival, tree, node)
    if part.pages:
        rival_part(rival, tree, part.older).newer = part.newer
        rival_part(rival, tree, part.newer).older = part.older
        rival.pages -= part.pages
        part.pages = 0


cdef inline void rival_put(Rival* rival, Tree tree, NodeId node, int32_t pages, NodeId older) noexcept:
    """The node is not in the ring, and joins it just after `older`."""
    cdef NodeId newer = rival_part(rival, tree, older).newer
    rival_part(rival, tree, node)[0] = RivalPart(older, newer, pages)
    rival_part(rival, tree, older).newer = rival_part(rival, tree, newer).older = node
    rival.pages += pages


cdef inline int32_t rival_use(Rival* rival, Tree tree, NodeId node, int32_t pages) noexcept:
    """Returns how many of the node's pages LRU had. Use a path from its end, so that its end goes first."""
    cdef int32_t held = rival_part(rival, tree, node).pages
    rival_drop(rival, tree, node)
    rival_put(rival, tree, node, pages, rival_part(rival, tree, ROOT).older)
    return held


cdef inline void rival_split(Rival* rival, Tree tree, NodeId upper, NodeId lower, int32_t upper_pages) noexcept:
    cdef int32_t held = rival_part(rival, tree, lower).pages
    rival_part(rival, tree, upper).pages = 0
    if held:
        rival_put(rival, tree, upper, min(held, upper_pages), lower)
        rival_shorten(rival, tree, lower, upper_pages)


cdef inline void rival_shorten(Rival* rival, Tree tree, NodeId node, int64_t pages) noexcept:
    if pages >= rival_part(rival, tree, node).pages:
        rival_drop(rival, tree, node)
    else:
        rival_part(rival, tree, node).pages -= pages
        rival.pages -= pages


cdef inline void rival_evict(Rival* rival, Tree tree, int64_t capacity) noexcept:
    while rival.pages > capacity:
        rival_shorten(rival, tree, rival_part(rival, tree, ROOT).newer, rival.pages - capacity)


cdef inline void rival_score(Rival* rival, Py_ssize_t lead, Py_ssize_t pages) noexcept:
    """A request of `pages` has hit `lead` more of them than it would under LRU."""
    cdef double decay = 1 - 1.0 / SCORED_REQUESTS
    rival.won = decay * rival.won + max(0, lead)
    rival.lost = decay * rival.lost + max(0, -lead)
    rival.asked = decay * rival.asked + pages
    rival.lead += lead


cdef inline double rival_odds(const Rival* rival) noexcept:
    """Hits lost over hits won: 1 without evidence, and above 1 while LRU would do better."""
    cdef double noise = (rival.asked + 1) / NOISE
    return (rival.lost + noise) / (rival.won + noise)
