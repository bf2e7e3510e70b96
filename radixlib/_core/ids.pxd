cimport cython
from libc.stdint cimport uint32_t


cdef enum:
    MAX_LENGTH = 67108864  # 2**26: the most tokens or characters in one prompt
    TOKEN_BITS = 32
    SLOT_BITS = 31


# Reads a caller's ids as checked 32-bit words. Its owner reuses it from call to call, under the owner's mutex.
@cython.final
cdef class Ids:
    cdef const uint32_t* data  # valid until the next read or `release`
    cdef Py_ssize_t length
    cdef str name              # the argument, for error messages
    cdef int bits              # ids are below 2**bits
    cdef uint32_t* scratch
    cdef Py_ssize_t capacity
    cdef object borrowed       # the array that `data` points into, if any

    # With `borrow`, a 32-bit array is checked and used in place. Allow it only where no user code (a callback, or
    # the conversion of another argument) runs before the last use of `data`, and call `release` afterwards.
    cdef int read(self, object source, bint borrow) except -1
    # The code points of `text`, lone surrogates included.
    cdef int read_text(self, str text) except -1
    cdef void release(self) noexcept

    cdef int resize(self, Py_ssize_t length) except -1
    cdef int read_array(self, object array, bint borrow) except -1
    cdef int read_sequence(self, object sequence) except -1
    cdef int read_range(self, object numbers) except -1
    cdef int read_one_by_one(self, object values) except -1


# True for an array whose reading runs no user code.
cdef bint is_plain_array(object source) noexcept
# A new int32 NumPy array that is not yet filled in, and the address of its items.
cdef object new_slots(Py_ssize_t count)
cdef uint32_t* slots_data(object array) noexcept
cdef object copy_slots(const uint32_t* slots, Py_ssize_t count)
