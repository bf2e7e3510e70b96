"""Sessions: a conversation keeps its last turn's pages, the partial one included."""

cimport cython

from radixlib._core.kernels cimport mismatch
from radixlib.cache.core cimport Core


@cython.final
cdef class Session:
    cdef Py_ssize_t resumable(self, object namespace, const uint32_t* tokens, Py_ssize_t limit, Position kv) noexcept:
        cdef Tenancy parked = self.parked
        if parked is None or parked.namespace != namespace or kv.depth < parked.shared:
            return 0
        cdef Core core = parked.core
        while core.store.at(kv.node).link.depth > parked.shared:
            kv.node = core.store.at(kv.node).link.parent
        if kv.node != parked.node:
            return 0

        cdef Py_ssize_t same = parked.shared * core.page_size
        same += mismatch(parked.tail.data, tokens + same, min(parked.committed, limit) - same)
        # A state cannot be rolled back, and window pages that have slid out are gone.
        if core.states is not None and not (same == parked.committed and parked.state_is_current()):
            return 0
        if core.window is not None:
            if parked.slots.length - parked.window.length > core.window.start_before(same // core.page_size):
                return 0
        return same
