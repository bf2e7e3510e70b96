import json

import pytest

from radixlib import TraceError
from radixlib.replay import read_trace
from tests.support.replay.samples import MOONCAKE, contents, read, row, shared_blocks


def session(*requests, **fields):
    return {"block_size": 4, "hash_id_scope": "local", "requests": list(requests), **fields}


def turn(t, ids):
    return {"t": t, "type": "n", "in": 4 * len(ids) + 1, "out": 3, "hash_ids": ids}


def chat(*texts, **fields):
    roles = ("user", "assistant")
    return {"messages": [{"role": roles[n % 2], "content": text} for n, text in enumerate(texts)], **fields}


def test_mooncake():
    trace = read(MOONCAKE)
    assert trace.format == "mooncake"
    assert contents(trace) == (
        512,
        [0, 1.5, 2, 4],
        [1100, 1600, 512, 1700],
        [5, 7, 9, 2],
        [[0, 1], [0, 1, 3], [5], [0, 1, 3]],
    )


def test_bailian_has_seconds_and_ids_of_content_alone():
    extra = {"chat_id": 1, "parent_chat_id": -1, "type": "text", "turn": 1}
    trace = read([row(time, 48, ids) | extra for time, ids in ((0.5, [1, 2, 3]), (2.0, [9, 2, 3]), (3, [1, 2, 2]))])
    assert (trace.format, trace.block_size, trace.times.tolist()) == ("bailian", 16, [0, 1.5, 2.5])
    assert (shared_blocks(trace, 0, 1), shared_blocks(trace, 0, 2)) == (0, 2)


@pytest.mark.parametrize(("scope", "shared"), [("local", 0), ("global", 2)])
def test_session_ids_are_local_to_their_file(tmp_path, scope, shared):
    for name, time in (("a.json", 0), ("b.json", 1)):
        (tmp_path / name).write_text(json.dumps(session(turn(time, [1, 2]), hash_id_scope=scope)))
    (tmp_path / "LICENSE.txt").write_text("not a trace")
    (tmp_path / "._a.json").write_bytes(b"\0\5\26\7")
    trace = read_trace(tmp_path)
    assert (trace.format, trace.block_size, len(trace)) == ("agent sessions", 4, 2)
    assert shared_blocks(trace, 0, 1) == shared


def test_subagents_start_their_own_clock_and_share_the_files_ids():
    subagent = {"t": 10, "type": "subagent", "requests": [turn(0, [1, 7]), turn(5, [1, 7, 8])]}
    trace = read([session(turn(0, [1, 2]), subagent, turn(12, [1, 2, 3]))])
    assert trace.times.tolist() == [0, 10, 12, 15]
    assert [shared_blocks(trace, 0, other) for other in (1, 2, 3)] == [1, 2, 1]


@pytest.mark.parametrize("ids", [[1], [1, 2]])
def test_the_partial_block_may_have_an_id_or_not(ids):
    assert contents(read([row(0, 6, ids), row(1, 6, ids)], block_size=4))[-1] == [[0], [0]]


def test_block_size_is_told_from_the_lengths_where_only_one_fits():
    assert read([row(0, 200, [1, 2, 3]), row(1, 640, list(range(10)))]).block_size == 64


def test_block_size_that_the_file_cannot_say_is_asked_for():
    rows = [row(0, 1000, list(range(10))), row(1, 2000, list(range(20)))]
    with pytest.raises(TraceError, match=r"line 1: 1000 tokens in blocks of 512 need 1 or 2 .* not 10.*--block-size"):
        read(rows)
    assert read(rows, block_size=100).block_size == 100


def test_the_odd_row_is_blamed_when_the_others_agree_on_a_block_size():
    rows = [row(0, 640, list(range(10)))] * 3 + [row(1, 640, [1, 2])]
    with pytest.raises(TraceError, match="line 4: 640 tokens in blocks of 64 need 10"):
        read(rows)


def test_a_stated_block_size_cannot_be_contradicted():
    with pytest.raises(TraceError, match="'block_size' is 4 here, but 8"):
        read([session(turn(0, [1]))], block_size=8)


