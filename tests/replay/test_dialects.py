"""The logs and workloads of other tools, and what a trace learns from them beyond its blocks."""

import io
import json
import math
import random

import numpy as np
import pytest

from radixlib import TraceError
from radixlib.replay import limits, read_trace
from radixlib.replay.trace import OUTCOMES
from tests.support.replay import writers
from tests.support.replay.samples import MOONCAKE, contents, lines, read, row, shared_blocks
from tests.support.replay.writers import FIRST, SAMPLES


def outcomes(trace):
    return [OUTCOMES[code] for code in trace._outcomes]


@pytest.mark.parametrize("indent", [None, 4])
@pytest.mark.parametrize("writer", [writer.__name__ for writer in writers.WRITERS])
def test_one_chat_reads_the_same_whoever_logged_it(writer, indent):
    trace = read("\n".join(json.dumps(item, indent=indent) for item in SAMPLES[writer]))
    assert contents(trace)[:4] == (16, [0, 7], [320, 400], [18, 5])
    assert 18 <= shared_blocks(trace, 0, 1) <= 20  # of 20: the text after its last whole block cannot be compared
    assert outcomes(trace) == ["tool_call", "end_of_turn"]


def test_tools_beside_the_messages_are_shared():
    tools = [{"type": "function", "function": {"name": "f", "description": "What it does. " * 2000}}]
    rows = [
        {"messages": [{"role": "user", "content": f"{n} " * 99}], "model_parameters": {"tools": tools}} for n in (1, 2)
    ]
    trace = read([item | {"prompt_tokens": 9000} for item in rows])
    assert trace.input_lengths.tolist() == [9000, 9000]
    assert 8850 < 16 * shared_blocks(trace, 0, 1) < 9000


def test_stated_lengths_keep_what_is_shared_and_share_nothing_else():
    rng = random.Random(0)
    texts = ["".join(rng.choice("ab") * 64 for _ in range(rng.randrange(9))) for _ in range(60)]
    stated = [rng.choice([None, rng.randint(1, 4 * len(text) + 1)]) for text in texts]
    trace = read([{"prompt": text + "?", "prompt_tokens": length} for text, length in zip(texts, stated, strict=True)])
    assert all(length in (None, found) for length, found in zip(stated, trace.input_lengths, strict=True))
    for first in range(len(texts)):
        for second in range(first):
            one, other = trace.blocks(first), trace.blocks(second)
            same = one[: len(other)] == other[: len(one)]
            assert same.sum() == shared_blocks(trace, first, second) and (np.diff(same.astype(int)) <= 0).all()
            assert texts[first][:64] == texts[second][:64] or not same.any()


def test_a_log_with_true_lengths_in_another_language_still_hits():
    turns = ["字" * 640 * n + "?" for n in (1, 2, 3)]
    trace = read(
        [{"prompt": text, "usage": {"prompt_tokens": n}} for text, n in zip(turns, (961, 1600, 3000), strict=True)]
    )
    assert (shared_blocks(trace, 0, 1), shared_blocks(trace, 1, 2)) == (60, 100)


def test_a_follow_up_by_response_id_has_its_history():
    first = {"request": {"input": "q" * 640}, "response": {"id": "r1", "usage": {"output_tokens": 30}}}
    second = {"request": {"input": "more", "previous_response_id": "r1"}, "usage": {"input_tokens": 250}}
    trace = read([first, second])
    assert (trace.input_lengths[1], shared_blocks(trace, 0, 1)) == (250, 10)


def test_an_answer_from_litellms_own_cache_reached_no_engine():
    assert len(read([*SAMPLES["litellm"], SAMPLES["litellm"][0] | {"cache_hit": True}])) == 2


def test_sglangs_files_have_a_date_before_each_line_and_each_request_twice(tmp_path):
    events = [
        item | {"event": event} for item in SAMPLES["sglang"] for event in ("request.received", "request.finished")
    ]
    chatter = "[2025-06-01 10:00:00 TP0] Prefill batch, #new-seq: 1\n[2025-06-01 10:00:00] \n"
    (tmp_path / "host_0.log.2025-06-01_10").write_text(
        "".join(f"{chatter}[2025-06-01 10:00:00] {lines([one])}" for one in events)
    )
    trace = read_trace(tmp_path)
    assert (trace.format, contents(trace)) == ("sglang log", contents(read(SAMPLES["sglang"])))


