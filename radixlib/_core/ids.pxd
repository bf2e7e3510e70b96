cimport cython
from libc.stdint cimport uint32_t, uint64_t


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
    cdef object borrowed       # the array or tensor that `data` or `wide` points into, if any
    cdef Py_buffer buffer      # the same for an `array.array`, which cannot grow until this is released
    cdef const uint64_t* wide  # see `borrow_wide`

    # With `borrow`, a 32-bit array is checked and used in place. Allow it only where no user code (a callback, or
    # the conversion of another argument) runs before the last use of `data`, and call `release` afterwards.
    cdef int read(self, object source, bint borrow) except -1
    # Like `read` with `borrow`, but a 64-bit array is left as it is, unchecked, in `wide`. `data` is then only room.
    cdef int borrow_wide(self, object source) except -1
    # If `wide` is set: checks the ids from `first` on. `narrow` also fills in that part of `data`, and unsets `wide`.
    cdef int check_wide(self, Py_ssize_t first) except -1
    cdef int narrow(self, Py_ssize_t first) except -1
    # The code points of `text`, lone surrogates included.
    cdef int read_text(self, str text) except -1
    cdef void release(self) noexcept

    cdef int resize(self, Py_ssize_t length) except -1
    cdef int read_sequence(self, object sequence) except -1
    cdef int read_range(self, object numbers) except -1
    cdef int read_one_by_one(self, object values) except -1


# True for a NumPy array or an `array.array`, whose reading runs no user code.
cdef bint is_plain_array(object source) noexcept
# A new int32 NumPy array that is not yet filled in, and the address of its items.
cdef object new_slots(Py_ssize_t count)
cdef uint32_t* slots_data(object array) noexcept
cdef object copy_slots(const uint32_t* slots, Py_ssize_t count)
