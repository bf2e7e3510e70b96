"""Ids for a prompt's blocks that show what prompts share, and nothing else to whoever lacks the secret.

A cryptographic hash of the whole text would cost a tenth of a request. So, as in UMAC, each block is compressed by NH
under a secret key, and only that result goes through a pseudo-random function, SipHash-2-4, with the one before it.
"""

import hashlib

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.unicode cimport PyUnicode_DATA, PyUnicode_KIND, PyUnicode_READ
from libc.stdint cimport uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy

from radixlib._core.ids import token_array


cdef enum:
    TOKENS = 32       # in a block
    CHARACTERS = 128  # the same, of a text
    WORDS = 32        # that a block of narrow characters takes
    ID_BYTES = 4      # an id is compared only with those that follow the same blocks

BLOCK_TOKENS, BLOCK_CHARACTERS = TOKENS, CHARACTERS


@cython.final
cdef class BlockIds:
    cdef uint64_t sip_key[2]
    cdef uint32_t nh_key[CHARACTERS]

    def __cinit__(self, bytes secret not None):
        cdef bytes keys = hashlib.shake_256(b"radixlib block ids " + secret).digest(16 + 4 * CHARACTERS)
        memcpy(self.sip_key, PyBytes_AS_STRING(keys), 16)
        memcpy(self.nh_key, PyBytes_AS_STRING(keys) + 16, 4 * CHARACTERS)

    def of(self, prompt, uint64_t scope):
        """Four bytes for each whole block of a text or of tokens. Prompts of different scopes share no id."""
        cdef const uint32_t[::1] tokens
        cdef bint is_text = isinstance(prompt, str)
        if is_text:
            prompt = str.__str__(prompt)
        else:
            tokens = prompt = token_array(prompt)
        cdef Py_ssize_t block, count = len(prompt) // (CHARACTERS if is_text else TOKENS)
        cdef bytes ids = PyBytes_FromStringAndSize(NULL, count * ID_BYTES)
        cdef uint64_t content, chain = sip_hash(self.sip_key, scope, is_text)
        for block in range(count):
            if is_text:
                content = of_text(self, PyUnicode_KIND(prompt), PyUnicode_DATA(prompt), block * CHARACTERS)
            else:
                content = nh(self.nh_key, &tokens[block * TOKENS], TOKENS)
            chain = sip_hash(self.sip_key, chain, content)
            memcpy(PyBytes_AS_STRING(ids) + block * ID_BYTES, &chain, ID_BYTES)
        return ids


def sip_hash_of(uint64_t key_low, uint64_t key_high, uint64_t first, uint64_t second):
    """For tests."""
    cdef uint64_t[2] key = [key_low, key_high]
    return sip_hash(key, first, second)


cdef inline uint64_t of_text(BlockIds ids, int kind, void* text, Py_ssize_t start) noexcept:
    """A wide character anywhere makes Python store all as wide, which must not change the other blocks' ids."""
    cdef uint32_t wide[CHARACTERS]
    cdef uint32_t narrow[WORDS]
    cdef uint32_t bits = 0
    cdef int i
    if kind == 1:
        memcpy(narrow, <char*>text + start, CHARACTERS)
        return nh(ids.nh_key, narrow, WORDS)
    for i in range(CHARACTERS):
        wide[i] = PyUnicode_READ(kind, text, start + i)
        (<uint8_t*>narrow)[i] = <uint8_t>wide[i]
        bits |= wide[i]
    return nh(ids.nh_key, narrow, WORDS) if bits < 256 else nh(ids.nh_key, wide, CHARACTERS)


cdef inline uint64_t nh(const uint32_t* key, const uint32_t* words, int count) noexcept:
    cdef uint64_t total = 0
    cdef int i
    for i in range(0, count, 2):
        total += <uint64_t><uint32_t>(words[i] + key[i]) * <uint32_t>(words[i + 1] + key[i + 1])
    return total


cdef inline uint64_t sip_hash(const uint64_t* key, uint64_t first, uint64_t second) noexcept:
    """Of these 16 bytes."""
    cdef uint64_t[4] state = [
        key[0] ^ 0x736F6D6570736575ULL,
        key[1] ^ 0x646F72616E646F6DULL,
        key[0] ^ 0x6C7967656E657261ULL,
        key[1] ^ 0x7465646279746573ULL,
    ]
    absorb(state, first)
    absorb(state, second)
    absorb(state, 16ULL << 56)
    state[2] ^= 0xFF
    for _ in range(4):
        sip_round(state)
    return state[0] ^ state[1] ^ state[2] ^ state[3]


cdef inline void absorb(uint64_t* state, uint64_t word) noexcept:
    state[3] ^= word
    sip_round(state)
    sip_round(state)
    state[0] ^= word


cdef inline void sip_round(uint64_t* v) noexcept:
    v[0] += v[1]
    v[2] += v[3]
    v[1], v[3] = rotated(v[1], 13) ^ v[0], rotated(v[3], 16) ^ v[2]
    v[0] = rotated(v[0], 32) + v[3]
    v[2] += v[1]
    v[1], v[3] = rotated(v[1], 17) ^ v[2], rotated(v[3], 21) ^ v[0]
    v[2] = rotated(v[2], 32)


cdef inline uint64_t rotated(uint64_t word, int bits) noexcept:
    return word << bits | word >> (64 - bits)