def test_aiperfs_turns_add_up_and_wait_their_delay():
    other = [item | {"session_id": "b"} for item in SAMPLES["aiperf"]]
    trace = read([*SAMPLES["aiperf"], *other, {"session_id": "a", "input_length": 1000, "output_length": 1}])
    assert contents(trace)[1:3] == ([0, 1, 7, 7, 8], [1100, 1100, 1600, 2605, 1600])
    assert [shared_blocks(trace, 2, index) for index in (0, 1, 3, 4)] == [2, 2, 3, 2]
    assert trace._think_times[2:].tolist() == [7, 0, 7] and trace.timed


@pytest.mark.parametrize(
    ("start", "unit"), [(5000, None), (1_750_000_000, None), ("2025-06-01T10:00:00Z", None), (5, "s")]
)
def test_a_delay_is_in_milliseconds_whatever_the_timestamps_are_in(start, unit):
    first, second = SAMPLES["aiperf"]
    assert read([first | {"timestamp": start}, second], time_unit=unit).times.tolist() == [0, 7]


@pytest.mark.parametrize("timing", [{"timestamp": 7000}, {"delay": 7000}])
def test_whole_prompts_of_a_session_are_not_added_up(timing):
    second = {"input_length": 1600, "output_length": 1, "hash_ids": [1, 2, 4, 5]} | timing
    trace = read([item | {"session_id": "a"} for item in (row(0, 1100, [1, 2, 3]), second)])
    assert contents(trace)[1:3] == ([0, 7], [1100, 1600])


@pytest.mark.parametrize(
    "rows",
    [
        SAMPLES["aiperf text"],
        [{"turns": [{"texts": [writers.QUESTION]}, {"texts": [{"contents": [writers.FOLLOW_UP]}], "delay": 7000}]}],
        [
            {"session_id": "a", "timestamp": 1000, "text_input": writers.QUESTION},
            {"session_id": "a", "timestamp": 8000, "text_input": writers.FOLLOW_UP},
        ],
    ],
)
def test_aiperfs_text_adds_up_too(rows):
    trace = read(rows)
    assert (*contents(trace)[1:3], shared_blocks(trace, 0, 1)) == ([0, 7], [100, 100 + 256 + 50], 6)


@pytest.mark.parametrize(
    "turn",
    [{"text": "a" * 400}, {"texts": ["a" * 400]}, {"payload": {"prompt": "a" * 400}}],
)
def test_aiperfs_single_turns_and_whole_bodies_are_sent_as_they_are(turn):
    starts = [{"session_id": "a", "timestamp": 0}, {"session_id": "b", "timestamp": 500}]
    trace = read([item | turn for item in (*starts, {"session_id": "a", "delay": 7000})])
    assert contents(trace)[1:3] == ([0, 0.5, 7], [100, 100, 100])


def test_aiperfs_rows_read_the_same_with_their_null_fields():
    nulls = dict.fromkeys(["timestamp", "delay", "text_input", "messages", "payload", "hash_ids", "output_length"])
    rows = [*SAMPLES["aiperf"], {"session_id": "a", "input_length": 9}]
    assert contents(read([nulls | item for item in rows])) == contents(read(rows))


