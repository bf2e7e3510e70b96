"""Checks of scalar arguments, with errors that name the argument and the value."""

import numbers
import reprlib

import numpy

from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.number cimport PyIndex_Check, PyNumber_Index
from libc.math cimport INFINITY, isfinite
from libc.stdint cimport INT64_MAX


cdef int MAX_NAMESPACE_NESTING = 8
cdef Py_ssize_t MAX_NAMESPACE_PARTS = 1024


cpdef str brief(object value):
    try:
        return reprlib.repr(value)
    except ValueError:  # an int with more digits than Python will print
        return f"a huge {type(value).__name__}"


cdef object as_int(object value, str name):
    if PyIndex_Check(value) and not isinstance(value, (bool, numpy.bool_)):
        try:
            return PyNumber_Index(value)
        except TypeError:  # arrays and tensors have `__index__`, but most of them refuse it
            pass
    raise TypeError(f"{name} must be an int, not {type(value).__name__} {brief(value)}")


cpdef int64_t check_int(object value, str name, int64_t lowest=0, int64_t highest=INT64_MAX) except? -1:
    cdef int overflow
    if type(value) is not int:
        value = as_int(value, name)
    cdef int64_t number = PyLong_AsLongLongAndOverflow(value, &overflow)
    if overflow < 0 or (overflow == 0 and number < lowest):
        raise ValueError(f"{name} must be at least {lowest}, not {brief(value)}")
    if overflow > 0 or number > highest:
        raise ValueError(f"{name} must be at most {highest}, not {brief(value)}")
    return number


cpdef double check_number(object value, str name, double lowest=0, double highest=INFINITY) except? -1:
    cdef double number
    if type(value) is not float and (isinstance(value, bool) or not isinstance(value, numbers.Real)):
        raise TypeError(f"{name} must be a number, not {type(value).__name__} {brief(value)}")
    try:
        number = value
    except OverflowError:
        number = INFINITY
    if not isfinite(number):
        raise ValueError(f"{name} must be finite, not {brief(value)}")
    if number < lowest:
        raise ValueError(f"{name} must be at least {lowest:g}, not {brief(value)}")
    if number > highest:
        raise ValueError(f"{name} must be at most {highest:g}, not {brief(value)}")
    return number


cpdef bint check_flag(object value, str name) except -1:
    if value is True or value is False or isinstance(value, numpy.bool_):
        return bool(value)
    raise TypeError(f"{name} must be True or False, not {brief(value)}")


cdef object plain_part(object part, str name):
    if part is None or type(part) is str or type(part) is int or type(part) is bytes:
        return part
    if isinstance(part, str):
        return str.__str__(part)
    if isinstance(part, bytes):
        return bytes.__bytes__(part)
    # True would share the namespace of 1.
    if isinstance(part, (int, numpy.integer)) and not isinstance(part, bool):
        return PyNumber_Index(part)
    raise TypeError(f"{name} must be None, a str, bytes, an int or a tuple of them, not {brief(part)}")


cpdef object check_namespace(object namespace, str name="namespace"):
    if not isinstance(namespace, tuple):
        return plain_part(namespace, name)
    cdef Py_ssize_t seen = 0
    cdef list unread = [tuple.__iter__(namespace)]
    cdef list built = [[]]
    while True:
        for part in unread[len(unread) - 1]:
            seen += 1
            if seen > MAX_NAMESPACE_PARTS or len(unread) > MAX_NAMESPACE_NESTING:
                raise ValueError(
                    f"{name} may have {MAX_NAMESPACE_PARTS} parts, nested {MAX_NAMESPACE_NESTING} deep, at most"
                )
            if isinstance(part, tuple):
                unread.append(tuple.__iter__(part))
                built.append([])
                break
            built[len(built) - 1].append(plain_part(part, name))
        else:
            unread.pop()
            finished = tuple(built.pop())
            if not built:
                return finished
            built[len(built) - 1].append(finished)
