"""`AnswerWatcher` beside parsing each event in Python."""

import json
from functools import partial
from statistics import median

from benchmarks.harness.measure import machine, time_batches
from benchmarks.harness.report import LiveTable, figure
from radixlib.gateway import AnswerWatcher

CHOICE = {"index": 0, "delta": {"content": " word"}, "logprobs": None, "finish_reason": None, "token_ids": None}
HEAD = {"id": "chatcmpl-8f3a", "object": "chat.completion.chunk", "created": 1_750_000_000, "model": "llama-3.1-70b"}
TOKEN, STOP, USAGE = (
    f"data: {json.dumps(HEAD | fields, separators=(',', ':'))}\n\n".encode()
    for fields in (
        {"choices": [CHOICE]},
        {"choices": [CHOICE | {"finish_reason": "stop"}]},
        {"choices": [], "usage": {"prompt_tokens": 100, "prompt_tokens_details": {"cached_tokens": 64}}},
    )
)
FINDINGS = (1, True, "stop", 64)
ROUNDS = 21


class PlainWatcher:
    """Parses each event, and knows the chat dialect alone."""

    def __init__(self):
        self.rest, self.started, self.done = b"", False, False
        self.id = self.stop_reason = self.cached_tokens = None

    def feed(self, chunk):
        *events, self.rest = (self.rest + chunk).split(b"\n\n")
        for event in events:
            if event == b"data: [DONE]":
                self.done = True
            elif event.startswith(b"data: "):
                self.read(json.loads(event[6:]))
        return self.done

    def read(self, event):
        self.id = event["id"]
        for choice in event["choices"]:
            self.started = self.started or bool(choice["delta"].get("content"))
            self.stop_reason = choice["finish_reason"] or self.stop_reason
        if event.get("usage"):
            self.cached_tokens = event["usage"]["prompt_tokens_details"]["cached_tokens"]


def answer(events_per_chunk):
    return [TOKEN * events_per_chunk] * (1000 // events_per_chunk) + [STOP, USAGE, b"data: [DONE]\n\n"]


def watch(side, chunks):
    watcher = side()
    return sum(map(watcher.feed, chunks)), watcher.started, watcher.stop_reason, watcher.cached_tokens


def main():
    table = LiveTable(["Events in a chunk", "`AnswerWatcher` (µs)", "`json.loads` on each event (µs)", "Ratio"])
    for events_per_chunk in 1, 500:
        calls = [partial(watch, side, answer(events_per_chunk)) for side in (AnswerWatcher, PlainWatcher)]
        assert all(call() == FINDINGS for call in calls)
        rounds = [[time_batches(call, batches=1, calls=5)[0] for call in calls] for _ in range(ROUNDS)]
        ours, plain = map(median, zip(*rounds, strict=True))
        table.add(
            [str(events_per_chunk), figure(ours), figure(plain), f"{figure(plain / ours)}\N{MULTIPLICATION SIGN}"]
        )
    table.save("watcher", f"Medians of {ROUNDS} interleaved rounds of `make bench-watcher`, on {machine()}.")


if __name__ == "__main__":
    main()
