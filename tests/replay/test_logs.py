"""The logs that people have: what they hide, repeat or cut."""

import json
from pathlib import Path

import pytest

from radixlib import TraceError
from radixlib.replay._common.turns import turns_of
from tests.support.replay.samples import contents, read

SAMPLE = (Path(__file__).parents[1] / "released/request-log-1.jsonl").read_text("utf-8")


def parents(rows):
    return turns_of(read(rows)).parents.tolist()


def asking(first, length, **fields):
    return {"input_ids": list(range(first, first + length)), **fields}


@pytest.mark.parametrize("name", ["user", "prompt_cache_key"])
def test_a_users_requests_follow_each_other_only_by_their_prefixes(name):
    rows = [asking(0, 40), asking(100, 40), asking(0, 80), asking(100, 80)]
    assert parents([row | {name: user} for row, user in zip(rows, "aaab", strict=True)]) == [-1, -1, 0, -1]


@pytest.mark.parametrize("tokens_per_character", [0, 0.2, 0.25, 0.3, 1])
def test_turns_are_linked_whatever_their_stated_lengths(tokens_per_character):
    lengths = range(300, 3000, 137)
    rows = [{"prompt": "x" * length, "prompt_tokens": round(tokens_per_character * length)} for length in lengths]
    assert parents(rows) == list(range(-1, len(rows) - 1))


