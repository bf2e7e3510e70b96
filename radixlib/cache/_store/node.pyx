"""Checked handles on the end of a prefix."""

cimport cython

from radixlib._core.arguments cimport brief
from radixlib._core.ids cimport new_slots, slots_data
from radixlib._core.tree cimport ROOT
from radixlib.cache._store.store cimport CacheNode

from radixlib.errors import StaleNodeError


@cython.final
@cython.freelist(16)
cdef class Node:
    """A read-only handle on the end of a cached prefix.

    It survives splits. Once that end is evicted or the cache is reset, any use raises `StaleNodeError`.
    """

    def __init__(self):
        raise TypeError("a Node comes from match_prefix or insert")

    cdef void point_at(self, NodeId node) noexcept:
        self.id, self.serial = node, self.store.at(node).link.serial
        self.departures, self.any_tier = self.store.at(node).departures, self.store.on_host_only(node)

    @property
    def depth(self):
        """Tokens from the root to this end."""
        return snapshot(self).link.depth * self.store.page_size

    @property
    def hit_count(self):
        """The number of requests that used this node."""
        return snapshot(self).hit_count

    @property
    def locked(self):
        """Whether a lock, lease or transfer covers this node."""
        return snapshot(self).pins > 0

    @property
    def priority(self):
        """The highest priority that an insert through this node had."""
        return snapshot(self).priority

    @property
    def last_access(self):
        """The logical time of the last match or insert that used this node."""
        return snapshot(self).last_access

    @property
    def created(self):
        """The logical time of the insert that stored this node."""
        return snapshot(self).created

    @property
    def slots(self):
        """The device slots from the root to this end, one a page, as far as they are on the device. A copy."""
        cdef bint entered = enter(self)
        try:
            return slots_up_to(self.store, resolve(self.store, self, "node"))
        finally:
            if entered:
                self.store.mutex.release()

    @property
    def path(self):
        """The nodes from below the root down to this one. A later split adds nodes to it."""
        cdef bint entered = enter(self)
        try:
            return path_to(self.store, resolve(self.store, self, "node"))
        finally:
            if entered:
                self.store.mutex.release()

    def __eq__(self, other):
        if not isinstance(other, Node):
            return NotImplemented
        return self.store is (<Node>other).store and self.serial == (<Node>other).serial

    def __hash__(self):
        return self.serial

    def __repr__(self):
        try:
            return f"Node(depth={self.depth}, hit_count={self.hit_count}, locked={self.locked})"
        except StaleNodeError:
            return "Node(stale)"


cdef bint enter(Node handle) except -1:
    """Returns whether it took the mutex: an eviction policy reads nodes from inside the cache's own call."""
    if handle.store is None:
        raise StaleNodeError("this Node belongs to no cache")
    if handle.store.mutex.held_by_me():
        return False
    handle.store.mutex.acquire()
    return True


cdef CacheNode snapshot(Node handle) except *:
    cdef bint entered = enter(handle)
    try:
        return handle.store.at(resolve(handle.store, handle, "node"))[0]
    finally:
        if entered:
            handle.store.mutex.release()


cdef object slots_up_to(Store store, NodeId node):
    while store.on_host_only(node):
        node = store.at(node).link.parent
    slots = new_slots(store.at(node).link.depth)
    store.gather(store.end_of(node), 0, slots_data(slots))
    return slots


cdef tuple path_to(Store store, NodeId node):
    cdef list handles = []
    while node != ROOT:
        handles.append(handle_on(store, node))
        node = store.at(node).link.parent
    handles.reverse()
    return tuple(handles)


cdef Node handle_on(Store store, NodeId node):
    cdef Node handle = Node.__new__(Node)
    handle.store = store
    handle.point_at(node)
    return handle


cdef NodeId resolve(Store store, object handle, str name) except -1:
    if type(handle) is not Node:
        raise TypeError(f"{name} must be a Node, such as match.node, not {brief(handle)}")
    cdef Node node = <Node>handle
    if node.store is not store:
        raise StaleNodeError(f"{name} belongs to another cache")
    if node.id >= store.tree.used or store.at(node.id).link.serial != node.serial:
        raise StaleNodeError(f"{name} is stale: its end was evicted, or the cache was reset")
    if not node.any_tier and store.at(node.id).departures != node.departures:
        raise StaleNodeError(f"{name} is stale: its end was evicted from the device")
    return node.id
