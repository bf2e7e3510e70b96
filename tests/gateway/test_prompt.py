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


@pytest.mark.parametrize(
    "body",
    [
        lambda line: {"system": [{"type": "text", "text": line}, {"type": "text", "text": "Be brief."}]},
        lambda line: {"system": f"{line}\nBe brief."},
        lambda line: {"instructions": f"{line}\nBe brief."},
        lambda line: {"messages": [{"role": "system", "content": f"{line}\nBe brief."}, user("hi")]},
        lambda line: {"messages": [{"role": "system", "content": [line, "Be brief."], "name": None}, user("hi")]},
    ],
)
def test_the_billing_line_of_a_system_prompt_is_dropped(body):
    line = "x-anthropic-billing-header: cc_version=9.9; cch=1fdf3;"
    assert prompt_of({"messages": [user("hi")]} | body(line)) == chat(user("hi"), system="Be brief.")
    assert line in chat(user(line))


def test_a_tool_counts_as_engines_parse_it():
    def with_tool(tool):
        return chat(user("hi"), tools=[tool])

    schema, mark = {"type": "object", "properties": {"id": {}, "status": {}}}, {"cache_control": {"type": "ephemeral"}}
    usual = with_tool({"type": "function", "function": {"name": "f", "parameters": schema}})
    assert with_tool({"function": {"parameters": schema, "strict": None, "x-own": 1, "name": "f"}} | mark) == usual
    for field, kind in ("input_schema", {}), ("parameters", {"type": "function"}):
        flat = with_tool(kind | {"name": "f", field: schema})
        assert with_tool({field: schema, "description": None, "name": "f", "type": "custom"} | kind | mark) == flat
        assert (
            with_tool(kind | {"name": "f", field: {"type": "object", "properties": {"status": {}, "id": {}}}}) != flat
        )
    assert with_tool({"function": {"name": "f", "parameters": dict(reversed(schema.items()))}}) != usual


def test_the_text_of_a_type_that_is_not_known_yet_counts():
    new = {"type": "hologram", "id": "1", "scene": {"lines": ["First words", {"said": "Last words"}]}}
    for prompt in (
        prompt_of({"input": [new]}),
        chat(user([new])),
        chat(user([{"type": "tool_result", "content": [new]}])),
    ):
        assert "First words" in prompt and "Last words" in prompt
    assert prompt_of({"input": [new]}) == prompt_of({"input": [dict(reversed(new.items())) | {"id": "2"}]})


def test_an_item_reference_counts_by_its_id_with_or_without_a_type():
    spellings = [{"type": "item_reference", "id": "a"}, {"type": None, "id": "a"}, {"id": "a"}]
    assert len({prompt_of({"input": [item]}) for item in spellings}) == 1
    assert len({prompt_of({"input": [item]}) for item in [*spellings, {"id": "b"}]}) == 2


@pytest.mark.parametrize(
    "body",
    [
        lambda url: {"messages": [user([image(url)])]},
        lambda url: {"messages": [user([{"type": "input_audio", "input_audio": {"data": url}}])]},
        lambda url: {"messages": [user([{"type": "document", "source": {"type": "base64", "data": url}}])]},
        lambda url: {"messages": [user([{"type": "document", "source": {"type": "url", "url": url}}])]},
        lambda url: {"messages": [user([{"type": "new", "picture": f"data:image/png;base64,{url}"}])]},
        lambda url: {"messages": [user("") | {"images": [url]}]},
        lambda url: {"input": [{"type": "image_generation_call", "result": url}]},
        lambda url: {"input": [{"type": "computer_call_output", "output": {"image_url": url}}]},
        lambda url: {"text": "<image>", "image_data": [url]},
    ],
)
def test_media_can_be_given_their_weight(body):
    first, again, other = (prompt_of(body(letter * 10_000), media_chars=3600) for letter in "AAB")
    assert first == again and 3600 <= len(first) < 3700
    assert first[:100] != other[:100]
    assert len(prompt_of(body("A" * 10_000))) < 100


def test_a_wrong_weight_is_named():
    with pytest.raises(ValueError, match="media_chars"):
        prompt_of({}, media_chars=-1)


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
        ({"token_ids": [4, 5], "sampling_params": {}}, [4, 5]),
        ({"prompt": "", "prompt_token_ids": [4, 5]}, [4, 5]),
        ({"inputs": "Once upon", "parameters": {}}, "Once upon"),
        ({"text_input": "Once upon"}, "Once upon"),
        ({"documents": ["one", "two"], "query": "Which? "}, "Which? onetwo"),
        ({"text_1": "Which? ", "text_2": ["one"]}, "Which? one"),
        ({"query": [1, 2], "items": [[3], [4]]}, [1, 2, 3, 4]),
        ({"content": "Once upon"}, "Once upon"),
        ({"prompt": "def f(", "suffix": "): pass"}, "def f(): pass"),
        ({"text": "Look", "image_data": ["a.png"]}, "Look"),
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


def test_a_batch_of_conversations_counts_end_to_end():
    assert prompt_of({"messages": [CHAT, [user("hi")]]}) == prompt_of({"messages": [*CHAT, user("hi")]})


@pytest.mark.parametrize("name", ["systemInstruction", "system_instruction"])
def test_geminis_system_prompt_comes_first(name):
    body = {"contents": [{"role": "user", "parts": [{"text": "hi"}]}], name: {"parts": [{"text": "Be kind."}]}}
    assert prompt_of(body) == prompt_of({"system": "Be kind.", "messages": [user("hi")]})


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