def spend_log(content, **fields):
    """A row as LiteLLM's `get_logging_payload` writes it."""
    body = "{}" if content is None else json.dumps({"model": "m", "messages": [{"role": "user", "content": content}]})
    row = {"call_type": "acompletion", "status": "success", "cache_hit": "None", "messages": "{}", "response": "{}"}
    return row | {"proxy_server_request": body, "prompt_tokens": len(content or "four") // 4} | fields


@pytest.mark.parametrize(("sessions", "expected"), [("abc", [-1, -1, 0]), ("aaa", [-1, -1, 0]), ("aab", [-1] * 3)])
def test_litellms_session_is_a_scope_unless_it_was_drawn_for_one_call(sessions, expected):
    texts = "x" * 400, "y" * 400, "x" * 800
    assert parents([spend_log(text, session_id=one) for text, one in zip(texts, sessions, strict=True)]) == expected


@pytest.mark.parametrize(
    ("content", "setting"),
    [(None, "store_prompts_in_spend_logs"), ("a... (litellm_truncated skipped 9 chars. ) ...z", "PROMPT_IN_DB")],
)
def test_what_litellm_has_not_kept_is_refused_with_the_setting(content, setting):
    with pytest.raises(TraceError, match=f"line 2: .*{setting}"):
        read([spend_log("whole"), spend_log(content)])


def test_calls_that_no_engine_served_are_left_out_and_counted():
    rows = [spend_log(None, status="failure"), spend_log("hi", cache_hit="True"), spend_log(None, prompt_tokens=0)]
    trace = read([*rows, spend_log("served"), {"prompt": "hi", "response": {"status_code": 429}}])
    assert (len(trace), list(trace.skipped.values())) == (1, [2, 1, 1])
    with pytest.raises(TraceError, match=r"no requests in it: left out: 1 row\(s\) that failed"):
        read(rows)


@pytest.mark.parametrize(
    "answer",
    [
        {"output": "x" * 40},
        {"response": "x" * 40},
        {"response": json.dumps({"choices": [{"message": {"role": "assistant", "content": "x" * 40}}]})},
        {"response": {"output": [{"type": "message", "content": [{"type": "output_text", "text": "x" * 40}]}]}},
        {"output_ids": [7] * 10},
    ],
)
def test_an_answer_that_is_logged_gives_its_length(answer):
    assert read([{"prompt": "a", "max_tokens": 99} | answer]).output_lengths.tolist() == [10]


MESSAGES = json.dumps([{"role": "user", "parts": [{"type": "text", "content": "Hello. " * 20}]}])


def otlp(name, parent, attributes, **fields):
    pairs = [{"key": key, "value": {"stringValue": value}} for key, value in attributes.items()]
    span = {"traceId": "t", "spanId": name, "parentSpanId": parent, "startTimeUnixNano": str(18 * 10**17 + ord(name))}
    return {"result": {"resourceSpans": [{"scopeSpans": [{"spans": [span | {"attributes": pairs} | fields]}]}]}}


def jaeger(name, parent, attributes, **fields):
    logs = [{"fields": [{"key": key, "type": "string", "value": value} for key, value in attributes.items()]}]
    span = {"traceID": "t", "spanID": name, "startTime": 18 * 10**14, "logs": logs}
    span["references"] = [{"refType": "CHILD_OF", "traceID": "t", "spanID": parent}] if parent else []
    return {"data": [{"spans": [span | {"tags": [{"key": key, "value": value} for key, value in fields.items()]}]}]}


def console(name, parent, attributes):
    span = {"context": {"trace_id": "t", "span_id": name}, "parent_id": parent, "attributes": attributes}
    return span | {"start_time": "2026-01-01T00:00:00Z"}


@pytest.mark.parametrize("export", [otlp, jaeger, console])
@pytest.mark.parametrize("step", [1, -1])
def test_nested_spans_of_one_call_count_once(export, step):
    call = {"gen_ai.input.messages": MESSAGES}
    spans = [
        export("a", None, call),
        export("b", "a", {"http.url": "x"}),
        export("c", "b", call),
        export("d", "", call),
    ]
    trace = read(spans[::step])
    assert (len(trace), trace.skipped) == (2, {"that repeat a span inside them": 1})


def test_spans_that_have_lost_attributes_are_refused():
    numbered = {f"llm.input_messages.{n}.message.{field}": "user" for n in range(64) for field in ("role", "content")}
    assert len(read([otlp("a", "", numbered)])) == 1
    lossy = otlp("a", "", numbered, droppedAttributesCount=3), console("a", None, numbered)
    for span in *lossy, jaeger("a", "", numbered, **{"otel.dropped_attributes_count": 3}):
        with pytest.raises(TraceError, match="OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT"):
            read([span])


def test_a_span_that_failed_is_left_out():
    call = {"gen_ai.input.messages": MESSAGES}
    assert read([otlp("a", "", call, status={"code": 2}), otlp("b", "", call)]).skipped == {"that failed": 1}


def test_llmservingsim_has_requests_and_sessions():
    def turn(length, **fields):
        return {"input_toks": length, "output_toks": 3, "input_tok_ids": list(range(length)), **fields}

    session = {"session_id": "s", "sub_requests": [turn(32, tool_duration_ns=2 * 10**9), turn(48, tool_duration_ns=0)]}
    trace = read([turn(16, arrival_time_ns=0), session | {"arrival_time_ns": 5 * 10**8}])
    assert contents(trace) == (16, [0, 0.5, 2.5], [16, 32, 48], [3] * 3, [[0], [0, 2], [0, 2, 4]])
    assert turns_of(trace).parents.tolist() == [-1, -1, 1]
    with pytest.raises(TraceError, match="lengths only"):
        read([{"arrival_time_ns": 0, "sub_requests": [{"input_toks": 5, "output_toks": 3}]}])


def test_a_request_log_of_format_1_reads_whole():
    trace = read(SAMPLE)
    assert trace.skipped == {"that got no answer": 1, "that have no prompt": 1, "that the server could not write": 2}
    blocks = [[0, 1, 2, 3], [0, 1, 2, 3, 5, 6, 7, 8], [10, 11, 12, 13], [], [], [], [18, 19]]
    assert contents(trace)[2:] == ([133, 265, 133, 9, 9, 9, 70], [3, 3, 0, 0, 0, 3, 3], blocks)
    assert (turns_of(trace).parents.tolist()[:3], len(set(trace._tenants))) == ([-1, 0, -1], 2)


def test_a_request_log_reads_wherever_its_last_line_is_cut_and_with_the_servers_other_output():
    *whole, last = SAMPLE.splitlines(keepends=True)
    start = "Serving on http://127.0.0.1:30000 with 1 worker(s)\n2026-01-01 00:00:00,000 INFO a message\n"
    for end in range(1, len(last) - 1):
        cut = read(start + "".join(whole) + last[:end])
        assert (len(cut), cut.skipped["that were cut short"]) == (len(read(SAMPLE)) - 1, 1)
        assert contents(read("".join(whole) + last[:end] + "\n" + last)) == contents(read(SAMPLE))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('_log":1', '_log":2', "upgrade"),
        ('"blocks":"', '"blocks":"!', "base64"),
        ('"status":', '"status"', "not valid"),
    ],
)
def test_a_request_log_that_is_damaged_or_newer_is_refused(old, new, cause):
    with pytest.raises(TraceError, match=f"line 1: .*{cause}"):
        read(SAMPLE.replace(old, new))
