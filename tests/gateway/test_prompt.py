import copy
import itertools
from collections import OrderedDict
from types import MappingProxyType

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from radixlib.gateway import prompt_of

TOOL = {"type": "function", "function": {"name": "weather", "parameters": {"required": ["city"], "strict": True}}}


def image(url, **more):
    return {"type": "image_url", "image_url": {"url": url}, **more}


def call(name="weather", arguments='{"city": "Oslo"}'):
    function = {"name": name, "arguments": arguments}
    return {"role": "assistant", "content": None, "tool_calls": [{"id": "1", "type": "function", "function": function}]}


def user(content):
    return {"role": "user", "content": content}


def chat(*messages, **fields):
    return prompt_of({"messages": list(messages), **fields})


CHAT = [
    {"role": "system", "content": "Be brief."},
    user([{"type": "text", "text": "你好 \ud800"}, image("data:image/png;base64,AAAA")]),
    call(),
    {"role": "tool", "tool_call_id": "1", "content": "4 °C"},
    {"role": "assistant", "reasoning_content": "Cold.", "content": ""},
    user("Thanks"),
]
RESPONSES = [
    user([{"type": "input_text", "text": "Look"}, {"type": "input_image", "image_url": "https://example.com/a.png"}]),
    {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hmm"}]},
    {"type": "function_call", "call_id": "1", "name": "weather", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "1", "output": "4 °C"},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Cold"}]},
]


@pytest.mark.parametrize("field, turns", [("messages", CHAT), ("input", RESPONSES)])
@pytest.mark.parametrize("fields", [{}, {"tools": [TOOL], "instructions": "Be kind."}])
def test_each_turn_is_a_prefix_of_the_next(field, turns, fields):
    prompts = [prompt_of({field: turns[:n], **fields}) for n in range(len(turns) + 1)]
    assert prompts[0] == ""
    for shorter, longer in itertools.pairwise(prompts):
        assert longer.startswith(shorter)
        assert len(longer) > len(shorter)


def test_all_that_the_model_reads_is_in_the_prompt():
    prompt = chat(*CHAT, tools=[TOOL])
    for words in ["weather", "required", "system", "Be brief.", "你好 \ud800", "Oslo", "4 °C", "Cold.", "Thanks"]:
        assert words in prompt
    prompt = prompt_of({"input": RESPONSES, "instructions": "Be kind.", "text": {"format": {"type": "text"}}})
    for words in ["Be kind.", "Look", "Hmm", "weather", "4 °C", "Cold"]:
        assert words in prompt


def test_requests_that_the_model_tells_apart_differ():
    prompts = [
        chat(user("ab")),
        chat(user("a"), user("b")),
        chat({"role": "system", "content": "ab"}),
        chat({"role": "user", "name": "ann", "content": "ab"}),
        chat(user("ab"), tools=[TOOL]),
        chat(user("ab"), system="Be kind."),
        chat(call()),
        chat(call(name="time")),
        chat(call(arguments={"city": "Rome"})),
        chat({"role": "assistant", "function_call": {"name": "old", "arguments": "{}"}}),
        chat(user([{"type": "input_audio", "input_audio": {"data": "AAAA"}}])),
        chat(user([{"type": "input_audio", "input_audio": {"data": "AAAB"}}])),
        chat(user([{"type": "tool_use", "name": "weather", "input": {"city": "Oslo"}}])),
        chat(user([{"type": "tool_result", "content": [{"type": "text", "text": "4"}]}])),
    ]
    assert len(set(prompts)) == len(prompts)


def test_spellings_of_one_conversation_agree():
    plain = chat(user("hi"))
    assert chat(user([{"type": "text", "text": "hi", "cache_control": {"type": "ephemeral"}}])) == plain
    assert chat({"content": "hi", "role": "user", "tool_calls": None, "name": None}, temperature=1, tools=[]) == plain
    assert prompt_of(MappingProxyType({"messages": (OrderedDict(user("hi")),)})) == plain
    assert prompt_of({"input": "hi"}) == prompt_of({"input": [user("hi")]}) == plain
    picture = {"type": "image", "source": {"data": "AAAA"}}
    assert chat(user([picture])) == chat(user([{**picture, "cache_control": {"type": "ephemeral"}}]))
    assert chat(user([image("data:,A", uuid="cat")])) == chat(user([image(None, uuid="cat")]))


@pytest.mark.parametrize("size", [1, 7, 8, 31, 32, 33, 64, 257, 100_003])
def test_an_image_counts_by_its_identity_and_not_its_size(size):
    urls = {"A" * at + "B" + "A" * (size - at - 1) for at in (0, size // 2, size - 1)} | {"A" * size, "A" * (size + 1)}
    prompts = {chat(user([{"type": "text", "text": "What is this?"}, image(url)])) for url in urls}
    assert len(prompts) == len(urls)
    assert all("What is this?" in prompt and len(prompt) < 50 for prompt in prompts)


@pytest.mark.parametrize(
    "body, prompt",
    [
        ({"prompt": "Once upon"}, "Once upon"),
        ({"prompt": ["one", "two"]}, "onetwo"),
        ({"prompt": [1, 2, 3]}, [1, 2, 3]),
        ({"prompt": [[1, 2], [3]]}, [1, 2, 3]),
        ({"text": "Once upon", "input_ids": None}, "Once upon"),
        ({"text": None, "input_ids": [4, 5]}, [4, 5]),
        ({"input": ["embed", "these"]}, "embedthese"),
        ({"input": [7, 8]}, [7, 8]),
        ({"prompt": []}, ""),
        ({"model": "m"}, ""),
    ],
)
def test_plain_prompts(body, prompt):
    assert prompt_of(body) == prompt


@pytest.mark.parametrize(
    "body, error, words",
    [
        (None, TypeError, "body"),
        (b"{}", TypeError, "body"),
        ({"messages": "hi"}, TypeError, "messages"),
        ({"messages": ["hi"]}, TypeError, "a message"),
        ({"messages": [{"role": 1}]}, TypeError, "role"),
        ({"messages": [user(5)]}, TypeError, "content"),
        ({"messages": [user([{"text": 5}])]}, TypeError, "text"),
        ({"messages": [user("")], "tools": [object()]}, TypeError, "JSON values"),
        ({"prompt": 5}, TypeError, "prompt must be a str or a list, not 5"),
        ({"prompt": {"text": "hi"}}, TypeError, "prompt"),
        ({"prompt": ["a", 1]}, TypeError, "prompt"),
        ({"input_ids": [1, -1]}, ValueError, r"input_ids\[1\]"),
    ],
)
def test_a_wrong_shape_is_named(body, error, words):
    with pytest.raises(error, match=words):
        prompt_of(body)


def test_a_responses_request_needs_no_input():
    assert prompt_of({"prompt": {"id": "pmpt_1", "variables": {"city": "Oslo"}}}) == ""
    assert prompt_of({"previous_response_id": "resp_1", "text": {"format": {"type": "text"}}}) == ""


def test_limits():
    loop = []
    loop.append(loop)
    result = {"type": "tool_result"}
    result["content"] = [result]
    for body in [{"messages": [user("")], "tools": loop}, {"messages": [user([result])]}]:
        with pytest.raises(ValueError, match="nested deeper than the limit of 128"):
            prompt_of(body)
    with pytest.raises(ValueError, match="longer than the limit"):
        chat(*[user("x" * 2**20)] * 64)


KEYS = st.sampled_from("messages input prompt tools role content type text tool_calls function name output".split())  # noqa: SIM905
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | KEYS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
    max_leaves=12,
)


@settings(max_examples=150)
@given(st.dictionaries(KEYS, JSON, max_size=3))
def test_any_json_gives_a_prompt_or_a_plain_error_and_is_left_alone(fields):
    for body in (fields, {"messages": [fields]}, {"messages": [user([fields])]}):
        before = copy.deepcopy(body)
        try:
            assert isinstance(prompt_of(body), str | list)
        except (TypeError, ValueError) as error:
            assert " must " in str(error)
        assert body == before
