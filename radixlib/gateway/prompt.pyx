"""The prompt to route on, from a parsed request body."""

from collections.abc import Mapping

cimport cython
from cpython.unicode cimport PyUnicode_DATA, PyUnicode_GET_LENGTH, PyUnicode_KIND
from libc.stdint cimport uint64_t

from radixlib._core.arguments cimport brief
from radixlib._core.ids cimport MAX_LENGTH, TOKEN_BITS, Ids
from radixlib._core.kernels cimport digest_blocks, mix


cdef int MAX_NESTING = 128

# ASCII's separators stand in for a chat template's special tokens. They keep ASCII text at one byte a character.
cdef str END_OF_TURN = "\x1e"
cdef str END_OF_FIELD = "\x1f"


def prompt_of(body):
    """The prompt of a chat, completions, responses or generate request, to pass to `Router.route`.

    A conversation gives text that covers tools, roles, content, tool calls and the identity of images and other media,
    and each turn's text is a prefix of the next one's. A plain prompt, of text or token ids, comes back as it is, and
    a batch as its prompts end to end. A body with no prompt gives "". A field of the wrong shape raises TypeError or
    ValueError.
    """
    cdef dict fields = as_object(body, "body")
    cdef Text text
    turns = fields.get("messages")
    if turns is None:
        for name in ("prompt", "text", "input_ids"):
            prompt = fields.get(name)
            if prompt is not None and not is_responses_option(fields, name, prompt):
                return plain_prompt(prompt, name)
        turns = fields.get("input")
        if turns is None:
            return ""
        if isinstance(turns, str):
            turns = [{"role": "user", "content": turns}]
        elif len(as_array(turns, "input", "a str or a list")) and isinstance(next(iter(turns), None), (str, int, list)):
            return plain_prompt(turns, "input")  # embeddings
    if len(as_array(turns, "messages")) == 0:
        return ""

    text = Text()
    tools = fields.get("tools") or fields.get("functions")
    if tools:
        text.add_value(tools, 0)
        text.add(END_OF_TURN)
    instructions = fields.get("instructions") or fields.get("system")
    if instructions:
        text.add_turn({"role": "system", "content": instructions})
    for turn in turns:
        text.add_turn(as_object(turn, "a message"))
    return "".join(text.pieces)


cdef inline bint is_responses_option(dict fields, str name, object value) except -1:
    """There `text` holds options and `prompt` names a stored template, and `input` may be left out."""
    return isinstance(value, dict) and ("input" in fields or name == "text" or "id" in value)


cdef object plain_prompt(object prompt, str name):
    cdef Text text
    cdef list tokens
    if isinstance(prompt, str):
        check_length(PyUnicode_GET_LENGTH(prompt))
        return prompt
    prompt = as_array(prompt, name, "a str or a list")
    if len(prompt) == 0:
        return ""
    first = next(iter(prompt), None)  # another thread may have emptied it
    if isinstance(first, str):
        text = Text()
        for item in prompt:
            text.add_text(item, name)
        return "".join(text.pieces)
    if isinstance(first, (list, tuple)):
        tokens = []
        for item in prompt:
            check_length(len(tokens) + len(as_array(item, name)))
            tokens.extend(item)
        prompt = tokens
    Ids(name, TOKEN_BITS).read(prompt, False)
    return prompt


