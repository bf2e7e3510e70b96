cimport cython
from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t

from radixlib._core.ids cimport Ids


# A caller's text or tokens. Its owner reuses it from call to call, under the owner's mutex.
@cython.final
cdef class Prompt:
    cdef Ids ids
    cdef str text           # None for tokens
    cdef Py_ssize_t length  # in characters or tokens

    # `borrow` is as for `Ids.read`.
    cdef int read(self, object source, bint borrow) except -1
    cdef void release(self) noexcept
    # Of at most `length` leading characters or tokens. The same in every process.
    cdef uint64_t digest_head(self, Py_ssize_t length) except? 0


# A prompt as a tree's key. The first block is a symbol for each token or character, and each later whole block is one
# digest. With blocks of 1, that is the prompt itself.
@cython.final
cdef class Symbols:
    cdef int64_t blocks[2]  # the block size of tokens, and of text
    cdef size_t width       # words in a symbol
    cdef const uint32_t* data
    cdef Py_ssize_t count
    cdef bint is_text
    cdef uint64_t* scratch
    cdef Py_ssize_t capacity

    cdef int encode(self, Prompt prompt) except -1
    # The prompt that `exact` has in blocks of 1. These symbols must be in larger blocks.
    cdef int encode_exact(self, Symbols exact) except -1
    # Makes `data` room for `count` symbols, for the caller to fill in.
    cdef uint32_t* blank(self, Py_ssize_t count, bint is_text) except NULL

    cdef inline int64_t length_at(self, int32_t depth, bint is_text) noexcept:
        """The tokens or characters that `depth` symbols stand for."""
        cdef int64_t block = self.blocks[is_text]
        return depth if depth <= block else (depth - block + 1) * block

    cdef inline int32_t depth_within(self, int64_t length, bint is_text) noexcept:
        """The most symbols that stand for no more than `length` tokens or characters."""
        cdef int64_t block = self.blocks[is_text]
        return length if length <= block else block + length // block - 1


# Of any text, lone surrogates included. The same in every process.
cpdef uint64_t digest_text(str text) except? 0
# Of what `check_namespace` returns. The same in every process.
cdef uint64_t digest_namespace(object namespace) except? 0
