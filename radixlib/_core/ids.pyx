"""Reading ids: every kind of sequence, narrowed to 32 bits and range-checked in one pass."""

import array as stdlib_array

import numpy

cimport cython
cimport numpy as cnp
from cpython.buffer cimport PyBUF_FORMAT, PyBuffer_Release, PyObject_GetBuffer
from cpython.object cimport PyObject
from cpython.sequence cimport PySequence_Fast_GET_SIZE, PySequence_Fast_ITEMS
from cpython.unicode cimport PyUnicode_DATA, PyUnicode_KIND
from libc.string cimport memcpy, strchr

from radixlib._core.arguments cimport brief, check_int
from radixlib._core.dlpack cimport DL_CPU, DL_INT, DL_UINT, DLTensor, describe_tensor
from radixlib._core.kernels cimport copy_words, narrow_words, or_wide, or_words, widen_words
from radixlib._core.memory cimport allocate, count_allocation, deallocate


cdef extern from *:
    """
    /* The value of an exact int without a call where it has one digit; all ones for anything that is no id. */
    static inline uint64_t rx_id_of(PyObject *item) {
        int overflow;
        if (!PyLong_CheckExact(item)) return UINT64_MAX;
    #if PY_VERSION_HEX >= 0x030C0000
        if (PyUnstable_Long_IsCompact((PyLongObject *)item))
            return (uint64_t)(int64_t)PyUnstable_Long_CompactValue((PyLongObject *)item);
    #else
        if (Py_SIZE(item) == 1) return ((PyLongObject *)item)->ob_digit[0];
    #endif
        return (uint64_t)PyLong_AsLongLongAndOverflow(item, &overflow);
    }
    """
    uint64_t id_of "rx_id_of"(PyObject* item) noexcept


cnp.import_array()

# Scratch space above this many words is given back once prompts are short again.
cdef Py_ssize_t KEPT_SCRATCH = 1 << 21

cdef type StdlibArray = stdlib_array.array

MAX_PROMPT_LENGTH = MAX_LENGTH


# Consecutive, aligned ints of 4 or 8 bytes in the caller's memory.
cdef struct Row:
    const void* items
    Py_ssize_t length
    Py_ssize_t item_bytes
    bint is_signed


