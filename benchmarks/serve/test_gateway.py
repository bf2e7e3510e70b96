"""Each gateway function beside the obvious plain-Python way. A group of the report is one comparison."""

import hashlib
import json
import uuid

import pytest

from benchmarks.serve.watcher import FINDINGS, PlainWatcher, answer, watch
from radixlib.gateway import AnswerWatcher, DoneScanner, prompt_of, request_id

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": f"tool_{number}",
            "description": "Does one thing, and says what came of it. " * 5,
            "parameters": {"type": "object", "properties": {name: {"type": "string"} for name in "abcd"}},
        },
    }
    for number in range(20)
]
TURNS = [{"role": ("user", "assistant")[turn % 2], "content": f"Turn {turn}. " * 150} for turn in range(40)]
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "iVBORw0K" * 2**17}}
BODIES = {
    "2 turns": {"messages": TURNS[:2]},
    "40 turns": {"messages": TURNS},
    "40 turns, 20 tools": {"messages": TURNS, "tools": TOOLS},
    "1 MB image": {"messages": [{"role": "user", "content": [{"type": "text", "text": "What is this?"}, IMAGE]}]},
}
CHUNK = {"id": "chatcmpl-8f3a", "object": "chat.completion.chunk", "choices": [{"delta": {"content": " word"}}]}
EVENT = f"data: {json.dumps(CHUNK)}\n\n".encode()
HEADERS = {
    "Host": "127.0.0.1:8080",
    "Accept": "application/json",
    "Accept-Encoding": "gzip, deflate",
    "Authorization": "Bearer key",
    "Connection": "keep-alive",
    "Content-Length": "1234",
    "Content-Type": "application/json",
    "User-Agent": "OpenAI/Python",
    **{f"X-Stainless-{name}": "1" for name in ["Lang", "Package-Version", "OS", "Arch", "Runtime", "Retry-Count"]},
}
HOP_BY_HOP = {"connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "host", "content-length"}


def plain_prompt_of(body):
    pieces = [json.dumps(body["tools"])] if body.get("tools") else []
    for message in body["messages"]:
        content = message.get("content") or ""
        if not isinstance(content, str):
            content = "".join(
                part["text"] if "text" in part else hashlib.sha256(part["image_url"]["url"].encode()).hexdigest()
                for part in content
            )
        calls = json.dumps(message["tool_calls"]) if message.get("tool_calls") else ""
        pieces.append(f"{message['role']}: {content}{calls}\n")
    return "".join(pieces)


class PlainScanner:
    def __init__(self):
        self.line, self.done = b"", False

    def feed(self, chunk):
        *lines, self.line = (self.line + chunk).split(b"\n")
        self.done = self.done or b"data: [DONE]" in lines
        return self.done


def plain_request_id(prefix):
    return prefix + uuid.uuid4().hex[:24]


def sides(ours, plain):
    return pytest.mark.parametrize("side", [ours, plain], ids=["radixlib", "plain"])


@sides(prompt_of, plain_prompt_of)
@pytest.mark.parametrize("body", BODIES)
def test_prompt_of(benchmark, body, side):
    benchmark.group = f"prompt_of: {body}"
    assert "user" in benchmark(side, BODIES[body])


@sides(DoneScanner, PlainScanner)
@pytest.mark.parametrize("events_per_chunk", [1, 500])
def test_done_scanner(benchmark, events_per_chunk, side):
    chunks = [EVENT * events_per_chunk] * (1000 // events_per_chunk) + [b"data: [DONE]\n\n"]
    benchmark.group = f"DoneScanner: 1,000 events, {events_per_chunk} to a chunk"
    assert benchmark(lambda: sum(map(side().feed, chunks))) == 1


@sides(AnswerWatcher, PlainWatcher)
@pytest.mark.parametrize("events_per_chunk", [1, 500])
def test_answer_watcher(benchmark, events_per_chunk, side):
    benchmark.group = f"AnswerWatcher: 1,000 events, {events_per_chunk} to a chunk"
    assert benchmark(watch, side, answer(events_per_chunk)) == FINDINGS


@sides(request_id, plain_request_id)
def test_request_id(benchmark, side):
    benchmark.group = "request_id"
    assert len(benchmark(side, "req-")) == 28
