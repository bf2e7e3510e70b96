"""RadixCache: the prefix cache, for engines that allocate their own slots."""

cimport cython
from libc.stdint cimport INT32_MAX, INT64_MAX, INT64_MIN, int64_t, uint32_t

from radixlib._core.arguments cimport brief, check_flag, check_int, check_namespace
from radixlib._core.keys cimport copy_slots, is_plain_array, new_slots, slots_data
from radixlib._core.tree cimport ROOT, NodeId, Position
from radixlib.cache.core cimport Amounts, Core
from radixlib.cache.insertion cimport Differences, Insertion, apply, compare, locate
from radixlib.cache.locks cimport lock, unlock
from radixlib.cache.lookup cimport Found, cut_ends, find, note_missed_window, refresh, usable_on_device
from radixlib.cache.node cimport Node, handle_on, resolve
from radixlib.cache.recurrent cimport NO_STATE
from radixlib.cache.results cimport EvictResult, InsertResult, MatchResult, collect_freed
from radixlib.cache.store cimport Store
from radixlib.cache.transfers cimport device_depth, start_load
from radixlib.cache.view cimport CacheView, enter, hand_out_events, hand_out_transfers

from radixlib.errors import RadixError, StaleNodeError


cdef class RadixCache(CacheView):
    """Maps token prefixes to the slots that hold their KV, and decides what to evict.

    `eviction` is a policy spec. `window` (tokens), `recurrent` and `host` (a `HostTier`) add sliding-window KV,
    recurrent state and a host tier, in any combination. With `sharing=False` nothing is kept. With `events=True`,
    `take_events` reports what is stored and removed.
    """

    def __init__(self, page_size=1, eviction="lru", *, window=None, recurrent=False, host=None, sharing=True,
                 events=False):
        core = Core(page_size, eviction, window, recurrent, host, sharing, events)
        with cython.critical_section(self):
            if self.core is not None:
                raise RadixError("this RadixCache is initialised already; reset() empties it")
            self.core = core

    def match_prefix(self, tokens, namespace=None, count=True):
        """The longest usable prefix of `tokens` in whole pages, as a `MatchResult`; it is now the most recently used.

        A request is counted once, so pass `count=False` when it asks again.
        """
        cdef bint counted = check_flag(count, "count")
        if namespace is not None:
            namespace = check_namespace(namespace)
        cdef Core core = enter(self)
        try:
            core.tokens.read(tokens, True)
            return match(core, namespace, counted)
        finally:
            core.leave()

    def insert(self, tokens, slots, namespace=None, priority=0, after=None, *, window_slots=None, state=None):
        """Cache the whole pages of `tokens`, whose KV is in `slots`, one a page. Returns an `InsertResult`.

        The cache owns the slots from now on, except the result's duplicates and the slot of a last partial page.
        With `after`, a node, the tokens continue its prefix and its namespace. `window_slots` line up with the end
        of `slots`. `state` is the recurrent state after the last token.
        """
        cdef Insertion insertion
        insertion.priority = check_int(priority, "priority", INT64_MIN + 1, INT64_MAX)
        insertion.state = NO_STATE
        if state is not None:
            insertion.state = check_int(state, "state", 0, INT32_MAX)
        if namespace is not None:
            namespace = check_namespace(namespace)
        cdef Core core = enter(self)
        try:
            read_offer(core, &insertion, tokens, slots, window_slots)
            insertion.start = ROOT
            if after is not None:
                insertion.start = continued_node(core.store, after, namespace)
                if namespace is None:
                    namespace = (<Node>after).namespace
            return insert(core, namespace, &insertion) if core.sharing else give_back(core, &insertion)
        finally:
            core.leave()

    def evict(self, num_tokens=0, *, window_tokens=0, states=0):
        """Free that many tokens, rounded up to a page, or all that is unlocked. Returns an `EvictResult`.

        `window_tokens` and `states` ask for window KV and recurrent states; those that go with the KV count.
        """
        cdef int64_t tokens = check_int(num_tokens, "num_tokens")
        cdef int64_t tokens_of_window = check_int(window_tokens, "window_tokens")
        cdef int64_t state_count = check_int(states, "states")
        cdef Core core = enter(self)
        try:
            return evict(core, Amounts(core.pages_for(tokens), core.pages_for(tokens_of_window), state_count))
        finally:
            core.leave()

    def inc_lock_ref(self, node):
        """Protect the node, its ancestors, its last window and its state. Returns an `IncLockRefResult`."""
        cdef Core core = enter(self)
        try:
            return lock(core, node)
        finally:
            core.leave()

    def dec_lock_ref(self, node, params=None):
        """Release the lock that `params` names or, without them, any lock that was taken on this node.

        Returns a `DecLockRefResult`. Raises `LockError` if that lock is not held.
        """
        cdef Core core = enter(self)
        try:
            return unlock(core, node, params)
        finally:
            core.leave()

    def load_back(self, node, slots):
        """Start a transfer of a match's `host_length` tokens, up to its `host_node`, into `slots`, one a page.

        The cache owns the slots from now on. Any that it does not keep come back when the transfer ends.
        """
        cdef Core core = enter(self)
        try:
            core.slots.read(slots, False)
            load_back(core, resolve(core.store, node, "node"))
        finally:
            core.leave()

    def take_transfers(self):
        """The transfers started since the last call, oldest first. The engine must complete or fail each."""
        cdef Core core = enter(self)
        try:
            return hand_out_transfers(core)
        finally:
            core.leave()

    def take_events(self):
        """The KV events since the last call, oldest first. There are none unless `events=True`."""
        cdef Core core = enter(self)
        try:
            return hand_out_events(core)
        finally:
            core.leave()

    def reset(self):
        """Empty the cache and void all locks and handles. Returns an `EvictResult` of everything.

        A transfer that was handed out keeps its slots until it ends, since bytes may still be moving.
        """
        cdef Core core = enter(self)
        try:
            core.reset()
            return collect_freed(core.store)
        finally:
            core.leave()


