"""The lock interface, the same for every kind of cache."""

cimport cython
from libc.stdint cimport INT32_MAX

from radixlib._core.arguments cimport brief, check_int
from radixlib.cache._layers.recurrent cimport NO_STATE
from radixlib.cache._store.node cimport resolve
from radixlib.cache._store.store cimport CacheNode

from radixlib.errors import LockError


@cython.final
@cython.freelist(8)
cdef class IncLockRefResult:
    """A lock. `delta` is the change in `evictable_size`.

    `swa_uuid_for_lock` is the depth, in tokens, at which the window KV that it holds begins. It is None without a
    window, and for a prefix shorter than one.
    """

    def __init__(self):
        raise TypeError("an IncLockRefResult comes from inc_lock_ref")

    def to_dec_params(self):
        """What `dec_lock_ref` needs to release this very lock. However often it is asked for, it works once."""
        cdef DecLockRefParams params = DecLockRefParams.__new__(DecLockRefParams)
        params.lock, params.swa_uuid_for_lock = self, self.swa_uuid_for_lock
        return params

    def __repr__(self):
        return f"IncLockRefResult(delta={self.delta}, swa_uuid_for_lock={self.swa_uuid_for_lock})"


@cython.final
@cython.freelist(8)
cdef class DecLockRefParams:
    """DecLockRefParams(swa_uuid_for_lock=None)\n--\n
    Names the lock to release. One that is built by hand stands for any lock with that `swa_uuid_for_lock`.
    """

    def __cinit__(self, swa_uuid_for_lock=None):
        if swa_uuid_for_lock is not None:
            self.swa_uuid_for_lock = check_int(swa_uuid_for_lock, "swa_uuid_for_lock")

    def __repr__(self):
        return f"DecLockRefParams(swa_uuid_for_lock={self.swa_uuid_for_lock})"


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class DecLockRefResult:
    """A release. `delta` is the change in `evictable_size`."""

    def __init__(self):
        raise TypeError("a DecLockRefResult comes from dec_lock_ref")

    def __repr__(self):
        return f"DecLockRefResult(delta={self.delta})"


cdef object window_uuid(LayeredCache cache, NodeId node):
    cdef Py_ssize_t depth = cache.store.at(node).link.depth
    if cache.window is None or depth < cache.window.pages:
        return None
    return (depth - cache.window.pages) * cache.page_size


cdef IncLockRefResult lock(LayeredCache cache, object handle):
    cdef NodeId node = resolve(cache.store, handle, "node")
    if cache.store.at(node).own_locks >= INT32_MAX // 4:
        raise LockError("the node has 2**29 locks: they are not being released")
    cdef IncLockRefResult result = IncLockRefResult.__new__(IncLockRefResult)
    result.swa_uuid_for_lock = window_uuid(cache, node)
    cache.frame(node)

    cdef CacheNode* record = cache.store.at(node)
    cache.locks_taken += 1
    if record.own_locks == 0:
        record.locked_since = cache.locks_taken
    record.own_locks += 1
    result.store, result.node_serial, result.number = cache.store, record.link.serial, cache.locks_taken
    result.delta = cache.hold(node) * cache.page_size
    result.holds_state = cache.states is not None and cache.states.slot_at(node) != NO_STATE
    if result.holds_state:
        cache.states.change_locks(node, 1)
    return result


cdef DecLockRefResult unlock(LayeredCache cache, object handle, object params):
    if params is not None and type(params) is not DecLockRefParams:
        raise TypeError(f"params must be a DecLockRefParams, such as lock.to_dec_params(), not {brief(params)}")
    cdef IncLockRefResult taken = (<DecLockRefParams>params).lock if params is not None else None
    if taken is not None and taken.released:
        raise LockError("this lock was already released")
    cdef NodeId node = resolve(cache.store, handle, "node")
    cdef DecLockRefResult result = DecLockRefResult.__new__(DecLockRefResult)
    cdef CacheNode* record = cache.store.at(node)
    if taken is not None and (taken.store is not cache.store or taken.node_serial != record.link.serial):
        raise LockError("these params are for a lock on another node")
    if record.own_locks == 0:
        raise LockError("no lock is held on this node")
    if taken is not None and taken.number < record.locked_since:
        raise LockError("this lock was already released, by a call without its params")
    uuid = (<DecLockRefParams>params).swa_uuid_for_lock if params is not None and taken is None else None
    if uuid is not None and uuid != window_uuid(cache, node):
        raise LockError(f"no lock on this node has swa_uuid_for_lock={uuid}")

    record.own_locks -= 1
    if taken is not None:
        taken.released = True
    if cache.states is not None and cache.states.part(node).locks:
        # A release that does not say whose lock it is leaves the state held for as long as any lock may need it.
        if (taken is not None and taken.holds_state) or cache.states.part(node).locks > record.own_locks:
            cache.states.change_locks(node, -1)
    result.delta = cache.let_go(node) * cache.page_size
    return result