@pytest.mark.parametrize(
    ("turns", "timing", "lengths"),
    [
        ([[1, 2], [1, 2, 3], [8, 9]], {"delay": 1}, [2, 3, 2]),  # whole prompts, and then a summary
        ([[1, 2], [3, 4], [3, 4]], {"delay": 1}, [2, 4, 6]),  # increments, of which one repeats
        ([[1], [2], [3]], {"delay": 1}, [1, 2, 3]),
        ([[1, 2], [3, 4], [5, 6]], {}, [2, 4, 6]),
        ([[1], [2, 3], [2, 3, 4]], {}, [1, 2, 3]),
    ],
)
def test_one_odd_turn_does_not_change_how_a_session_is_read(turns, timing, lengths):
    rows = [{"session_id": 1, "input_length": 512 * len(ids), "output_length": 0, "hash_ids": ids} for ids in turns]
    assert (read([rows[0], *(item | timing for item in rows[1:])]).input_lengths // 512).tolist() == lengths


def test_aibrixs_older_generators():
    requests = [
        {"prompt": "a" * 40, "Prompt Length": 3, "Output Length": 22},
        {"prompt": "b" * 40, "prompt_length": -1, "output_length": -1},
    ]
    assert contents(read([{"timestamp": 0, "requests": requests}]))[2:4] == ([3, 10], [22, 256])


def test_sharegpts_other_layouts():
    turns = SAMPLES["sharegpt"][0]["conversations"]
    roles = {"human": "user", "gpt": "assistant"}
    for other in (
        {"items": turns},
        {"conversations": [turn | {"from": turn["from"].upper()} for turn in turns]},
        {"conversation": [{"role": roles[one["from"]], "content": [{"text": one["value"]}]} for one in turns]},
    ):
        assert contents(read([other])) == contents(read(SAMPLES["sharegpt"]))
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "x" * 397}}]}
    trace = read([{"conversations": [turns[0], call]}])
    assert (trace.output_lengths[0], outcomes(trace)) == (100, ["tool_call"])


@pytest.mark.parametrize(
    ("logged", "lengths"),
    [
        ({"input": FIRST, "promptTokens": 50, "completionTokens": 7}, [50, 7]),
        ({"messages": FIRST, "response": {"usage": {"inputTokens": 50, "outputTokens": 7}}}, [50, 7]),
        (
            {"contents": [{"parts": ["a"]}], "usageMetadata": {"promptTokenCount": 50, "candidatesTokenCount": 7}},
            [50, 7],
        ),
        ({"prompt": "a" * 40, "prompt_tokens": -1, "response": {"eval_count": 7}}, [10, 7]),
    ],
)
def test_other_names_for_the_stated_lengths(logged, lengths):
    trace = read([logged])
    assert [*trace.input_lengths, *trace.output_lengths] == lengths


def test_aibrix_sends_a_sessions_history_with_each_prompt():
    plain = {"timestamp": 9000, "requests": [{"prompt": FIRST, "prompt_length": None, "output_length": math.nan}] * 2}
    trace = read([*SAMPLES["aibrix"], plain])
    assert (trace.format, *contents(trace)[1:4]) == ("aibrix", [0, 7, 8, 8], [160, 240, 204, 204], [18, 5, 256, 256])
    assert (shared_blocks(trace, 0, 1), shared_blocks(trace, 2, 3)) == (10, 12)


def test_each_answer_of_a_sharegpt_conversation_was_a_request(monkeypatch):
    monkeypatch.setattr(limits, "MAX_LINE", 2000)  # an outer array may be larger than a row
    empty, greeting = {"conversations": []}, {"conversations": [{"from": "gpt", "value": "Hello"}]}
    trace = read(json.dumps([empty, greeting, *SAMPLES["sharegpt"] * 5], indent=2))
    assert (trace.format, len(trace), len(set(trace._sessions))) == ("sharegpt", 10, 5)
    assert (trace.input_lengths[:2].tolist(), trace.output_lengths[:2].tolist()) == ([102, 174], [18, 1])
    assert shared_blocks(trace, 0, 1) == 6


def turn(t, **more):
    return {"t": t, "in": 64, "out": 1, "hash_ids": [1], **more}


def subagent(t, *entries):
    return {"t": t, "type": "subagent", "requests": [turn(one) if np.isscalar(one) else one for one in entries]}


