"""The sound documents that the fuzzer starts from, and the further words that their readers know."""

import inspect
import json
from pathlib import Path

from radixlib.replay._reading import fields, request_logs
from radixlib.routing._launch.flags import KNOWN_FLAGS
from radixlib.routing.policy import find_policy
from tests.fuzz.choices import words_in
from tests.support.answers import STREAMS
from tests.support.replay import writers
from tests.support.replay.samples import MOONCAKE, row
from tests.support.routing.fleets import POLICIES

CALL = {"name": "look_up", "arguments": '{"city": "Oslo"}'}
PARTS = [
    {"type": "text", "text": "What is this?"},
    {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}, "uuid": None},
    {"type": "image", "source": {"data": "AAAA"}, "cache_control": {"type": "ephemeral"}},
    {"type": "thinking", "thinking": "A map."},
    {"type": "refusal", "refusal": "No."},
    {"type": "tool_use", "name": "look_up", "input": {"city": "Oslo"}},
    {"type": "tool_result", "content": [{"type": "text", "text": "Rain."}]},
]
BODIES = [
    {
        "tools": [{"type": "function", "function": {"name": "look_up", "strict": True}}],
        "system": "Be brief.",
        "messages": [
            {"role": "user", "name": "a", "content": PARTS},
            {"role": "assistant", "reasoning_content": "Hm.", "tool_calls": [{"function": CALL}, {"custom": CALL}]},
            {"role": "assistant", "reasoning": "Hm.", "function_call": CALL},
        ],
    },
    {"instructions": "Be brief.", "input": [{"type": "function_call", **CALL}, {"output": "Rain.", "summary": []}]},
    {"prompt": ["Once upon ", "a time"], "functions": None},
    {"text": "Once upon a time, " * 5},
    {"input_ids": [list(range(20)), [2**32 - 1]]},
]
BODY_WORDS = words_in(BODIES)
BODY_WORDS += ["x-anthropic-billing-header", "data:;base64,", "id", "parts", "images", "query", "items", "documents"]
BODY_WORDS += ["item_reference", "image_generation_call", "redacted_thinking", "encrypted_content", "input_schema"]

ANSWERS = [
    [json.loads(line[5:]) for line in stream.bytes(1).splitlines() if line.startswith(b"data: {")]
    for stream in STREAMS.values()
]
ANSWER_WORDS = words_in([ANSWERS, "response.failed", "incomplete_details", "status_code", "[DONE]"])

TURN = {"t": 0.5, "in": 130, "out": 9, "hash_ids": [1, 2]}
TRACES = [
    MOONCAKE,
    [row(0.1, 20, [1, 2]) | {"chat_id": 1, "parent_chat_id": -1}, row(2, 32, ["1", "f3"]) | {"chat_id": 2}],
    [
        {
            "block_size": 64,
            "hash_id_scope": "global",
            "requests": [TURN, {"t": 1, "type": "subagent", "requests": [TURN]}],
        }
    ],
    [{"timestamp": "2025-01-01T00:00:00Z", "body": body, "usage": {"completion_tokens": 3}} for body in BODIES],
    [{"ts": 1.7e12, "prompt_token_ids": list(range(40)), "sampling_params": {"max_tokens": 5}, "cache_salt": "s"}],
]
REQUEST_LOG = Path(__file__).parents[1] / "released/request-log-1.jsonl"
TRACES += [*writers.SAMPLES.values(), [*map(json.loads, REQUEST_LOG.read_text("utf-8").splitlines())]]
TRACE_WORDS = words_in([TRACES, *request_logs.TIME_FIELDS, *request_logs.PROMPT_FIELDS, *fields.SESSION_FIELDS])
TRACE_WORDS += ["request", "response", "model", "0001-01-01T00:00+23:59", "9999-12-31T23:59-23:59"]


def spec_with_defaults(name):
    options = inspect.signature(find_policy(name)).parameters
    return {"name": name} | {option: parameter.default for option, parameter in options.items()}


CONFIGS = [{"policy": spec_with_defaults(name), "workers": ["a", {"url": "b@1", "capacity": 99}]} for name in POLICIES]
CONFIGS += [
    {
        "prefill_policy": "cache_aware",
        "models": {"m": {"decode_policy": "power_of_two"}},
        "seed": 1,
        "chars_per_token": 3.5,
        "report_ttl": 5,
        "count_event_copies": True,
        "circuit_breaker": {"failure_threshold": 1, "success_threshold": 1, "trials": 1, "timeout": 0.5},
        "workers": [
            {"url": "p", "role": "prefill", "bootstrap_port": 9000, "metadata": {"zone": 1}, "model": "m"},
            {"url": "d", "role": "decode", "model": "m"},
        ],
    }
]
CONFIG_WORDS = words_in(CONFIGS)
TOML = """policy = { name = "cache_aware", cache_threshold = 0.5 }
[models.small]
policy = "bucket"
[[workers]]
url = "http://a:8000"
capacity = 3_000_000
metadata = { since = 2025-01-01T00:00:00Z }
"""

LAUNCH_LINES = [
    "python -m sglang_router.launch_router --policy cache_aware --cache-threshold=0.5 --worker-urls a b --port 1",
    "--pd-disaggregation --prefill p 9000 --decode d --prefill-policy bucket --bucket-adjust-interval-secs 5",
    "--policy prefix_hash --sticky-sessions --max-idle-secs 9 --cb-failure-threshold 2 --load-monitor-interval 1",
    "cd a && X=1 smg launch --chars-per-token 3 --worker-urls 'a b' c > log 2>&1 | tee log # done",
    "--select_p_d_node_strategy cache_aware --disable-circuit-breaker --worker-urls a",
]
FLAG_WORDS = [*POLICIES, *(f"--{flag}" for flag in sorted(KNOWN_FLAGS))]

STORED = {"type": "BlockStored", "block_hashes": [1, 2], "parent_block_hash": None, "token_ids": [1, 2, 3, 4]}
STORED |= {"block_size": 2, "medium": "GPU"}
BATCHES = [
    [
        1.5,
        [
            STORED,
            STORED | {"block_hashes": [3, b"4" * 32], "parent_block_hash": 1, "medium": "CPU", "locality": "LOCAL"},
            STORED | {"block_hashes": [5, 6], "lora_name": "sql", "extra_keys": [["sql", "salt"], [["image", 1]]]},
            STORED | {"block_hashes": [7, 8], "group_idx": 1, "kv_cache_spec_kind": "full_attention", "lora_id": 1},
            STORED | {"block_hashes": [9, 10], "radixlib_namespace": ["a", [1]], "cache_salt": "s", "ownership": None},
            {"type": "BlockRemoved", "block_hashes": [1], "medium": "GPU"},
            STORED,
        ],
        0,
    ],
    [
        1.5,
        [
            ["BlockStored", [1, 2], None, [[1, 2], [2, 3]], 1, None, "GPU", "sql", [None, None], 0, "mla_attention"],
            ["BlockStored", [3], 2, [70_000], 1, None],
            ["BlockRemoved", [2, 3], "GPU", 0],
            ["AllBlocksCleared"],
        ],
    ],
]
EVENT_WORDS = words_in([BATCHES, "request_cache_salt", "REMOTE", "STORAGE", "EXTERNAL", "sliding_window"])
