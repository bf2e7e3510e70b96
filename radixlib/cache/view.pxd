from radixlib.cache._cache.layered cimport LayeredCache


cdef class CacheView:
    cdef LayeredCache cache
    cdef object __weakref__


# The view's cache, with its mutex held.
cdef LayeredCache enter(CacheView view)
# What the engine has to act on; the same for a cache and a manager.
cdef list hand_out_transfers(LayeredCache cache)
cdef list hand_out_events(LayeredCache cache)
