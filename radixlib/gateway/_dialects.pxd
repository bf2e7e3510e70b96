cimport cython


@cython.final
@cython.no_gc
cdef class News:
    cdef bint has_token, is_last
    cdef str id, stop_reason, error  # each may be None, as may the counts
    cdef object error_status, prompt_tokens, cached_tokens, output_tokens


cdef News read_event(object value)
