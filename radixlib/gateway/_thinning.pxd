from libc.stdint cimport uint64_t


cdef enum:
    KEPT_BYTES = 16384  # at the start of a document, which stay as they are


# How far one JSON document has been read.
cdef struct Thinning:
    Py_ssize_t kept         # bytes so far
    uint64_t arrays         # a bit for each open bracket, the innermost lowest: 1 for an array
    Py_ssize_t skipped      # brackets that are open in the part that is being left out, its array's included
    Py_ssize_t string_kept  # bytes of the open string, or -1 outside strings
    int escape              # bytes still to come of an escape in it
    bint is_cut             # the rest of that string is left out


cdef inline Thinning start_thinning() noexcept:
    return Thinning(0, 0, 0, -1, 0, False)


# Appends what is kept of the document's next bytes to `outline`.
cdef int thin(Thinning* state, const char* text, Py_ssize_t size, bytearray outline) except -1