@cython.final
@cython.internal
cdef class Text:
    """The pieces of a prompt. They are only referred to, until one join copies each into the result."""

    cdef list pieces
    cdef Py_ssize_t length

    def __cinit__(self):
        self.pieces = []

    cdef inline int add(self, object piece) except -1:
        self.length += PyUnicode_GET_LENGTH(piece)
        check_length(self.length)
        self.pieces.append(piece)
        return 0

    cdef int add_text(self, object text, str name) except -1:
        if not isinstance(text, str):
            raise TypeError(f"{name} must be a str, not {brief(text)}")
        return self.add(text)

    cdef int add_turn(self, dict turn) except -1:
        """A chat message, or an item of a responses request. Ids and statuses are left out: clients drop them."""
        role = turn.get("role")
        self.add_text(role if role is not None else turn.get("type", "user"), "a message's role")
        self.add(END_OF_FIELD)
        content = turn.get("content")
        if len(turn) == 2 and role is not None and type(content) is str:
            self.add(content)
            return self.add(END_OF_TURN)
        if role is None:
            self.add_call(turn, 0)
            self.add_content(turn.get("summary"), 0)
            self.add_content(turn.get("output"), 0)
        else:
            self.add_field(turn.get("name"), 0)
            self.add_field(turn.get("reasoning_content") or turn.get("reasoning"), 0)
        self.add_content(content, 0)
        calls = turn.get("tool_calls")
        if calls is not None:
            for item in as_array(calls, "tool_calls"):
                call = as_object(item, "a tool call")
                self.add_call(as_object(call.get("function") or call.get("custom") or call, "a tool call"), 0)
        calls = turn.get("function_call")
        if calls is not None:
            self.add_call(as_object(calls, "function_call"), 0)
        return self.add(END_OF_TURN)

    cdef int add_call(self, dict call, int depth) except -1:
        self.add_field(call.get("name"), depth)
        return self.add_field(call.get("arguments") or call.get("input"), depth)

    cdef int add_field(self, object value, int depth) except -1:
        if value:
            self.add_value(value, depth)
            self.add(END_OF_FIELD)
        return 0

    cdef int add_content(self, object content, int depth) except -1:
        if content is None:
            return 0
        if isinstance(content, str):
            return self.add(content)
        check_nesting(depth)
        if isinstance(content, dict):
            return self.add_part(as_object(content, "a content part"), depth + 1)
        for part in as_array(content, "a message's content", "a str or a list"):
            if isinstance(part, str):
                self.add(part)
            else:
                self.add_part(as_object(part, "a content part"), depth + 1)
        return 0

    cdef int add_part(self, dict part, int depth) except -1:
        kind = part.get("type")
        text = part.get("text")
        if text is not None:
            return self.add_text(text, "a content part's text")
        if kind == "refusal" or kind == "thinking":
            return self.add_field(part.get(kind), depth)
        if kind == "tool_use":
            return self.add_call(part, depth)
        if kind == "tool_result":
            return self.add_content(part.get("content"), depth)
        media = part.get("uuid") or (part.get(kind) if isinstance(kind, str) else None)
        if media is None:  # clients move their `cache_control` marks from turn to turn
            media = {key: value for key, value in part.items() if key != "cache_control"}
        return self.add_digest(media, depth)

    cdef int add_digest(self, object media, int depth) except -1:
        """A megabyte of base64 is not a megabyte of prompt, so only its identity goes in."""
        cdef Text whole = Text()
        cdef uint64_t identity = 0, digest = 0
        whole.add_value(media, depth)
        for piece in whole.pieces:
            if PyUnicode_GET_LENGTH(piece):
                digest_blocks(PyUnicode_DATA(piece), PyUnicode_GET_LENGTH(piece) * PyUnicode_KIND(piece), 1, &digest)
                identity = mix(identity + digest + PyUnicode_GET_LENGTH(piece))
        return self.add(f"{identity:016x}{END_OF_FIELD}")

    cdef int add_value(self, object value, int depth) except -1:
        """Any JSON value, at about its length in a chat template and with its keys in their order, as there."""
        if isinstance(value, str):
            return self.add(value)
        check_nesting(depth)
        if isinstance(value, dict):
            self.add("{")
            for key, item in as_object(value, "a value").items():
                self.add_value(key, depth + 1)
                self.add(": ")
                self.add_value(item, depth + 1)
                self.add(", ")
            return self.add("}")
        if isinstance(value, (list, tuple)):
            self.add("[")
            for item in value:
                self.add_value(item, depth + 1)
                self.add(", ")
            return self.add("]")
        if value is None or isinstance(value, (int, float)):
            return self.add(repr(value))
        raise TypeError(f"body must hold JSON values only, not {type(value).__name__}")


cdef inline dict as_object(object value, str name):
    if type(value) is dict:
        return <dict>value
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"{name} must be a JSON object, not {brief(value)}")


cdef inline list as_array(object value, str name, str expected="a list"):
    if type(value) is list:
        return <list>value
    if isinstance(value, (list, tuple)):
        return list(value)
    raise TypeError(f"{name} must be {expected}, not {brief(value)}")


cdef inline int check_length(Py_ssize_t length) except -1:
    if length > MAX_LENGTH:
        raise ValueError(f"the prompt is longer than the limit of {MAX_LENGTH:,}")
    return 0


cdef inline int check_nesting(int depth) except -1:
    if depth >= MAX_NESTING:
        raise ValueError(f"body is nested deeper than the limit of {MAX_NESTING}")
    return 0