cdef MatchResult match(Core core, object namespace, bint counted):
    cdef Store store = core.store
    cdef Py_ssize_t window_start, pages = core.tokens.length // core.page_size
    cdef Found found = find(core, namespace, core.tokens.data, pages)
    cdef MatchResult result = MatchResult.__new__(MatchResult)
    result.length = found.device.depth * core.page_size
    result.branch_len = found.kv.depth * core.page_size
    result.host_length = found.host.depth * core.page_size - result.length
    result.slots = new_slots(found.device.depth)
    store.gather(found.device, 0, slots_data(result.slots))
    if core.window is not None:
        window_start = core.window.start_before(found.device.depth)
        result.window_array = new_slots(found.device.depth - window_start)
        core.window.gather(found.device, window_start, slots_data(result.window_array))
    if core.states is not None and found.device.node != ROOT:
        result.state = core.states.slot_at(found.device.node)

    cut_ends(core, &found)
    result.node = handle_on(store, found.device.node)
    if found.device.node == ROOT:
        result.node.namespace = namespace
    result.host_node = handle_on(store, found.host.node) if result.host_length else result.node
    note_missed_window(core, &found)
    refresh(core, &found, namespace, core.tokens.data, pages, counted)
    if counted:
        core.count_request(core.tokens.length, result.length)
    return result


cdef int read_offer(Core core, Insertion* insertion, object tokens, object slots, object window_slots) except -1:
    insertion.window_pages = insertion.spare_pages = 0
    if window_slots is not None:
        core.window_slots.read(window_slots, False)
        insertion.window_slots, insertion.window_pages = core.window_slots.data, core.window_slots.length
    core.slots.read(slots, is_plain_array(tokens))
    core.tokens.read(tokens, True)
    cdef Py_ssize_t length = core.tokens.length, given = core.slots.length, pages = length // core.page_size
    insertion.words, insertion.slots, insertion.pages = core.tokens.data, core.slots.data, pages

    if not pages <= given <= core.pages_for(length):
        raise ValueError(f"slots has {given} entries, but {length} tokens in pages of {core.page_size} need {pages}")
    if insertion.window_pages:
        if core.window is None:
            raise ValueError("window_slots were given, but the cache has no window")
        if insertion.window_pages > given:
            raise ValueError(f"window_slots has {insertion.window_pages} entries, more than the {given} slots")
        insertion.window_pages -= given - pages
    if insertion.state != NO_STATE:
        if core.states is None:
            raise ValueError("state was given, but the cache is not recurrent")
        if length % core.page_size:
            raise ValueError(f"state needs tokens that end with a page, not {length} in pages of {core.page_size}")
    return 0


