cimport cython
from libc.stdint cimport uint8_t, uint16_t, uint32_t, uint64_t

from radixlib.routing._fleet.sticky_keys cimport Assignment
from radixlib.routing._index.prompts cimport Symbols


# The format of docs/examples/replica_format.py. It is stored, so it may be added to and never changed.
# Every batch and record is a multiple of 8 bytes long, so each of these structs is read and written in place.

cdef enum:
    MAX_SYMBOLS = 1048576  # of one prompt; the rest is left out
    MAX_LISTED = 1048576   # routes in one list


cdef struct BatchHead:
    char magic[4]
    uint32_t version
    uint64_t checksum  # of all that follows it
    uint64_t size      # this head included
    uint64_t name      # the digest of the replica's; this and the next two are 0 in a snapshot
    uint64_t sender    # drawn anew in each life of a replica
    uint64_t sequence  # the sender's count of batches


cdef enum Kind:
    START = 1
    FIRST_TOKEN = 2
    END = 3
    OPEN_ROUTES = 4
    HELD = 5
    STICKY_KEY = 6
    NAME = 7
    UNSTREAMED = 8  # an `End` in shape, just before the route's start
    TAG = 9         # just before the route's start
    COUNTS = 10     # of a tagged route


cdef enum Fate:
    WITHDRAWN = 0  # the worker never computed the prompt
    ANSWERED = 1
    DROPPED = 2    # nobody knows


cdef struct RecordHead:
    uint32_t size   # this head included
    uint8_t kind
    uint8_t detail  # a `Fate` in END; where a prompt follows, the bytes in each of its symbols, and else 0
    uint16_t unused


cdef struct RouteFacts:
    uint64_t number  # the sender's count of routes
    uint64_t worker  # the digest of its URL
    uint32_t tokens
    uint32_t uncached


# A `PromptHead` may follow.
cdef struct Start:
    RecordHead head
    RouteFacts route


cdef struct FirstToken:
    RecordHead head
    uint64_t number
    uint32_t cached  # all ones if unknown
    float waited     # in seconds


cdef struct End:
    RecordHead head
    uint64_t number


cdef struct Tag:
    RecordHead head
    uint64_t number
    uint64_t tag     # the digest of the session id
    uint64_t tail    # the digest of the text after its last whole block
    uint32_t length  # of the text
    uint32_t unused


cdef struct EngineCounts:
    RecordHead head
    uint64_t number
    uint32_t prompt  # all ones if unknown, as is the next
    uint32_t cached


# OPEN_ROUTES is a head and a row of these.
cdef struct Listed:
    RouteFacts route
    uint64_t has_first_token


# A `PromptHead` follows.
cdef struct Held:
    RecordHead head
    uint64_t worker
    float age  # the seconds since its last use
    uint32_t unused


cdef struct StickyKey:
    RecordHead head
    uint64_t key
    uint64_t home
    uint64_t standby  # 0 for none
    uint32_t moves
    float age         # the seconds since its last use


cdef struct Name:
    RecordHead head
    uint64_t name
    uint64_t worker


# The opening's digest follows, and each later block's. A stored record without blocks has the prompt itself, padded.
cdef struct PromptHead:
    uint64_t space  # a digest of the model and the namespace, whose lowest bit is set for text
    uint32_t block  # in tokens or characters; 0 for no blocks
    uint32_t count  # of symbols in the index, where the opening has one for each token or character


# One batch, as it is written.
@cython.final
cdef class Writer:
    cdef char* data
    cdef size_t size  # of its records
    cdef size_t capacity

    # A record that is zero apart from its head. The pointer lasts until the next one is added.
    cdef void* add(self, Kind kind, size_t size) except NULL
    # The same, followed by the digests of the prompt in `symbols`, which must be in blocks.
    cdef void* add_with_prompt(self, Kind kind, size_t size, Symbols symbols, object space) except NULL
    cdef int add_sticky_key(self, Assignment assignment, double now) except -1
    cdef int add_name(self, uint64_t name, uint64_t worker) except -1
    cdef bytes finish(self, uint64_t name, uint64_t sender, uint64_t sequence)
    cdef void drop_older_half(self) noexcept


# Raises `UpdateError` unless `updates` is a row of whole batches, which can then be read without further checks.
cdef int check_updates(bytes updates) except -1
# Puts the prompt of a checked record into `symbols`, unless it was cut into blocks that they do not have.
cdef bint read_prompt(const PromptHead* prompt, int symbol_bytes, Symbols symbols) except -1


cdef inline float as_seconds(double value) noexcept:
    return max(0.0, min(value, 1e9))