@pytest.mark.parametrize(
    ("times", "unit"),
    [
        ((0, 2), "s"),
        ((0, 2_000_000), "us"),
        ((1_700_000_000, 1_700_000_002), None),
        ((1_700_000_000_000, 1_700_000_002_000), None),
        ((1_700_000_000 * 10**9, 1_700_000_002 * 10**9), None),
        (("2025-01-01T10:00:00Z", "2025-01-01 11:00:02+01:00"), None),
    ],
)
def test_time_units(times, unit):
    assert read([row(time, 1, [1]) for time in times], time_unit=unit).times.tolist() == [0, 2]


@pytest.mark.parametrize(
    ("times", "line"),
    [
        ((1_700_000_000, 0, 1_700_000_002), 2),
        ((0, 1_700_000_000_000, 1_700_000_002_000), 1),
        ((1_700_000_000, 1_700_000_001, 1_700_000_002_000), 3),
        (("2025-01-01T10:00:00Z", "0001-01-01T00:00:00Z", "2025-01-01T10:00:01Z"), 2),
    ],
)
def test_a_timestamp_of_another_unit_or_origin_is_blamed(times, line):
    with pytest.raises(TraceError, match=f"line {line}: the timestamp is decades from the others"):
        read([{"timestamp": time, "prompt": "a"} for time in times])


def test_a_chat_log_shares_earlier_turns_within_one_model_and_salt():
    first, more = ("q" * 640,), ("a" * 64, "and then?")
    trace = read([chat(*first), chat(*first, *more), chat(*first, model="b"), chat(*first, cache_salt="x")])
    assert (trace.format, trace.block_size, trace.timed) == ("request log", 16, False)
    assert trace.times.tolist() == [0, 1, 2, 3]
    assert [shared_blocks(trace, 0, other) for other in (1, 2, 3)] == [10, 0, 0]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda ids: ids,
        lambda ids: {"prompt": ids},
        lambda ids: {"prompt": [ids]},
        lambda ids: {"input_ids": ids},
        lambda ids: {"input_ids": [ids]},
        lambda ids: {"request_body": json.dumps({"prompt": ids})},
        lambda ids: {"custom_id": "1", "params": {"prompt": ids}},
        lambda ids: {"token_ids": list(map(str, ids))},
        lambda ids: {"prompt": "ignored", "prompt_token_ids": ids},
        lambda ids: {"custom_id": "1", "body": {"prompt": ids}},
    ],
)
def test_logs_of_token_ids(wrap):
    trace = read([wrap(list(range(10))), wrap([*range(9), 77, 78, 79])], block_size=4)
    assert (trace.input_lengths.tolist(), shared_blocks(trace, 0, 1)) == ([10, 12], 2)


@pytest.mark.parametrize("wrap", [str, lambda text: {"prompt": text}, lambda text: {"text": text}])
def test_text_counts_whole_characters(wrap):
    trace = read([wrap("你好世界" * 3), wrap("你好世界你好世界你好世\ud800!")], block_size=1)
    assert (trace.input_lengths.tolist(), shared_blocks(trace, 0, 1)) == ([3, 4], 2)


@pytest.mark.parametrize("prompts", [["abcdefgh", "abcdXYZ"], [[1, 2], [1, 3]]])
def test_each_prompt_of_a_batch_is_a_request(prompts):
    trace = read([{"prompt": prompts, "usage": {"completion_tokens": 10}}], block_size=1)
    assert contents(trace)[1:4] == ([0, 0], [2, 2], [5, 5])
    assert shared_blocks(trace, 0, 1) == 1


@pytest.mark.parametrize(
    ("fields", "length"),
    [
        ({"usage": {"completion_tokens": 5}, "response": {"text": "hi"}}, 5),
        ({"response": {"status_code": 200, "body": {"usage": {"completion_tokens": 5}}}}, 5),
        ({"response_body": json.dumps({"usage": {"completion_tokens": 5}})}, 5),
        ({"response": {"meta_info": {"completion_tokens": 5}}}, 5),
        ({"response": "{ and so on"}, 99),
        ({"max_tokens": -1}, 256),
        ({"max_tokens": 2**31 - 1}, 256),
    ],
)
def test_where_logs_keep_the_answers_length(fields, length):
    assert read([{"prompt": "a", "max_tokens": 99} | fields]).output_lengths.tolist() == [length]


@pytest.mark.parametrize("name", ["ts", "created", "@timestamp", "start_time", "startTime"])
def test_where_logs_keep_the_time(name):
    trace = read([{name: f"2025-01-01 10:00:0{second},500", "prompt": "a"} for second in (0, 7)])
    assert trace.times.tolist() == [0, 7]


