from radixlib.cache.core cimport Core


cdef class CacheView:
    cdef Core core
    cdef object __weakref__


# The view's core, with its mutex held.
cdef Core enter(CacheView view)
# What the engine has to act on; the same for a cache and a manager.
cdef list hand_out_transfers(Core core)
cdef list hand_out_events(Core core)