cdef NodeId continued_node(Store store, object after, object namespace) except -1:
    cdef NodeId node = resolve(store, after, "after")
    if store.on_host_only(node):
        raise StaleNodeError("after is on the host only: load it back first")
    if node != ROOT and namespace is not None and namespace != store.tree.namespace_of(node):
        raise ValueError(f"namespace {brief(namespace)} is not the namespace of the node given as after")
    return node


cdef InsertResult insert(Core core, object namespace, Insertion* insertion):
    cdef InsertResult result = InsertResult.__new__(InsertResult)
    cdef uint32_t* kept = NULL
    cdef uint32_t* kept_window = NULL
    locate(core, namespace, insertion)
    result.prefix_len = insertion.cached_pages * core.page_size
    if insertion.cached_pages:
        result.slot_array = new_slots(insertion.cached_pages)
        kept = slots_data(result.slot_array)
    if insertion.window_pages:
        result.window_array = new_slots(insertion.window_pages)
        kept_window = slots_data(result.window_array)
    compare(core, insertion, kept, kept_window)
    result.duplicate_array = not_kept(insertion.slots, kept, insertion.duplicates)
    result.window_duplicate_array = not_kept(insertion.window_slots, kept_window, insertion.window_duplicates)
    if insertion.state != NO_STATE and insertion.state != insertion.cached_state:
        if insertion.cached_state != NO_STATE or insertion.base + insertion.pages == 0:
            result.duplicate_state = insertion.state

    result.node = handle_on(core.store, ROOT)  # made ahead, so that nothing can fail once the cache owns the slots
    result.node.point_at(apply(core, namespace, insertion))
    if result.node.id == ROOT:
        result.node.namespace = namespace
    return result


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


cdef InsertResult give_back(Core core, const Insertion* insertion):
    cdef InsertResult result = InsertResult.__new__(InsertResult)
    result.node = handle_on(core.store, ROOT)
    result.duplicate_array = copy_slots(insertion.slots, insertion.pages)
    result.window_duplicate_array = copy_slots(insertion.window_slots, insertion.window_pages)
    if insertion.state != NO_STATE:
        result.duplicate_state = insertion.state
    return result


cdef EvictResult evict(Core core, Amounts wanted):
    cdef Store store = core.store
    wanted.pages = min(wanted.pages, store.evictable_pages)
    if wanted.pages:
        store.order.consult()
    if store.layered or store.pool.returned_count:
        core.evict(wanted)
        return collect_freed(store)

    # A plain cache frees exactly what is asked, so the slots can go straight into the result.
    cdef EvictResult result = EvictResult.__new__(EvictResult)
    result.num_tokens, result.slot_array = wanted.pages * core.page_size, new_slots(wanted.pages)
    store.outlet = slots_data(result.slot_array)
    try:
        core.evict(wanted)
    finally:
        store.outlet = NULL
    return result


cdef int load_back(Core core, NodeId end) except -1:
    cdef Store store = core.store
    if core.host is None:
        raise ValueError("load_back needs a cache with a host tier")
    cdef Py_ssize_t depth = store.at(end).link.depth, needed = depth - device_depth(store, end)
    # With a window or states, the usable prefix can end before the device's pages do, and `host_length` counts those.
    cdef Position usable = usable_on_device(core, store.end_of(end))
    if not needed <= core.slots.length <= (depth - usable.depth if needed else 0):
        raise ValueError(f"slots has {core.slots.length} entries, but {needed} pages are on the host only")
    return start_load(core.host, end, core.slots.data, core.slots.length) if needed else 0
