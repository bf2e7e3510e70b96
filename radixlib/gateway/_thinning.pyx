"""Cuts a long JSON document down as it arrives, to an outline that is quick to parse.

Past the document's first bytes, an array ends with the item that it is at, and a string after its start. Every key of
an object stays, so the id, the usage and the reason to stop are still there. Whether it is JSON is left to the parser.
"""

from cpython.bytearray cimport PyByteArray_AS_STRING, PyByteArray_GET_SIZE, PyByteArray_Resize


cdef enum:
    STRING_BYTES = 1024
    HEX_DIGITS = 4
    AFTER_BACKSLASH = -1


cdef int thin(Thinning* state, const char* text, Py_ssize_t size, bytearray outline) except -1:
    cdef Py_ssize_t before = PyByteArray_GET_SIZE(outline), i
    PyByteArray_Resize(outline, before + size)
    cdef char* kept = PyByteArray_AS_STRING(outline) + before
    cdef Thinning local = state[0]  # which the compiler can keep in registers
    for i in range(size):
        if keeps_in_string(&local, text[i]) if local.string_kept >= 0 else keeps(&local, text[i]):
            kept[local.kept - state.kept] = text[i]
            local.kept += 1
    PyByteArray_Resize(outline, before + local.kept - state.kept)
    state[0] = local
    return 0


cdef inline bint keeps(Thinning* state, char byte) noexcept:
    if byte == c'"':
        state.string_kept, state.is_cut = 0, state.skipped > 0
    elif byte == c"[" or byte == c"{":
        if state.skipped:
            state.skipped += 1
        else:
            state.arrays = state.arrays << 1 | (byte == c"[")
    elif byte == c"]" or byte == c"}":
        state.skipped -= state.skipped > 0
        if not state.skipped:
            state.arrays >>= 1
    elif byte == c"," and not state.skipped and state.arrays & 1 and state.kept >= KEPT_BYTES:
        state.skipped = 1
    return not state.skipped


cdef inline bint keeps_in_string(Thinning* state, char byte) noexcept:
    if state.escape == AFTER_BACKSLASH:
        state.escape = HEX_DIGITS if byte == c"u" else 0
    elif state.escape:
        state.escape -= 1
    elif byte == c'"':
        state.string_kept = -1
        return not state.skipped
    else:
        state.is_cut |= state.string_kept >= STRING_BYTES and state.kept >= KEPT_BYTES
        state.escape = AFTER_BACKSLASH if byte == c"\\" else 0
    state.string_kept += not state.is_cut
    return not state.is_cut
