"""RadixCache: the prefix cache, for engines that allocate their own slots."""

import numpy

cimport cython
from libc.stdint cimport INT32_MAX, INT64_MAX, INT64_MIN, int64_t, uint32_t

from radixlib._core.arguments cimport brief, check_flag, check_int, check_namespace
from radixlib._core.ids cimport copy_slots, is_plain_array, new_slots, slots_data
from radixlib._core.tree cimport ROOT, NodeId, Position
from radixlib.cache._cache.insert cimport Differences, Insertion, apply, compare, locate
from radixlib.cache._cache.invalidation cimport mark_invalid
from radixlib.cache._cache.layered cimport Amounts, LayeredCache
from radixlib.cache._cache.match cimport Found, cut_ends, find, note_missed_window, refresh, usable_on_device
from radixlib.cache._layers.recurrent cimport NO_STATE
from radixlib.cache._layers.transfers cimport device_depth, start_load
from radixlib.cache._store.node cimport Node, handle_on, resolve
from radixlib.cache._store.results cimport EvictResult, InsertResult, MatchResult, collect_freed
from radixlib.cache._store.store cimport Store
from radixlib.cache._store.turns cimport Ending, end_turn, read_ending
from radixlib.cache.locks cimport lock, unlock
from radixlib.cache.view cimport CacheView, enter, hand_out_events, hand_out_transfers

from radixlib.errors import RadixError, StaleNodeError


