from radixlib.routing._index.sent cimport SentIndex


# Raises `RadixError` on a mismatch.
cdef int check_sent(SentIndex index) except -1
