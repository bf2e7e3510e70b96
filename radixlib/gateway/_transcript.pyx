"""Writes a conversation out as text, much as a chat template would.

Messages and plain text have a few known fields, and engines drop any other. In every other item or block all fields
count but those named here, so the text of a type that is not known yet is never lost.
"""

from collections.abc import Mapping

cimport cython
from cpython.unicode cimport PyUnicode_DATA, PyUnicode_GET_LENGTH, PyUnicode_KIND
from libc.stdint cimport uint64_t

from radixlib._core.arguments cimport brief
from radixlib._core.ids cimport MAX_LENGTH
from radixlib._core.kernels cimport digest_blocks, mix


cdef int MAX_NESTING = 128

# ASCII's separators stand in for a chat template's special tokens. They keep ASCII text at one byte a character.
cdef str END_OF_TURN = "\x1e"
cdef str END_OF_FIELD = "\x1f"

# Claude Code opens its system prompt with this line, which differs in every request. vLLM drops it.
cdef str BILLING_LINE = "x-anthropic-billing-header"


cdef frozenset words(str text):
    return frozenset(text.split())


cdef frozenset CACHE_MARKS = words("cache_control prompt_cache_breakpoint")
# The model does not read these, and clients move or drop them from turn to turn.
cdef frozenset UNREAD = CACHE_MARKS | words(
    "id call_id tool_call_id tool_use_id status signature annotations citations logprobs"
)
cdef frozenset CLIENTS_JSON = words(
    "arguments input parameters input_schema output_schema schema input_examples env headers attributes"
)
cdef frozenset ENCRYPTED = words("encrypted_content encrypted_stdout")
cdef frozenset MEDIA_FIELDS = words(
    "image_url audio_url video_url input_audio file_data image_embeds audio_embeds video_embeds inline_data inlineData"
)
cdef frozenset MEDIA_TYPES = MEDIA_FIELDS | words(
    "image input_image image_pil computer_screenshot audio video input_video input_video_reference file input_file "
    "prompt_embeds base64 blob"
)
cdef frozenset TEXT_TYPES = words("text input_text output_text summary_text reasoning_text")

cdef tuple FUNCTION_FIELDS = ("name", "description", "parameters", "strict", "defer_loading")
cdef frozenset NOTHING = frozenset()
cdef frozenset ITEM_FIELDS = words("type role name arguments input summary output content")
cdef frozenset CALL_FIELDS = words("type name arguments input")
cdef frozenset RESULT_FIELDS = words("type content")
cdef frozenset TEXT_FIELDS = words("type text")


cdef Transcript new_transcript(Py_ssize_t media_chars):
    cdef Transcript transcript = Transcript.__new__(Transcript)
    transcript.media_chars = media_chars
    return transcript