cdef class RadixCache(CacheView):
    """RadixCache(page_size=1, eviction='lru', *, window=None, recurrent=False, host=None, sharing=True, \
events=False)\n--\n
    Maps token prefixes to the slots that hold their KV, and decides what to evict.

    `eviction` is a policy spec. `window` (tokens), `recurrent` and `host` (a `HostTier`) add sliding-window KV,
    recurrent state and a host tier, in any combination. With `sharing=False` nothing is kept. With `events=True`,
    `take_events` reports what is stored and removed.
    """

    def __init__(self, page_size=1, eviction="lru", *, window=None, recurrent=False, host=None, sharing=True,
                 events=False):
        cache = LayeredCache(page_size, eviction, window, recurrent, host, sharing, events)
        with cython.critical_section(self):
            if self.cache is not None:
                raise RadixError("this RadixCache is initialised already; reset() empties it")
            self.cache = cache

    def match_prefix(self, tokens, namespace=None, count=True):
        """The longest usable prefix of `tokens` in whole pages, as a `MatchResult`; it is now the most recently used.

        A request is counted once, so pass `count=False` when it asks again.
        """
        cdef bint counted = check_flag(count, "count")
        if namespace is not None:
            namespace = check_namespace(namespace)
        cdef LayeredCache cache = enter(self)
        try:
            cache.tokens.borrow_wide(tokens)
            return match(cache, namespace, counted)
        finally:
            cache.leave()

    def count_request(self, node, tokens, namespace=None):
        """Count a request whose match, made with `count=False`, ended at `node`. `tokens` is its whole prompt.

        Call it once, when the request is admitted. It credits the path as a counted match would, without comparing
        the tokens again. The namespace is the one in which the node was found.
        """
        namespace = check_namespace(namespace)
        cdef LayeredCache cache = enter(self)
        try:
            cache.tokens.borrow_wide(tokens)
            count_request(cache, node, namespace)
        finally:
            cache.leave()

    def insert(self, tokens, slots, namespace=None, priority=0, after=None, *, window_slots=None, state=None,
               outcome=None, answer_len=None):
        """Cache the whole pages of `tokens`, whose KV is in `slots`, one a page. Returns an `InsertResult`.

        The cache owns the slots from now on, except the result's duplicates and the slot of a last partial page.
        With `after`, a node, the tokens continue its prefix and its namespace. `window_slots` line up with the end
        of `slots`. `state` is the recurrent state after the last token.

        `outcome` or `answer_len` says that the request's turn ends here, as in `Lease.release`.
        """
        cdef Ending ending = read_ending(outcome, answer_len, outcome is not None or answer_len is not None)
        cdef InsertResult result
        cdef Insertion insertion
        insertion.priority = check_int(priority, "priority", INT64_MIN + 1, INT64_MAX)
        insertion.state = NO_STATE
        if state is not None:
            insertion.state = check_int(state, "state", 0, INT32_MAX)
        if namespace is not None:
            namespace = check_namespace(namespace)
        cdef LayeredCache cache = enter(self)
        try:
            read_offer(cache, &insertion, tokens, slots, window_slots)
            insertion.start = ROOT
            if after is not None:
                insertion.start = continued_node(cache.store, after, namespace)
                if namespace is None:
                    namespace = (<Node>after).namespace
            result = insert(cache, namespace, &insertion) if cache.sharing else give_back(cache, &insertion)
            end_turn(cache.store, result.node.id, ending)
            return result
        except OverflowError:  # from a 64-bit id on its way into the tree; this names it
            cache.tokens.narrow(0)
            raise
        finally:
            cache.leave()

    def evict(self, num_tokens=0, *, window_tokens=0, states=0):
        """Free that many tokens, rounded up to a page, or all that is unlocked. Returns an `EvictResult`.

        `window_tokens` and `states` ask for window KV and recurrent states; those that go with the KV count.
        """
        cdef int64_t tokens = check_int(num_tokens, "num_tokens")
        cdef int64_t tokens_of_window = check_int(window_tokens, "window_tokens")
        cdef int64_t state_count = check_int(states, "states")
        cdef LayeredCache cache = enter(self)
        try:
            return evict(cache, Amounts(cache.pages_for(tokens), cache.pages_for(tokens_of_window), state_count))
        finally:
            cache.leave()

    def invalidate(self, slots):
        """Take the pages in these slots, and all that follows them, out of every later match.

        Returns an `EvictResult` of those that are not locked. The others stay readable, and come with the first
        `evict` after their last unlock, as does whatever is inserted after them. Unknown slots are ignored.
        """
        cdef LayeredCache cache = enter(self)
        try:
            cache.slots.read(slots, True)
            mark_invalid(cache.store, numpy.unique(copy_slots(cache.slots.data, cache.slots.length)))
            sweep(cache.store)
            return collect_freed(cache.store)
        finally:
            cache.leave()

    def inc_lock_ref(self, node):
        """Protect the node, its ancestors, its last window and its state. Returns an `IncLockRefResult`."""
        cdef LayeredCache cache = enter(self)
        try:
            return lock(cache, node)
        finally:
            cache.leave()

    def dec_lock_ref(self, node, params=None):
        """Release the lock that `params` names or, without them, any lock that was taken on this node.

        Returns a `DecLockRefResult`. Raises `LockError` if that lock is not held.
        """
        cdef LayeredCache cache = enter(self)
        try:
            return unlock(cache, node, params)
        finally:
            cache.leave()

    def load_back(self, node, slots):
        """Start a transfer of a match's `host_length` tokens, up to its `host_node`, into `slots`, one a page.

        The cache owns the slots from now on. Any that it does not keep come back when the transfer ends.
        """
        cdef LayeredCache cache = enter(self)
        try:
            cache.slots.read(slots, False)
            load_back(cache, resolve(cache.store, node, "node"))
        finally:
            cache.leave()

    def take_transfers(self):
        """The transfers started since the last call, oldest first. The engine must complete or fail each."""
        cdef LayeredCache cache = enter(self)
        try:
            return hand_out_transfers(cache)
        finally:
            cache.leave()

    def take_events(self):
        """The KV events since the last call, oldest first. There are none unless `events=True`."""
        cdef LayeredCache cache = enter(self)
        try:
            return hand_out_events(cache)
        finally:
            cache.leave()

    def reset(self):
        """Empty the cache and void all locks and handles. Returns an `EvictResult` of everything.

        A transfer that was handed out keeps its slots until it ends, since bytes may still be moving.
        """
        cdef LayeredCache cache = enter(self)
        try:
            cache.reset()
            return collect_freed(cache.store)
        finally:
            cache.leave()


cdef inline int check_rest(LayeredCache cache, Py_ssize_t matched_pages, bint counted) except -1:
    """Finish reading 64-bit tokens. Those that matched are in range, and only some orders need any as words."""
    if counted and not cache.store.order.ignores_tokens:
        return cache.tokens.narrow(0)
    return cache.tokens.check_wide(matched_pages * cache.page_size)


