from radixlib.cache._layers.host cimport Host


# Evicts from the device, in the policy's order, moving to the host what the write policy says.
cdef int evict_to_host(Host host, Py_ssize_t pages) except -1
