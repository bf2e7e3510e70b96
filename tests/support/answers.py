"""An answer in each dialect, laid out as vLLM and SGLang write it: 100 prompt tokens, 64 of them cached."""

import json
from typing import NamedTuple

# What the watcher looks for, as generated text.
TRICKY = '"finish_reason": "stop", "usage": {}, "response": {"error": 1}\n\ndata: {"type": "message_stop"} é'


class Stream(NamedTuple):
    opening: list  # the events before the first token
    token: str
    closing: list
    stop_reason: str

    def bytes(self, tokens=3):
        return "".join([*self.opening, *[self.token] * tokens, *self.closing]).encode()


def data(value):
    return f"data: {json.dumps(value, separators=(',', ':'), ensure_ascii=False)}\n\n"


def named(kind, **fields):
    return f"event: {kind}\ndata: {json.dumps({**fields, 'type': kind})}\n\n"


def choice(finish_reason=None, **fields):
    choices = [{"index": 0, **fields, "logprobs": None, "finish_reason": finish_reason, "stop_reason": None}]
    return {"id": "a1", "object": "chat.completion.chunk", "model": "m", "choices": choices, "usage": None}


def response(status, **fields):
    return {"id": "a1", "object": "response", "status": status, "error": None, "output": [], "usage": None, **fields}


def generated(text, finish_reason=None):
    counts = {"prompt_tokens": 100, "completion_tokens": 3, "cached_tokens": 64}
    return {"text": text, "output_ids": [7], "meta_info": {"id": "a1", "finish_reason": finish_reason, **counts}}


DONE = "data: [DONE]\n\n"
USAGE = {"prompt_tokens": 100, "completion_tokens": 3, "prompt_tokens_details": {"cached_tokens": 64}}
LAST = [data({"id": "a1", "choices": [], "usage": USAGE}), DONE]
RESPONSE = response(
    "completed",
    output=[{"type": "message", "id": "msg_1", "content": [{"type": "output_text", "text": TRICKY}]}],
    usage={"input_tokens": 100, "output_tokens": 3, "input_tokens_details": {"cached_tokens": 64}},
)
SPLIT_USAGE = {"input_tokens": 30, "cache_creation_input_tokens": 6, "cache_read_input_tokens": 64, "output_tokens": 3}
MESSAGE = {"id": "a1", "type": "message", "role": "assistant", "content": [], "stop_reason": None}

STREAMS = {
    "chat": Stream(
        [": keep-alive\n\n", data(choice(delta={"role": "assistant", "content": "", "tool_calls": []}))],
        data(choice(delta={"content": TRICKY})),
        [data(choice("tool_calls", delta={})), *LAST],
        "tool_calls",
    ),
    "completions": Stream(
        [data(choice(text=""))], data(choice(text=TRICKY)), [data(choice("length", text="")), *LAST], "length"
    ),
    "responses": Stream(
        [
            named("response.created", response=response("in_progress")),
            named("response.output_item.added", item={"id": "msg_1", "type": "message", "content": []}),
            named("response.content_part.added", part={"type": "output_text", "text": ""}),
        ],
        named("response.output_text.delta", item_id="msg_1", delta=TRICKY),
        [named("response.output_text.done", text=TRICKY), named("response.completed", response=RESPONSE)],
        "completed",
    ),
    "anthropic": Stream(
        [
            named("message_start", message=MESSAGE | {"usage": {"input_tokens": 100, "output_tokens": 0}}),
            named("ping"),
            named("content_block_start", index=0, content_block={"type": "text", "text": ""}),
        ],
        named("content_block_delta", index=0, delta={"type": "text_delta", "text": TRICKY}),
        [
            named("content_block_stop", index=0),
            named("message_delta", delta={"stop_reason": "end_turn"}, usage=SPLIT_USAGE),
            named("message_stop"),
        ],
        "end_turn",
    ),
    "sglang": Stream([], data(generated(TRICKY)), [data(generated("", {"type": "stop", "matched": 2})), DONE], "stop"),
}

CALL = {"type": "tool_use", "id": "call_1", "name": "f", "input": {"id": "b", "usage": {"cached_tokens": 1}}}
WHOLE = {
    "chat": choice("tool_calls", message={"content": None, "tool_calls": [{"id": "call_1"}]}) | {"usage": USAGE},
    "completions": choice("length", text=TRICKY) | {"usage": USAGE},
    "responses": RESPONSE,
    "anthropic": MESSAGE | {"content": [CALL], "stop_reason": "end_turn", "usage": SPLIT_USAGE},
    "sglang": [generated(TRICKY, {"type": "stop"})],
}