@cython.final
cdef class Transcript:
    """The pieces of a prompt."""

    def __cinit__(self):
        self.pieces = []

    cdef str joined(self):
        return "".join(self.pieces)

    cdef int add(self, object piece) except -1:
        self.length += PyUnicode_GET_LENGTH(piece)
        check_length(self.length)
        self.pieces.append(piece)
        return 0

    cdef int add_text(self, object text, str name) except -1:
        if not isinstance(text, str):
            raise TypeError(f"{name} must be a str, not {brief(text)}")
        return self.add(text)

    cdef int add_tools(self, object tools, int depth) except -1:
        """Engines parse a tool into fixed fields, so their order, null ones and unknown ones never reach the model."""
        if not isinstance(tools, (list, tuple)):
            self.add_item(tools, depth)
            return self.add(END_OF_TURN)
        self.add("[")
        for tool in tools:
            function = tool.get("function") if isinstance(tool, dict) else None
            if isinstance(function, dict):
                self.add("{type: function, function: {")
                for name in FUNCTION_FIELDS:
                    value = function.get(name) or tool.get(name)
                    if value:
                        self.add(name)
                        self.add(": ")
                        self.add_json(value, depth + 3)
                        self.add(", ")
                self.add("}, }")
            else:
                self.add_item(tool, depth + 1)
            self.add(", ")
        self.add("]")
        return self.add(END_OF_TURN)

    cdef int add_turn(self, dict turn) except -1:
        role, kind = turn.get("role"), turn.get("type")
        if role is None and kind is None and "id" in turn and "content" not in turn:
            kind = "item_reference"
        self.add_text(role if role is not None else kind if kind is not None else "user", "a message's role")
        self.add(END_OF_FIELD)
        if kind is None or kind == "message":
            self.add_message(turn)
        elif kind == "item_reference":
            self.add_field(turn.get("id"), 0)
        else:
            self.add_call(turn, 0)
            for name in ("summary", "output", "content"):
                value = turn.get(name)
                if isinstance(value, (str, list, tuple, dict)):
                    self.add_content(value, 0)
            if kind == "image_generation_call":
                self.add_media(turn.get("result"), 0)
                turn = {**turn, "result": None}
            self.add_rest(turn, ITEM_FIELDS, 0)
        return self.add(END_OF_TURN)

    cdef int add_message(self, dict message) except -1:
        role, content = message.get("role"), message.get("content")
        cdef bint is_system = role == "system" or role == "developer"
        if len(message) == 2 and role is not None and content is not None:
            return self.add_content(content, 0, is_system)
        self.add_field(message.get("name"), 0)
        self.add_field(message.get("reasoning_content") or message.get("reasoning") or message.get("thinking"), 0)
        self.add_content(content, 0, is_system)
        self.add_content(message.get("parts"), 0, is_system)
        self.add_field(message.get("refusal"), 0)
        self.add_media(message.get("images"), 0)
        if message.get("tools"):
            self.add_tools(message.get("tools"), 0)
        calls = message.get("tool_calls")
        if calls is not None:
            for item in as_array(calls, "tool_calls"):
                call = as_object(item, "a tool call")
                call = as_object(call.get("function") or call.get("custom") or call, "a tool call")
                self.add_call(call, 0)
                if "name" not in call:
                    self.add_rest(call, CALL_FIELDS, 0)
        calls = message.get("function_call")
        if calls is not None:
            self.add_call(as_object(calls, "function_call"), 0)
        return 0

    cdef int add_call(self, dict call, int depth) except -1:
        self.add_field(call.get("name"), depth)
        self.add_field(call.get("arguments"), depth)
        return self.add_field(call.get("input"), depth)

    cdef int add_field(self, object value, int depth) except -1:
        if value:
            self.add_json(value, depth)
            self.add(END_OF_FIELD)
        return 0

    cdef int add_content(self, object content, int depth, bint is_system=False) except -1:
        if content is None:
            return 0
        if isinstance(content, str):
            return self.add(without_billing_line(content) if is_system else content)
        check_nesting(depth)
        if isinstance(content, dict):
            return self.add_part(as_object(content, "a content part"), depth + 1, is_system)
        for part in as_array(content, "a message's content", "a str or a list"):
            if isinstance(part, str):
                self.add_content(part, depth, is_system)
            else:
                self.add_part(as_object(part, "a content part"), depth + 1, is_system)
        return 0

    cdef int add_part(self, dict part, int depth, bint is_system) except -1:
        kind, text = part.get("type"), part.get("text")
        if not isinstance(kind, str):
            kind = "text"
        if text is not None and (kind in TEXT_TYPES or isinstance(text, str)):
            self.add_text(without_billing_line(text) if is_system else text, "a content part's text")
            return 0 if kind in TEXT_TYPES else self.add_rest(part, TEXT_FIELDS, depth)
        if (kind == "refusal" or kind == "thinking") and kind in part:
            return self.add_field(part.get(kind), depth)
        if kind == "tool_use":
            self.add_call(part, depth)
            return self.add_rest(part, CALL_FIELDS, depth)
        if kind == "tool_result":
            self.add_content(part.get("content"), depth)
            return self.add_rest(part, RESULT_FIELDS, depth)
        return self.add_item(part, depth)

    cdef int add_item(self, object item, int depth) except -1:
        if isinstance(item, str):
            return self.add_media(item, depth) if is_data_url(item) else self.add(item)
        check_nesting(depth)
        if isinstance(item, (list, tuple)):
            self.add("[")
            for member in item:
                self.add_item(member, depth + 1)
                self.add(", ")
            return self.add("]")
        if not isinstance(item, dict):
            return self.add_json(item, depth)
        cdef dict fields = as_object(item, "a value")
        kind = fields.get("type")
        if isinstance(kind, str) and kind in MEDIA_TYPES:
            return self.add_media_part(fields, depth)
        if kind == "redacted_thinking":
            return self.add_digest(fields.get("data"), depth)
        if kind == "custom" and "input_schema" in fields:  # the default type of Anthropic's tools
            fields = {**fields, "type": None}
        self.add("{")
        self.add_rest(fields, NOTHING, depth)
        return self.add("}")

    cdef int add_rest(self, dict item, frozenset taken, int depth) except -1:
        cdef list names = [name for name, value in item.items() if value and name not in taken and name not in UNREAD]
        if len(names) > 1:
            names.sort(key=str)
        for name in names:
            value = item.get(name)
            self.add_json(name, depth + 1)
            self.add(": ")
            if name in CLIENTS_JSON:
                self.add_json(value, depth + 1)
            elif name in ENCRYPTED:
                self.add_digest(value, depth + 1)
            elif name in MEDIA_FIELDS or (name == "source" and isinstance(value, dict) and value.get("type") == "url"):
                self.add_media(value, depth + 1)
            else:
                self.add_item(value, depth + 1)
            self.add(", ")
        return 0

    cdef int add_media_part(self, dict part, int depth) except -1:
        media = part.get("uuid") or part.get(part.get("type"))
        if media is None:
            media = {name: part.get(name) for name in sorted(part, key=str) if name not in CACHE_MARKS}
        if isinstance(media, dict):
            self.add_field(media.get("filename"), depth)
        return self.add_media(media if isinstance(media, (str, dict)) else {"frames": media}, depth)

    cdef int add_media(self, object media, int depth) except -1:
        cdef Py_ssize_t start = self.length
        if isinstance(media, (list, tuple)):
            check_nesting(depth)
            for medium in media:
                self.add_media(medium, depth + 1)
        elif media is not None:
            self.add_digest(media, depth)
            if self.length - start < self.media_chars:
                self.add(END_OF_FIELD * (self.media_chars - (self.length - start)))
        return 0

    cdef int add_digest(self, object value, int depth) except -1:
        """A megabyte of base64 is not a megabyte of prompt, so only its identity goes in."""
        cdef Transcript whole = new_transcript(0)
        cdef uint64_t identity = 0, digest = 0
        whole.add_json(value, depth)
        for piece in whole.pieces:
            if PyUnicode_GET_LENGTH(piece):
                digest_blocks(PyUnicode_DATA(piece), PyUnicode_GET_LENGTH(piece) * PyUnicode_KIND(piece), 1, &digest)
                identity = mix(identity + digest + PyUnicode_GET_LENGTH(piece))
        return self.add(f"{identity:016x}{END_OF_FIELD}")

    cdef int add_json(self, object value, int depth) except -1:
        if isinstance(value, str):
            return self.add(value)
        check_nesting(depth)
        if isinstance(value, dict):
            self.add("{")
            for key, item in as_object(value, "a value").items():
                self.add_json(key, depth + 1)
                self.add(": ")
                self.add_json(item, depth + 1)
                self.add(", ")
            return self.add("}")
        if isinstance(value, (list, tuple)):
            self.add("[")
            for item in value:
                self.add_json(item, depth + 1)
                self.add(", ")
            return self.add("]")
        if value is None or isinstance(value, (int, float)):
            return self.add(repr(value))
        raise TypeError(f"body must hold JSON values only, not {type(value).__name__}")


cdef inline object without_billing_line(object text):
    if isinstance(text, str) and str.startswith(text, BILLING_LINE):
        return str.partition(text, "\n")[2]
    return text


cdef inline bint is_data_url(object text) except -1:
    return str.startswith(text, "data:") and str.find(text, ";base64,", 0, 100) > 0


cdef dict as_object(object value, str name):
    if type(value) is dict:
        return <dict>value
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"{name} must be a JSON object, not {brief(value)}")


cdef list as_array(object value, str name, str expected="a list"):
    if type(value) is list:
        return <list>value
    if isinstance(value, (list, tuple)):
        return list(value)
    raise TypeError(f"{name} must be {expected}, not {brief(value)}")


cdef int check_length(Py_ssize_t length) except -1:
    if length > MAX_LENGTH:
        raise ValueError(f"the prompt is longer than the limit of {MAX_LENGTH:,}")
    return 0


cdef inline int check_nesting(int depth) except -1:
    if depth >= MAX_NESTING:
        raise ValueError(f"body is nested deeper than the limit of {MAX_NESTING}")
    return 0
