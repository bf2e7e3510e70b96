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
        cdef str text = prompt.text
        if self.width == 1:
            if text is not None:
                prompt.ids.read_text(text)
            self.data, self.count, self.is_text = prompt.ids.data, prompt.length, text is not None
            return 0
        if text is None:
            return encode_blocks(self, prompt.ids.data, 4, prompt.length, False)
        return encode_blocks(self, PyUnicode_DATA(text), PyUnicode_KIND(text), prompt.length, True)

    cdef int encode_exact(self, Symbols exact) except -1:
        return encode_blocks(self, exact.data, 4, exact.count, exact.is_text)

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


cdef int encode_blocks(Symbols symbols, const void* units, int kind, Py_ssize_t length, bint is_text) except -1:
    """`units` are tokens or characters of `kind` bytes each."""
    cdef Py_ssize_t block = symbols.blocks[is_text], head = min(block, length), i
    cdef Py_ssize_t count = symbols.depth_within(length, is_text)
    # Wide text is narrowed behind the symbols, a block at a time.
    make_room(symbols, count + head // 4 + 1)
    cdef uint64_t* target = symbols.scratch
    cdef const uint8_t* source = <const uint8_t*>units
    symbols.data, symbols.count, symbols.is_text = <uint32_t*>target, count, is_text
    if kind == 1:
        for i in range(head):
            target[i] = source[i]
    else:
        for i in range(head):
            target[i] = (<const uint16_t*>source)[i] if kind == 2 else (<const uint32_t*>source)[i]
    if is_text and kind > 1:
        for i in range(count - head):
            target[head + i] = digest_wide_block(source + (i + 1) * block * kind, kind, block, target + count)
    elif count > head:
        digest_blocks(source + head * kind, block * kind, count - head, target + head)
    return 0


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
