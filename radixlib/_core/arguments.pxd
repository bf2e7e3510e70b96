from libc.stdint cimport int64_t


# A whole number in [lowest, highest]. A bool or a float is a TypeError. May run the value's `__index__`.
cpdef int64_t check_int(object value, str name, int64_t lowest=*, int64_t highest=*) except? -1
# A finite real number in [lowest, highest].
cpdef double check_number(object value, str name, double lowest=*, double highest=*) except? -1
cpdef bint check_flag(object value, str name) except -1
# The namespace rebuilt from exact built-in types, so that hashing and comparing it runs no user code.
cpdef object check_namespace(object namespace, str name=*)
# A value as an error message shows it: short, and safe whatever its `__repr__` does.
cpdef str brief(object value)
