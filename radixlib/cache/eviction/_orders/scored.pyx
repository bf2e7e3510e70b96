"""The order behind a user's own policy."""

import numbers

import numpy

cimport cython

from radixlib._core.arguments cimport brief
from radixlib._core.heap cimport Heap
from radixlib._core.tree cimport NodeId
from radixlib.cache._store.node cimport handle_on
from radixlib.cache._store.store cimport CacheNode, Store, store_of
from radixlib.cache.eviction._orders.ranked cimport HeapOrder


@cython.final
cdef class ScoredOrder(HeapOrder):
    """Scores every unlocked node that has changed, leaf or not, before an eviction starts.

    The eviction then needs no callback when it exposes a parent, so one that raises has nothing to undo.
    """

    cdef object policy
    cdef Heap unscored

    def __cinit__(self, policy):
        self.policy = policy
        self.runs_user_code = True

    cdef int attach(self, Store store) except -1:
        HeapOrder.attach(self, store)
        self.heap.scores = [()] * self.heap.capacity
        self.unscored = self.tree.new_heap()
        return 0

    cdef void file(self, NodeId node, bint candidate) noexcept:
        cdef CacheNode* record = <CacheNode*>self.tree.at(node)
        if record.pins == 0 and record.slots.length:
            self.unscored.put(node, record.last_access, node)
        else:
            self.unscored.discard(node)
        if candidate:
            self.heap.put(node, 0, record.last_access)
        else:
            self.heap.discard(node)

    cdef void split(self, NodeId upper, NodeId lower) noexcept:
        self.heap.scores[upper] = self.heap.scores[lower]

    cdef void merged(self, NodeId upper, NodeId lower) noexcept:
        self.unscored.discard(upper)

    cdef int consult(self) except -1:
        cdef NodeId node
        while self.unscored.size:
            node = self.unscored.first()
            if self.tree.at(node).serial:
                self.heap.scores[node] = plain_score(self.policy.priority(handle_on(store_of(self), node)))
                if self.heap.holds(node):
                    self.heap.put(node, 0, (<CacheNode*>self.tree.at(node)).last_access)
            self.unscored.discard(node)
        return 0


cdef tuple plain_score(object score):
    """As a tuple of exact ints and floats, whose comparison runs no user code and cannot fail."""
    cdef list parts = []
    for part in score if isinstance(score, tuple) else (score,):
        # One class a check: Cython drops an error that an abstract class raises inside a tuple of them.
        if isinstance(part, float):
            parts.append(float(part))
        elif isinstance(part, int) or isinstance(part, numbers.Integral) or isinstance(part, numpy.bool_):
            parts.append(int(part))
        elif isinstance(part, numbers.Real):
            parts.append(float(part))
        else:
            raise TypeError(f"an eviction policy's priority must be a number or a tuple of numbers, not {brief(score)}")
        if part != part:
            raise ValueError(f"an eviction policy's priority must not be NaN: {brief(score)}")
    return tuple(parts)
