cimport cython
from libc.stdint cimport int32_t, int64_t, uint64_t

from radixlib.routing._index.announced cimport AnnouncedIndex
from radixlib.routing._index.block_runs cimport Runs
from radixlib.routing._index.chains cimport Chain, TextFacts
from radixlib.routing._index.fading cimport Fading
from radixlib.routing._index.holdings cimport Matches


# What is known of a run of links besides them: how the prompt that it ends with went on.
cdef struct Sequel:
    int32_t block_size    # the engine's, in tokens
    int32_t depth         # of the run's end when this was noted; it is void at any other
    int64_t length        # of the prompt, in characters
    uint64_t tail         # as in `TextFacts`
    int64_t prompt_tokens
    uint64_t prompt_hash  # of the last block before there
    int64_t answer_end    # in tokens
    uint64_t answer_hash


# A text prompt in the form in which it is linked.
@cython.final
cdef class Text:
    cdef str characters  # None for another replica's
    cdef bytes digests   # of its whole blocks
    cdef object space
    cdef int64_t block   # in characters
    cdef double chars_per_token


# Which block of which worker's engine each block of text needs. A link is a `Block` of a run: the engine's hash, and in
# `copies` the tokens up to the end of the text block. Whether the engine still has that block is asked of `announced`.
@cython.final
cdef class Links:
    cdef AnnouncedIndex announced
    cdef Runs runs
    cdef Sequel* sequels  # by run
    cdef Py_ssize_t sequel_capacity
    cdef int64_t count
    cdef int64_t max_count
    cdef Py_ssize_t next_swept
    cdef Fading answers_hit  # the share of an answer that the next turn hits. Chat templates decide that.

    # Of the last `match`.
    cdef Matches matches     # in tokens
    cdef double tokens       # the whole prompt's, as far as links tell; else 0
    cdef int64_t known_length  # the characters that this rests on
    cdef Matches answers_from  # see `TextFacts`
    cdef Matches answer_sizes
    cdef Matches depths
    cdef Matches in_memory
    cdef Matches anywhere

    cdef int reserve(self, Py_ssize_t workers) except -1
    cdef int match(self, Text text) except -1
    # Fills in what links know of the text last matched on that worker.
    cdef void describe(self, int32_t worker, TextFacts* facts) noexcept
    # The chain must have text and blocks. It may be linked again once it has more.
    cdef int link(self, Chain chain, int64_t start, int64_t prompt_tokens) except -1
    cdef int check(self) except -1


# Of the text between its last whole block and `length`.
cdef uint64_t digest_tail(Text text, int64_t length) except? 0