@pytest.mark.parametrize(
    ("subagents", "times"),
    [
        ([subagent(600, 600, 615)], [600, 615]),
        ([subagent(600, 603, 615)], [603, 615]),
        ([subagent(600.4, 600, 615)], [600, 615]),
        ([subagent(10, 0, 15)], [10, 25]),
        ([subagent(10, 7, 15)], [17, 25]),
        ([subagent(0.5, 0, 15)], [0.5, 15.5]),
        ([subagent(2, 5), subagent(50, 0)], [7, 50]),
        ([subagent(10, 10, subagent(20, 20))], [10, 20]),
        ([subagent(10, 0, subagent(20, 0))], [10, 30]),
    ],
)
def test_a_subagents_clock_is_told_from_its_first_request(subagents, times):
    assert read([{"requests": [turn(0), *subagents]}]).times.tolist() == [0, *times]


def test_agent_sessions_give_think_times_and_outcomes():
    trace = read([{"requests": [turn(0, stop="tool_use"), turn(9, stop="end_turn", think_time=4), turn(20, stop="")]}])
    assert outcomes(trace[1:]) == ["end_of_turn", None] and outcomes(trace)[0] == "tool_call"
    assert np.array_equal(trace._think_times, [np.nan, 4, np.nan], equal_nan=True)


def test_reading_stops_after_the_requests_that_were_asked_for():
    class Pipe(io.RawIOBase):
        waiting = lines(MOONCAKE).encode()

        def read(self, size):
            assert self.waiting, "it waits for a row that it does not need"
            given, self.waiting = self.waiting[:size], self.waiting[size:]
            return given

    assert contents(read_trace(Pipe(), requests=4)) == contents(read(MOONCAKE))
    assert len(read(json.dumps(MOONCAKE, indent=1)[:-20], requests=2)) == 2


def test_the_first_requests_of_several_files_are_the_earliest(tmp_path):
    for name, times in {"a": (0, 4, 8), "b": (1, 2, 9), "c": (50,)}.items():
        (tmp_path / f"{name}.jsonl").write_text(lines(row(1000 * time, 1, [1]) for time in times) + '{"timest')
    assert read_trace(tmp_path, requests=3).times.tolist() == [0, 1, 2]


def sglang_with(body):
    return [SAMPLES["sglang"][0] | {"obj": body}]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (
            "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:15:46.68,374,44\n",
            "line 1: this CSV .* lengths only",
        ),
        ('"Timestamp";"Model";"Request tokens";"Response tokens"\n5;"GPT-4";472;18\n', "line 1: .* lengths only"),
        ([{"input_length": 5, "output_length": 1}], "line 1: 'hash_ids' is missing: .* lengths only"),
        ([{"ContextTokens": 5, "GeneratedTokens": 1}], "line 1: the row holds lengths only"),
        (sglang_with({"rid": "r"}), "line 1: .* lengths only.* --log-requests-level 3"),
        (sglang_with({"input_ids": [1] * 1024 + ["..."] + [1] * 1024}), "line 1: .* middle of the prompt"),
        (sglang_with({"text": "a" * 1024 + "..." + "a" * 1024}), "line 1: .* middle of the prompt"),
        ("[2025-06-01 10:00:00] Receive: obj=GenerateReqInput(rid='r')\n", "line 1: .* --log-requests-format json"),
        ([SAMPLES["sglang"][0] | {"event": "request.received"}], "no requests in it: .* 'request.finished'"),
        ([writers.console_span(0, {"gen_ai.usage.input_tokens": 5})], "no span has a model call's messages"),
        ([{"messages": [{"role": "user", "content": "redacted-by-litellm"}]}], "line 1: LiteLLM has redacted"),
        ([{"prompt": "a", "prompt_tokens": 2**21}], "line 1: the prompt is said to have 2,097,152 tokens"),
        ([{"timestamp": 0, "requests": [{"prompt": "a"}, {}]}], "line 1: request 2: it has no prompt"),
        ([{"conversations": [{"text": "a"}]}], "line 1: a turn needs 'from' and 'value'"),
        ([item | {"output_length": 2**26} for item in SAMPLES["aiperf"]], "line 2: the prompt has .* above the limit"),
    ],
)
def test_what_cannot_be_read_rightly_is_refused_with_its_cause(content, cause):
    with pytest.raises(TraceError, match=f"^stream.*{cause}"):
        read(content)