cdef MatchResult match(LayeredCache cache, object namespace, bint counted):
    cdef Store store = cache.store
    cdef Py_ssize_t window_start, pages = cache.tokens.length // cache.page_size
    cdef Found found = find(cache, namespace, cache.tokens, pages)
    check_rest(cache, found.kv.depth, counted)
    cdef MatchResult result = MatchResult.__new__(MatchResult)
    result.length = found.device.depth * cache.page_size
    result.branch_len = found.kv.depth * cache.page_size
    result.host_length = found.host.depth * cache.page_size - result.length
    result.slots = new_slots(found.device.depth)
    store.gather(found.device, 0, slots_data(result.slots))
    if cache.window is not None:
        window_start = cache.window.start_before(found.device.depth)
        result.window_array = new_slots(found.device.depth - window_start)
        cache.window.gather(found.device, window_start, slots_data(result.window_array))
    if cache.states is not None and found.device.node != ROOT:
        result.state = cache.states.slot_at(found.device.node)

    cut_ends(cache, &found)
    result.node = handle_on(store, found.device.node)
    if found.device.node == ROOT:
        result.node.namespace = namespace
    result.host_node = handle_on(store, found.host.node) if result.host_length else result.node
    note_missed_window(cache, &found)
    refresh(cache, &found, namespace, cache.tokens.data, pages, counted)
    if counted:
        cache.count_request(cache.tokens.length, result.length)
    return result


cdef int count_request(LayeredCache cache, object handle, object namespace) except -1:
    cdef Store store = cache.store
    check_rest(cache, 0, True)
    cdef Position end = store.end_of(resolve(store, handle, "node"))
    cdef Py_ssize_t pages = cache.tokens.length // cache.page_size
    check_same_namespace(store, end.node, namespace, "node")
    if pages < end.depth:
        raise ValueError(f"node is {end.depth * cache.page_size} tokens deep, but there are {cache.tokens.length}")
    if namespace is None:
        namespace = store.tree.namespace_of(end.node) if end.node != ROOT else (<Node>handle).namespace
    cdef Found found = Found(end, usable_on_device(cache, end), end)
    cut_ends(cache, &found)
    refresh(cache, &found, namespace, cache.tokens.data, pages, True)
    cache.count_request(cache.tokens.length, found.device.depth * cache.page_size)
    return 0


cdef int read_offer(
    LayeredCache cache, Insertion* insertion, object tokens, object slots, object window_slots
) except -1:
    insertion.window_pages = insertion.spare_pages = 0
    if window_slots is not None:
        cache.window_slots.read(window_slots, False)
        insertion.window_slots, insertion.window_pages = cache.window_slots.data, cache.window_slots.length
    cache.slots.read(slots, is_plain_array(tokens))
    cache.tokens.borrow_wide(tokens)
    cdef Py_ssize_t length = cache.tokens.length, given = cache.slots.length, pages = length // cache.page_size
    if cache.store.has_invalid_nodes() or not cache.sharing:
        cache.tokens.narrow(0)
    cache.tokens.check_wide(pages * cache.page_size)
    insertion.words, insertion.wide = cache.tokens.data, cache.tokens.wide
    insertion.slots, insertion.pages = cache.slots.data, pages

    if not pages <= given <= cache.pages_for(length):
        raise ValueError(f"slots has {given} entries, but {length} tokens in pages of {cache.page_size} need {pages}")
    if insertion.window_pages:
        if cache.window is None:
            raise ValueError("window_slots were given, but the cache has no window")
        if insertion.window_pages > given:
            raise ValueError(f"window_slots has {insertion.window_pages} entries, more than the {given} slots")
        insertion.window_pages -= given - pages
    if insertion.state != NO_STATE:
        if cache.states is None:
            raise ValueError("state was given, but the cache is not recurrent")
        if length % cache.page_size:
            raise ValueError(f"state needs tokens that end with a page, not {length} in pages of {cache.page_size}")
    return 0


cdef NodeId continued_node(Store store, object after, object namespace) except -1:
    cdef NodeId node = resolve(store, after, "after")
    if store.on_host_only(node):
        raise StaleNodeError("after is on the host only: load it back first")
    check_same_namespace(store, node, namespace, "after")
    return node


cdef inline int check_same_namespace(Store store, NodeId node, object namespace, str name) except -1:
    if node != ROOT and namespace is not None and namespace != store.tree.namespace_of(node):
        raise ValueError(f"namespace {brief(namespace)} is not the namespace of the node given as {name}")
    return 0


