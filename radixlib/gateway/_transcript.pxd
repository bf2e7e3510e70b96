cimport cython


@cython.final
cdef class Transcript:
    cdef list pieces  # only referred to, until one join copies each into the result
    cdef Py_ssize_t length
    cdef Py_ssize_t media_chars

    cdef int add(self, object piece) except -1
    cdef int add_text(self, object text, str name) except -1
    cdef int add_tools(self, object tools, int depth) except -1
    # A chat message, or an item of a Responses request.
    cdef int add_turn(self, dict turn) except -1
    cdef int add_message(self, dict message) except -1
    cdef int add_call(self, dict call, int depth) except -1
    cdef int add_field(self, object value, int depth) except -1
    cdef int add_content(self, object content, int depth, bint is_system=*) except -1
    cdef int add_part(self, dict part, int depth, bint is_system) except -1
    # A value in the API's own types, known or not. All its text counts, whatever the order of its fields.
    cdef int add_item(self, object item, int depth) except -1
    cdef int add_rest(self, dict item, frozenset taken, int depth) except -1
    cdef int add_media_part(self, dict part, int depth) except -1
    # One medium, or lists of them.
    cdef int add_media(self, object media, int depth) except -1
    cdef int add_digest(self, object value, int depth) except -1
    # The client's own JSON, at about its length in a chat template and with its keys in their order, as there.
    cdef int add_json(self, object value, int depth) except -1
    cdef str joined(self)


cdef Transcript new_transcript(Py_ssize_t media_chars)
cdef dict as_object(object value, str name)
cdef list as_array(object value, str name, str expected=*)
cdef int check_length(Py_ssize_t length) except -1
