# DLPack's C exchange API (major version 1), through which a tensor tells where its items are without a Python call.

from cpython.exc cimport PyErr_Clear
from cpython.object cimport PyObject
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t


cdef enum:
    DL_CPU = 1
    DL_INT = 0
    DL_UINT = 1


cdef struct DLTensor:
    char* data
    int32_t device_type
    int32_t device_id
    int32_t ndim
    uint8_t type_code
    uint8_t bits
    uint16_t lanes
    int64_t* shape
    int64_t* strides  # in items
    uint64_t byte_offset


cdef struct ExchangeApi:
    uint32_t major
    uint32_t minor
    void* previous_api
    void* unused_calls[3]
    int (*describe)(PyObject* tensor, DLTensor* description) noexcept  # may be NULL


cdef inline bint describe_tensor(object source, DLTensor* tensor) except -1:
    """False unless the very class of `source` has the API: a subclass may keep its items elsewhere."""
    capsule = type(source).__dict__.get("__dlpack_c_exchange_api__")
    if not PyCapsule_IsValid(capsule, b"dlpack_exchange_api"):
        return False
    cdef const ExchangeApi* api = <ExchangeApi*>PyCapsule_GetPointer(capsule, b"dlpack_exchange_api")
    if api.major != 1 or api.describe == NULL:
        return False
    if api.describe(<PyObject*>source, tensor) != 0:
        PyErr_Clear()
        return False
    return True
