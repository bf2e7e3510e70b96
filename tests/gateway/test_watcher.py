import inspect
import json
import tracemalloc

import pytest

from radixlib.gateway import AnswerWatcher
from tests.support.answers import DONE, LAST, STREAMS, USAGE, WHOLE, choice, data, generated, named, response


def watch(*chunks):
    watcher = AnswerWatcher()
    for chunk in chunks:
        watcher.feed(chunk.encode() if isinstance(chunk, str) else chunk)
    return watcher


def findings(watcher):
    counts = watcher.prompt_tokens, watcher.cached_tokens, watcher.output_tokens
    return watcher.started, watcher.done, watcher.id, watcher.stop_reason, watcher.error, counts


def expected(dialect):
    return True, True, "a1", STREAMS[dialect].stop_reason, None, (100, 64, 3)


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize("dialect", STREAMS)
def test_the_first_token_and_the_end_are_seen_at_their_last_byte(dialect, line_end):
    stream = STREAMS[dialect]
    body = stream.bytes().replace(b"\n", line_end)
    first_token = len("".join([*stream.opening, stream.token]).encode().replace(b"\n", line_end))
    watcher = AnswerWatcher()
    for fed in range(1, len(body) + 1):
        assert watcher.feed(body[fed - 1 : fed]) == watcher.done == (fed == len(body))
        assert watcher.started == (fed >= first_token)
    assert findings(watcher) == expected(dialect)


@pytest.mark.parametrize("dialect", STREAMS)
def test_no_chunk_border_matters(dialect):
    body = STREAMS[dialect].bytes(tokens=2)
    for border in range(len(body)):
        assert findings(watch(body[:border], memoryview(body)[border:])) == expected(dialect)


@pytest.mark.parametrize("dialect", STREAMS)
def test_nothing_between_the_first_token_and_the_last_events_is_parsed(dialect):
    short, long = (watch(STREAMS[dialect].bytes(tokens)) for tokens in (1, 500))
    assert long.done and long._parsed == short._parsed


def test_usage_in_every_event_is_not_parsed_either():
    token = data(choice(delta={"content": "a"}) | {"usage": USAGE})
    watcher = watch(token * 50)
    assert (watcher._parsed, watcher.cached_tokens) == (1, 64)


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("dialect", WHOLE)
def test_a_whole_answer(dialect, indent):
    body = "\n " + json.dumps(WHOLE[dialect], indent=indent)
    watcher, cut = watch(*body), watch(body[:-1])
    assert watcher.close() and findings(watcher) == expected(dialect)
    assert not cut.close() and not cut.started


@pytest.mark.parametrize(
    "event",
    [
        data(choice(delta={"reasoning_content": "Hm"})),
        data(choice(delta={"reasoning": "Hm"})),
        data(choice(delta={"content": None, "tool_calls": [{"function": {"name": "f"}}]})),
        data(choice(token_ids=[5])),
        data(generated("")),
        named("response.reasoning_text.delta", delta="Hm"),
        named("response.output_item.added", item={"type": "function_call", "name": "f"}),
        named("content_block_start", content_block={"type": "tool_use", "name": "f", "input": {}}),
        named("content_block_delta", delta={"type": "thinking_delta", "thinking": "Hm"}),
        '\ufeffdata:{"choices":\ndata: [{"text": "a"}]}\n\n',
    ],
)
def test_every_kind_of_token_counts(event):
    assert watch(event).started


def test_the_id_of_a_response_is_known_before_its_first_token():
    watcher = watch(STREAMS["responses"].opening[0])
    assert findings(watcher) == (False, False, "a1", None, None, (None, None, None))
    assert repr(watcher) == "<AnswerWatcher waiting: id='a1', stop_reason=None>"


@pytest.mark.parametrize("opening", ["", STREAMS["chat"].token])
@pytest.mark.parametrize(
    "event, ends, stop_reason, error",
    [
        (data({"error": {"message": "No room", "code": 500}}), False, None, "No room"),
        (data({"object": "error", "message": "No room"}), False, None, "No room"),
        (named("error", error={"type": "api_error", "message": "No room"}), True, None, "No room"),
        (named("error", message="No room"), False, None, "No room"),
        (named("response.failed", response=response("failed", error={"message": "No"})), True, "failed", "No"),
        (
            named("response.incomplete", response=response("incomplete", incomplete_details={"reason": "too_long"})),
            True,
            "too_long",
            None,
        ),
        (data(generated("", {"type": "abort", "message": "Full", "status_code": 503})), False, "abort", "Full"),
    ],
)
def test_bad_ends(opening, event, ends, stop_reason, error):
    watcher = watch(opening, event)
    assert (watcher.done, watcher.stop_reason, watcher.error) == (ends, stop_reason, error)


def test_generated_text_ends_nothing():
    words = ["[DONE]", "data: [DONE]\n\n", "message_stop", "error", "response"]
    watcher = watch(*(data(choice(delta={"content": word})) for word in words))
    assert findings(watcher)[:5] == (True, False, "a1", None, None)


def test_closing_reads_a_last_event_that_has_no_blank_line():
    body = STREAMS["chat"].bytes()
    assert watch(body.rstrip()).close()
    assert not watch(body.removesuffix(DONE.encode())).close()


def test_what_follows_the_end_is_ignored():
    assert watch(DONE + data({"error": "late"})).error is None


def test_an_event_beyond_the_limit_is_passed_over():
    watcher = watch('data: {"error": "', *[b"x" * 2**20] * 65, '"}\n\n', *LAST)
    assert (watcher.done, watcher.error, watcher.cached_tokens) == (True, None, 64)


@pytest.mark.parametrize("dialect", WHOLE)
def test_a_long_whole_answer_is_read_in_little_memory(dialect):
    bulk = {"text": '\\"é😀' * 10**5, "logprobs": [{"token": '"],{', "top": [[-0.5, 7]] * 20}] * 10**4}
    answer = WHOLE[dialect]
    body = json.dumps([bulk | answer[0], *answer] if isinstance(answer, list) else bulk | answer).encode()
    tracemalloc.start()
    watcher = watch()
    for start in range(0, len(body), 4099):
        watcher.feed(body[start : start + 4099])
    is_done, (_, peak) = watcher.close(), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert is_done and findings(watcher) == expected(dialect)
    assert peak < 300_000 < len(body) / 5


def test_a_long_event_is_not_parsed_in_full_either():
    event = data(choice(delta={"content": "a"}) | {"prompt_logprobs": [{"7": {"rank": 1}}] * 10**5, "usage": USAGE})
    tracemalloc.start()
    watcher, (_, peak) = watch(event), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert watcher.started and watcher.cached_tokens == 64 and peak < 8 * len(event)


def test_misuse_is_named():
    with pytest.raises(TypeError, match="chunk must be bytes, not str"):
        AnswerWatcher().feed("data")
    assert str(inspect.signature(AnswerWatcher)) == "()"
