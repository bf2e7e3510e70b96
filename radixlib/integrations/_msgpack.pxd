from libc.stdint cimport uint8_t


# Raises EventError unless `data` is one whole value within the limits on size and nesting.
cdef int check_payload(const uint8_t* data, Py_ssize_t size) except -1
# A checked value as 32-bit words, or None unless it is an array of token ids or of bigrams (the first of each counts).
cdef bytes unpack_tokens(const uint8_t* data, Py_ssize_t size)
