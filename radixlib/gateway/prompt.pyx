"""The prompt to route on, from a parsed request body."""

from cpython.unicode cimport PyUnicode_GET_LENGTH

from radixlib._core.arguments cimport check_int
from radixlib._core.ids cimport MAX_LENGTH, TOKEN_BITS, Ids
from radixlib.gateway._transcript cimport Transcript, as_array, as_object, check_length, new_transcript


cdef tuple PLAIN_FIELDS = ("prompt", "text", "input_ids", "token_ids", "prompt_token_ids")
cdef tuple MEDIA_BESIDE_TEXT = ("image_data", "audio_data", "video_data", "images")
# Of the routes that score, rerank, embed or fill in, and of TGI, Triton and Vertex. What a batch shares is first.
cdef tuple OTHER_FIELDS = tuple(
    "instruction query queries text_1 data_1 documents items texts text_2 data_2 inputs text_input instances "
    "input_prefix input_suffix content state questions".split()
)


def prompt_of(body, *, media_chars=0):
    """The prompt of a request in any engine's dialect, to pass to `Router.route`.

    A conversation gives text that covers tools, roles, content, tool calls and the identity of images and other media,
    and each turn's text is a prefix of the next one's. A plain prompt, of text or token ids, comes back as it is, and
    a batch as its prompts end to end. A body with no prompt gives "". A field of the wrong shape raises TypeError or
    ValueError.

    Each medium is padded to `media_chars` characters, so that it weighs on a worker as its tokens do. An image of 900
    tokens is 3,600 characters at a router's default `chars_per_token`.
    """
    cdef dict fields = as_object(body, "body")
    cdef Transcript text = new_transcript(check_int(media_chars, "media_chars", 0, MAX_LENGTH))
    turns = fields.get("messages")
    if turns is not None and as_array(turns, "messages"):
        return conversation(fields, turns, text)
    for name in PLAIN_FIELDS:
        prompt = fields.get(name)
        if prompt is not None and not is_responses_option(fields, name, prompt):
            prompt = plain_prompt(prompt, name)
            if prompt:
                return with_surroundings(fields, prompt, text) if isinstance(prompt, str) else prompt
    turns = fields.get("input")
    if isinstance(turns, str):
        return conversation(fields, [{"role": "user", "content": turns}], text)
    if turns is not None and as_array(turns, "input", "a str or a list"):
        if isinstance(first_of(turns), (str, int, list)):
            return plain_prompt(turns, "input")  # embeddings
        return conversation(fields, turns, text)
    turns = fields.get("contents")
    if isinstance(first_of(turns), dict):
        return conversation(fields, turns, text)
    return other_prompt(fields, text)


cdef inline bint is_responses_option(dict fields, str name, object value) except -1:
    """There `text` holds options and `prompt` names a stored template, and `input` may be left out."""
    return isinstance(value, dict) and ("input" in fields or name == "text" or "id" in value)


cdef inline object first_of(object value):
    return next(iter(value), None) if isinstance(value, (list, tuple)) else None  # another thread may empty it


cdef str conversation(dict fields, object turns, Transcript text):
    for name in ("tools", "functions", "documents"):
        value = fields.get(name)
        if value:
            text.add_tools(value, 0)
    template = fields.get("prompt")
    if isinstance(template, dict):
        text.add_content(list(as_object(template.get("variables") or {}, "a prompt's variables").values()), 0)
    for name in ("instructions", "system"):
        value = fields.get(name)
        if value:
            text.add_turn({"role": "system", "content": value})
    value = fields.get("systemInstruction") or fields.get("system_instruction")  # Gemini's
    if value:
        text.add_turn({"role": "system", "parts": value.get("parts") if isinstance(value, dict) else value})
    cdef bint is_batch = isinstance(first_of(first_of(turns)), dict)  # of conversations, as vLLM takes them
    for turn in turns:
        if is_batch:
            for message in as_array(turn, "a conversation"):
                text.add_turn(as_object(message, "a message"))
        else:
            text.add_turn(as_object(turn, "a message"))
    return text.joined()


cdef object plain_prompt(object prompt, str name):
    cdef Transcript text
    cdef list tokens
    if isinstance(prompt, str):
        check_length(PyUnicode_GET_LENGTH(prompt))
        return prompt
    prompt = as_array(prompt, name, "a str or a list")
    if len(prompt) == 0:
        return ""
    first = first_of(prompt)
    if isinstance(first, str):
        text = new_transcript(0)
        for item in prompt:
            text.add_text(item, name)
        return text.joined()
    if isinstance(first, (list, tuple)):
        tokens = []
        for item in prompt:
            check_length(len(tokens) + len(as_array(item, name)))
            tokens.extend(item)
        prompt = tokens
    Ids(name, TOKEN_BITS).read(prompt, False)
    return prompt


cdef object with_surroundings(dict fields, object prompt, Transcript text):
    """Ollama's system prompt, the media that are sent beside a text, and the suffix of a gap to fill."""
    system, suffix = fields.get("system"), fields.get("suffix")
    if isinstance(system, str):
        text.add(system)
    if text.media_chars:
        for name in MEDIA_BESIDE_TEXT:
            text.add_media(fields.get(name), 0)
    text.add(prompt)
    if isinstance(suffix, str):
        text.add(suffix)
    return text.joined()


cdef object other_prompt(dict fields, Transcript text):
    cdef list tokens = []
    for name in OTHER_FIELDS:
        value = fields.get(name)
        if type(first_of(value)) is int or type(first_of(first_of(value))) is int:
            tokens += plain_prompt(value, name)
            check_length(len(tokens))
        elif value is not None:
            for item in value if isinstance(value, (list, tuple)) else (value,):
                text.add_item(item, 0)
    embeddings = fields.get("prompt_embeds")
    if embeddings:
        text.add_media(embeddings, 0)
    return tokens or text.joined()
