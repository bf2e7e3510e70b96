"""Prompts as the router reads them: text or tokens, and their digests block by block."""

cimport cython
from cpython.unicode cimport PyUnicode_DATA, PyUnicode_KIND
from libc.stdint cimport uint8_t, uint16_t

from radixlib._core.ids cimport MAX_LENGTH, TOKEN_BITS
from radixlib._core.kernels cimport digest_blocks, mix, narrow_text
from radixlib._core.memory cimport allocate, deallocate


# Scratch space above this many symbols is given back once prompts are short again.
cdef Py_ssize_t KEPT_SCRATCH = 1 << 20


@cython.final
cdef class Prompt:
    def __cinit__(self):
        self.ids = Ids("prompt", TOKEN_BITS)

    cdef int read(self, object source, bint borrow) except -1:
        if isinstance(source, str):
            self.text = source if type(source) is str else str.__str__(source)
            self.length = len(self.text)
            if self.length > MAX_LENGTH:
                raise ValueError(f"prompt is longer than the limit of {MAX_LENGTH:,}")
        elif source is None or isinstance(source, (bytes, dict)):
            raise TypeError(f"prompt must be a str or token ids, not {type(source).__name__}")
        else:
            self.ids.read(source, borrow)
            self.text, self.length = None, self.ids.length
        return 0

    cdef void release(self) noexcept:
        self.text = None
        self.ids.release()

    cdef uint64_t digest_head(self, Py_ssize_t length) except? 0:
        cdef uint64_t digest
        if self.text is not None:
            return digest_text(self.text[:length])
        digest_blocks(self.ids.data, 4 * min(length, self.length), 1, &digest)
        return mix(digest)


@cython.final
cdef class Symbols:
    def __cinit__(self, int64_t token_block, int64_t text_block):
        if token_block < 1 or text_block < 1:
            raise ValueError("a block has at least one token or character")
        self.blocks[0], self.blocks[1] = token_block, text_block
        self.width = 1 if token_block == text_block == 1 else 2

    def __dealloc__(self):
        deallocate(self.scratch)

    cdef int encode(self, Prompt prompt) except -1:
        self.is_text = prompt.text is not None
        self.count = self.depth_within(prompt.length, self.is_text)
        if self.width == 1:
            if self.is_text:
                prompt.ids.read_text(prompt.text)
            self.data = prompt.ids.data
            return 0

        cdef Py_ssize_t block = self.blocks[self.is_text], head = min(block, prompt.length), i
        cdef const uint32_t* tokens = prompt.ids.data
        # Wide text is narrowed behind the symbols, a block at a time.
        make_room(self, self.count + head // 4 + 1)
        cdef uint64_t* symbols = self.scratch
        self.data = <uint32_t*>symbols
        if self.is_text:
            encode_text(prompt.text, head, self.count - head, symbols, symbols + self.count)
        else:
            for i in range(head):
                symbols[i] = tokens[i]
            if self.count > head:
                digest_blocks(tokens + head, 4 * block, self.count - head, symbols + head)
        return 0

    cdef uint32_t* blank(self, Py_ssize_t count, bint is_text) except NULL:
        make_room(self, count + 1)
        self.data, self.count, self.is_text = <uint32_t*>self.scratch, count, is_text
        return <uint32_t*>self.scratch


cdef int make_room(Symbols symbols, Py_ssize_t count) except -1:
    cdef uint64_t* scratch
    if count > symbols.capacity or (symbols.capacity > KEPT_SCRATCH and count < symbols.capacity // 16):
        scratch = <uint64_t*>allocate(8 * (2 * count + 64))
        deallocate(symbols.scratch)
        symbols.scratch, symbols.capacity = scratch, 2 * count + 64
    return 0


cdef void encode_text(str text, Py_ssize_t block, Py_ssize_t digests, uint64_t* symbols, void* spare) noexcept:
    cdef const uint8_t* characters = <uint8_t*>PyUnicode_DATA(text)
    cdef int kind = PyUnicode_KIND(text)
    cdef Py_ssize_t i
    if kind == 1:
        for i in range(block):
            symbols[i] = characters[i]
        digest_blocks(characters + block, block, digests, symbols + block)
        return
    for i in range(block):
        symbols[i] = (<uint16_t*>characters)[i] if kind == 2 else (<uint32_t*>characters)[i]
    for i in range(digests):
        symbols[block + i] = digest_wide_block(characters + (i + 1) * block * kind, kind, block, spare)


cdef uint64_t digest_wide_block(const void* characters, int kind, size_t count, void* spare) noexcept:
    """Python widens a whole str for one wide character, so a block is digested at the narrowest width that fits it."""
    cdef uint64_t digest
    cdef int width = narrow_text(characters, kind, spare, count)
    digest_blocks(characters if width == kind else spare, count * width, 1, &digest)
    return digest


cpdef uint64_t digest_text(str text) except? 0:
    cdef uint64_t digest
    if text is None:
        raise TypeError("text must be a str, not None")
    # Equal strings have the same width, since Python always picks the narrowest.
    digest_blocks(PyUnicode_DATA(text), len(text) * PyUnicode_KIND(text), 1, &digest)
    return mix(digest + PyUnicode_KIND(text))


cdef uint64_t digest_namespace(object namespace) except? 0:
    cdef uint64_t digest = 0
    if type(namespace) is str:
        return digest_text(namespace)
    if type(namespace) is tuple:
        for part in <tuple>namespace:
            digest = mix(digest + 1) ^ digest_namespace(part)
        return mix(digest + 1)
    if type(namespace) is bytes:
        digest_blocks(<const char*><bytes>namespace, len(<bytes>namespace), 1, &digest)
        return mix(digest - 1)
    return 0 if namespace is None else mix(digest_text(hex(namespace)) + 2)