cdef InsertResult insert(LayeredCache cache, object namespace, Insertion* insertion):
    cdef InsertResult result = InsertResult.__new__(InsertResult)
    cdef uint32_t* kept = NULL
    cdef uint32_t* kept_window = NULL
    locate(cache, namespace, insertion)
    result.prefix_len = insertion.cached_pages * cache.page_size
    if insertion.cached_pages:
        result.slot_array = new_slots(insertion.cached_pages)
        kept = slots_data(result.slot_array)
    if insertion.window_pages:
        result.window_array = new_slots(insertion.window_pages)
        kept_window = slots_data(result.window_array)
    compare(cache, insertion, kept, kept_window)
    if may_split(cache, insertion):  # otherwise 64-bit ids are checked as they are copied, before anything changes
        cache.tokens.check_wide((insertion.reached.depth - insertion.base) * cache.page_size)
    result.duplicate_array = not_kept(insertion.slots, kept, insertion.duplicates)
    result.window_duplicate_array = not_kept(insertion.window_slots, kept_window, insertion.window_duplicates)
    if insertion.state != NO_STATE and insertion.state != insertion.cached_state:
        if insertion.cached_state != NO_STATE or insertion.base + insertion.pages == 0:
            result.duplicate_state = insertion.state

    result.node = handle_on(cache.store, ROOT)  # made ahead, so that nothing can fail once the cache owns the slots
    result.node.point_at(apply(cache, namespace, insertion))
    if result.node.id == ROOT:
        result.node.namespace = namespace
    return result


cdef inline bint may_split(LayeredCache cache, const Insertion* insertion) noexcept:
    cdef bint inside_node = insertion.reached.within < cache.store.at(insertion.reached.node).link.length
    return inside_node or insertion.duplicates.count > 0 or cache.window is not None


cdef object not_kept(const uint32_t* offered, const uint32_t* kept, Differences differences):
    if differences.count == 0:
        return None
    array = new_slots(differences.count)
    cdef uint32_t* slots = slots_data(array)
    cdef Py_ssize_t i, count = 0
    for i in range(differences.first, differences.end):
        if offered[i] != kept[i] and count < differences.count:  # another thread may be writing to `offered`
            slots[count] = offered[i]
            count += 1
    return array if count == differences.count else array[:count]


cdef InsertResult give_back(LayeredCache cache, const Insertion* insertion):
    cdef InsertResult result = InsertResult.__new__(InsertResult)
    result.node = handle_on(cache.store, ROOT)
    result.duplicate_array = copy_slots(insertion.slots, insertion.pages)
    result.window_duplicate_array = copy_slots(insertion.window_slots, insertion.window_pages)
    if insertion.state != NO_STATE:
        result.duplicate_state = insertion.state
    return result


cdef inline Py_ssize_t sweep(Store store) except -1:
    if store.has_invalid_nodes():
        store.pool.reserve(store.pool.free_count() + store.evictable_pages)
    return store.sweep()


cdef EvictResult evict(LayeredCache cache, Amounts wanted):
    cdef Store store = cache.store
    wanted.pages = min(wanted.pages, store.evictable_pages)
    if wanted.pages:
        store.order.consult()
    wanted.pages = max(0, wanted.pages - sweep(store))
    if store.layered or store.pool.returned_count:
        cache.evict(wanted)
        return collect_freed(store)

    # A plain cache frees exactly what is asked, so the slots can go straight into the result.
    cdef EvictResult result = EvictResult.__new__(EvictResult)
    result.num_tokens, result.slot_array = wanted.pages * cache.page_size, new_slots(wanted.pages)
    store.outlet = slots_data(result.slot_array)
    try:
        cache.evict(wanted)
    finally:
        store.outlet = NULL
    return result


cdef int load_back(LayeredCache cache, NodeId end) except -1:
    cdef Store store = cache.store
    if cache.host is None:
        raise ValueError("load_back needs a cache with a host tier")
    cdef Py_ssize_t depth = store.at(end).link.depth, needed = depth - device_depth(store, end)
    # With a window or states, the usable prefix can end before the device's pages do, and `host_length` counts those.
    cdef Position usable = usable_on_device(cache, store.end_of(end))
    if not needed <= cache.slots.length <= (depth - usable.depth if needed else 0):
        raise ValueError(f"slots has {cache.slots.length} entries, but {needed} pages are on the host only")
    return start_load(cache.host, end, cache.slots.data, cache.slots.length) if needed else 0
