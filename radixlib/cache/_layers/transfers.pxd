cimport cython
from libc.stdint cimport int64_t, uint32_t

from radixlib._core.tree cimport NodeId
from radixlib.cache._layers.host cimport Host
from radixlib.cache._store.store cimport Store


@cython.final
cdef class Transfer:
    cdef readonly bint to_host
    cdef readonly object source
    cdef readonly object target
    cdef Store store
    cdef Host host
    # Root first, each a pinned node and the depth at which it started: later splits add nodes above it, in between.
    cdef list stretches
    cdef object device_slots   # private copies: a load's targets, and both ends of a transfer that outlives a reset
    cdef object host_slots
    cdef Py_ssize_t leaving    # pages that leave the device when this write-back completes
    cdef int64_t started
    cdef bint outlived_reset
    cdef bint ended
    cdef bint reported         # a call that ended it but could not build its result may be repeated


# Pins `nodes`, root first, and starts to copy those that the host has allotted slots for.
cdef Transfer start_write(Host host, list nodes)
# Starts to copy the part of the path to `end` that the write policy wants on the host. Nodes above `depth` that lack
# a copy go with it, if all of them can; if not, nothing does.
cdef void write_through(Host host, NodeId end, Py_ssize_t depth) noexcept
# The depth at which the path to `node` leaves the device.
cdef Py_ssize_t device_depth(Store store, NodeId node) noexcept
# The last of `slots` take the pages that are on the host only; any before them come back when the transfer ends.
cdef int start_load(Host host, NodeId end, const uint32_t* slots, Py_ssize_t count) except -1
cdef list take_transfers(Host host)

# For a reset: cancels what was not handed out, and returns the slots that the others keep, as arrays by tier.
cdef tuple prepare_reset(Host host)
cdef void detach_transfers(Host host) noexcept
# The slots that transfers own and no node does, as arrays by tier.
cdef tuple detached_slots(Host host)