@cython.final
cdef class Ids:
    def __cinit__(self, str name not None, int bits):
        self.name = name
        self.bits = bits

    def __dealloc__(self):
        PyBuffer_Release(&self.buffer)
        deallocate(self.scratch)

    cdef int read(self, object source, bint borrow) except -1:
        try:
            take(self, source, borrow)
            return self.narrow(0)
        finally:
            if not borrow or self.data == self.scratch:
                let_go(self)

    cdef int borrow_wide(self, object source) except -1:
        return take(self, source, True)

    cdef int check_wide(self, Py_ssize_t first) except -1:
        if self.wide != NULL and or_wide(self.wide + first, self.length - first) >> self.bits:
            self.narrow(0)
        return 0

    cdef int narrow(self, Py_ssize_t first) except -1:
        cdef const uint64_t* wide = self.wide
        self.wide = NULL
        if wide != NULL and narrow_words(wide + first, self.scratch + first, self.length - first) >> self.bits:
            self.read_one_by_one(numpy.asarray(self.borrowed).tolist())
        return 0

    cdef int read_text(self, str text) except -1:
        self.resize(len(text))
        widen_words(PyUnicode_DATA(text), PyUnicode_KIND(text), self.scratch, self.length)
        return 0

    cdef void release(self) noexcept:
        let_go(self)
        self.length = 0

    cdef int resize(self, Py_ssize_t length) except -1:
        cdef uint32_t* scratch
        check_length(self.name, length)
        if length >= self.capacity or (self.capacity > KEPT_SCRATCH and length < self.capacity // 16):
            scratch = <uint32_t*>allocate(4 * (length + length // 2 + 64))
            deallocate(self.scratch)
            self.scratch, self.capacity = scratch, length + length // 2 + 64
        self.data, self.length = self.scratch, length
        return 0

    cdef int read_sequence(self, object sequence) except -1:
        cdef uint64_t seen = 0, value
        cdef PyObject** items
        cdef uint32_t* words
        cdef Py_ssize_t i
        with cython.critical_section(sequence):
            self.resize(PySequence_Fast_GET_SIZE(sequence))
            items, words = PySequence_Fast_ITEMS(sequence), self.scratch
            for i in range(self.length):
                value = id_of(items[i])
                seen |= value
                words[i] = <uint32_t>value
        return self.read_one_by_one(sequence) if seen >> self.bits else 0

    cdef int read_range(self, object numbers) except -1:
        cdef Py_ssize_t i, length = len(numbers[:MAX_LENGTH + 1])
        self.resize(length)
        if length == 0:
            return 0
        cdef uint32_t first = check_int(numbers[0], f"{self.name}[0]", 0, (1LL << self.bits) - 1)
        check_int(numbers[length - 1], f"{self.name}[{length - 1}]", 0, (1LL << self.bits) - 1)
        cdef uint32_t step = numbers.step & 0xFFFFFFFF
        for i in range(length):
            self.scratch[i] = first + <uint32_t>i * step
        return 0

    cdef int read_one_by_one(self, object values) except -1:
        """The slow way: it takes NumPy scalars and other int-like values, and names the first bad one."""
        cdef Py_ssize_t i
        cdef tuple items = tuple(values)  # an `__index__` may change the caller's list
        self.resize(len(items))
        for i in range(self.length):
            try:
                self.scratch[i] = <uint32_t>check_int(items[i], "", 0, (1LL << self.bits) - 1)
            except (TypeError, ValueError) as error:
                kind = TypeError if isinstance(error, TypeError) else ValueError
                raise kind(f"{self.name}[{i}] must be an int in [0, 2**{self.bits}), not {brief(items[i])}") from None
        return 0


cdef inline void let_go(Ids ids) noexcept:
    ids.wide = NULL
    if ids.borrowed is not None:
        PyBuffer_Release(&ids.buffer)
        ids.borrowed = None


cdef int take(Ids ids, object source, bint borrow) except -1:
    cdef Row row
    let_go(ids)
    if cnp.PyArray_CheckExact(source):
        return take_array(ids, source, borrow)
    if isinstance(source, (list, tuple)):
        return ids.read_sequence(source)
    if type(source) is range:
        return ids.read_range(source)
    if type(source) is StdlibArray:
        PyObject_GetBuffer(source, &ids.buffer, PyBUF_FORMAT)
        ids.borrowed = source
        if ids.buffer.len and strchr(b"iIlLqQ", ids.buffer.format[0]):
            row = Row(ids.buffer.buf, ids.buffer.len // ids.buffer.itemsize, ids.buffer.itemsize,
                      ids.buffer.format[0] >= c"a")
            return take_row(ids, row, borrow)
        let_go(ids)
    elif row_of_tensor(source, &row):
        ids.borrowed = source
        return take_row(ids, row, borrow)
    if not isinstance(source, (stdlib_array.array, memoryview)) and not hasattr(source, "__array__"):
        raise TypeError(f"{ids.name} must be a list, tuple, range or array of ints, not {type(source).__name__}")
    try:
        array = numpy.asarray(source)
    except (TypeError, RuntimeError) as error:  # a tensor on a GPU, or one that needs gradients
        raise TypeError(f"{ids.name} cannot be read as an array on the CPU: {error}") from error
    return take_array(ids, array, borrow)


cdef bint row_of_tensor(object source, Row* row) except -1:
    """False for any tensor that is no such row. NumPy then converts it, or says what is wrong with it."""
    cdef DLTensor tensor
    if not describe_tensor(source, &tensor) or tensor.device_type != DL_CPU or tensor.data == NULL:
        return False
    if tensor.type_code not in (DL_INT, DL_UINT) or tensor.bits not in (32, 64) or tensor.lanes != 1:
        return False
    if tensor.ndim != 1 or (tensor.strides != NULL and tensor.strides[0] != 1):
        return False
    row[0] = Row(tensor.data + tensor.byte_offset, tensor.shape[0], tensor.bits // 8, tensor.type_code == DL_INT)
    return <size_t>row.items % row.item_bytes == 0


cdef int take_array(Ids ids, object source, bint borrow) except -1:
    cdef cnp.ndarray array = <cnp.ndarray>source
    if cnp.PyArray_NDIM(array) != 1:
        raise ValueError(f"{ids.name} must have one dimension, not shape {source.shape}")
    if cnp.PyArray_DIM(array, 0) == 0:  # `numpy.array([])` is float64
        return ids.resize(0)
    if not cnp.PyArray_ISINTEGER(array):
        raise TypeError(f"{ids.name} must hold ints, not {source.dtype}")
    check_length(ids.name, cnp.PyArray_DIM(array, 0))
    if not cnp.PyArray_ISCARRAY_RO(array) or cnp.PyArray_ITEMSIZE(array) < 4:
        array = <cnp.ndarray>source.astype(numpy.int64 if cnp.PyArray_ISSIGNED(array) else numpy.uint64, order="C")
    ids.borrowed = array
    cdef Row row = Row(
        cnp.PyArray_DATA(array), cnp.PyArray_DIM(array, 0), cnp.PyArray_ITEMSIZE(array), cnp.PyArray_ISSIGNED(array)
    )
    return take_row(ids, row, borrow)


cdef int take_row(Ids ids, Row row, bint borrow) except -1:
    """`ids.borrowed` is the row's owner."""
    cdef int bits = 31 if row.is_signed else ids.bits
    cdef uint64_t seen
    check_length(ids.name, row.length)
    if row.item_bytes == 8:
        ids.resize(row.length)
        ids.wide = <const uint64_t*>row.items
        return 0
    if borrow:
        ids.data, ids.length = <const uint32_t*>row.items, row.length
        seen = or_words(ids.data, row.length) if bits < 32 else 0
    else:
        ids.resize(row.length)
        seen = copy_words(<const uint32_t*>row.items, ids.scratch, row.length)
    return ids.read_one_by_one(numpy.asarray(ids.borrowed).tolist()) if seen >> bits else 0


cdef inline int check_length(str name, Py_ssize_t length) except -1:
    if length > MAX_LENGTH:
        raise ValueError(f"{name} is longer than the limit of {MAX_LENGTH:,}")
    return 0


cdef bint is_plain_array(object source) noexcept:
    return cnp.PyArray_CheckExact(source) or type(source) is StdlibArray


cdef object new_slots(Py_ssize_t count):
    cdef cnp.npy_intp shape = count
    count_allocation()
    return cnp.PyArray_SimpleNew(1, &shape, cnp.NPY_INT32)


cdef uint32_t* slots_data(object array) noexcept:
    return <uint32_t*>cnp.PyArray_DATA(<cnp.ndarray>array)


cdef object copy_slots(const uint32_t* slots, Py_ssize_t count):
    array = new_slots(count)
    if count:
        memcpy(slots_data(array), slots, 4 * count)
    return array


def token_array(tokens, str name not None = "tokens"):
    """A checked uint32 copy of `tokens`."""
    cdef Ids ids = Ids(name, TOKEN_BITS)
    ids.read(tokens, True)
    return copy_slots(ids.data, ids.length).view(numpy.uint32)