def test_a_responses_request_reads_like_the_same_chat():
    trace = read([chat("q" * 640), {"input": "q" * 640, "prompt": {"id": "p"}, "text": {"verbosity": "low"}}])
    assert shared_blocks(trace, 0, 1) == 10


def test_a_log_gives_the_answers_length_and_the_time_where_it_has_them():
    trace = read(
        [
            {"timestamp": 10, "prompt": "a", "max_tokens": 99, "usage": {"completion_tokens": 5}},
            {"timestamp": 11, "request": {"prompt": "a"}, "response": {"usage": {"output_tokens": 6}}},
            {"timestamp": 12, "prompt": "a", "max_tokens": 7},
            {"timestamp": 13, "text": "a", "sampling_params": {"max_new_tokens": 8}},
            {"timestamp": 14, "prompt": "", "max_tokens": None},
        ]
    )
    assert (trace.times.tolist(), trace.output_lengths.tolist()) == ([0, 1, 2, 3, 4], [5, 6, 7, 8, 256])


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (row(5, -1, [1]), "'input_length' must be a whole number of at least 0, not -1"),
        (row(5, 1.5, [1]), "'input_length' must be a whole number"),
        (row(5, True, [1]), "'input_length' must be a whole number"),
        (row(5, "1,024", [1, 2]), "'input_length' must be a whole number"),
        (row(5, float("inf"), [1]), "'input_length' must be a whole number"),
        (row(5, 2**26 + 1, [1]), "above the limit of 67,108,864"),
        (row(5, 1, [1], None), "'output_length' must be a whole number of at least 0, not null"),
        (row(float("nan"), 1, [1]), "'timestamp' must be a number"),
        (row(-5, 1, [1]), "'timestamp' must be a number"),
        (row(10**400, 1, [1]), "'timestamp' must be a number"),
        (row("soon", 1, [1]), "'timestamp' must be a number or an ISO 8601 date"),
        (row(None, 1, [1]), "'timestamp' must be a number from 0 to 1e+19, not null"),
        ({"input_length": 1, "output_length": 1, "hash_ids": [1]}, "'timestamp' is missing here, but a number in"),
        (row(5, 1, 7), "'hash_ids' must be a list"),
        (row(5, 1, [None]), "'hash_ids' must hold integers or strings, not null"),
        (row(5, 1, [1.5]), "'hash_ids' must hold integers or strings"),
        (row(5, 1, [True]), "'hash_ids' must hold integers or strings"),
        (row(5, 100, [1, 2, 3]), "100 tokens in blocks of 512 need 0 or 1 'hash_ids', not 3"),
        ({"timestamp": 5, "input_length": 1, "output_length": 1}, "'hash_ids' is missing"),
        (17, "must be a JSON object, not 17"),
    ],
)
def test_a_row_that_cannot_be_right_gets_its_file_line_and_cause(tmp_path, bad, cause):
    path = tmp_path / "broken.jsonl"
    path.write_text("\n".join(map(json.dumps, MOONCAKE)) + "\n\n" + json.dumps(bad))
    with pytest.raises(TraceError) as caught:
        read_trace(path)
    assert str(caught.value).startswith(f"{path}, line 6: ")
    assert cause in str(caught.value)


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ({"name": "x"}, r"a row needs 'hash_ids', 'requests' or a prompt .* the fields \['name'\]"),
        ({"prompt": 5}, "'prompt' is not a prompt"),
        ({"prompt": [1, -2]}, "'prompt' must be a whole number"),
        ({"input_ids": [2**32]}, "above the limit"),
        ({"messages": [5]}, "a message must be a JSON object"),
        (MOONCAKE[0], "this one is in the mooncake format"),
    ],
)
def test_a_wrong_row_in_a_log(bad, cause):
    with pytest.raises(TraceError, match=f"line 2: .*{cause}"):
        read([{"prompt": "fine"}, bad])


def test_a_wrong_request_in_a_session_is_numbered():
    with pytest.raises(TraceError, match="line 1: request 2: 'in' is missing"):
        read([session(turn(0, [1]), {"t": 1, "out": 1, "hash_ids": []})])


def test_the_public_traces(traces):
    sizes = {
        "mooncake/conversation_trace.jsonl": 12_031,
        "mooncake/synthetic_trace.jsonl": 3_993,
        "agent-sessions": 461,
    }
    assert {name: len(read_trace(traces / name)) for name in sizes} == sizes
