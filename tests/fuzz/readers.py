"""Targets for all that reads outside input. Each may be refused with its documented error, and with no other.

An input that starts with `RAW` is the bytes to read. Any other is a list of choices that edits a sound document, which
gets past the syntax far more often.
"""

import contextlib
import gzip
import itertools
import json
import math
import re
import tempfile
import warnings
from pathlib import Path

import msgspec
import numpy as np

from radixlib import ConfigError, EventError, EventIndex, NoWorkerError, Router, TraceError
from radixlib.events import BlockStored
from radixlib.gateway import AnswerWatcher, DoneScanner, prompt_of
from radixlib.integrations.kv_events import decode_batch, encode_batch
from tests.fuzz import documents
from tests.fuzz.choices import Choices
from tests.fuzz.targets import target
from tests.support import answers
from tests.support.replay.samples import lines, read
from tests.support.routing.fleets import fleet

RAW = b"\0"
EVENT_SAMPLES = sorted((Path(__file__).parents[1] / "integrations" / "samples").rglob("*.msgpack"))


def raw(contents):
    return [RAW + (content.encode() if isinstance(content, str) else content) for content in contents]


def edited(choices, samples, words):
    return choices.edited(choices.choice(samples), words)


def saved_in_every_way(rows):
    text = lines(rows)
    return [text, json.dumps(rows, indent=1), text.encode("utf-16"), gzip.compress(text.encode(), mtime=0)]


@target(raw(content for rows in documents.TRACES for content in saved_in_every_way(rows)))
def traces(data):
    content, options = data[1:], {}
    if not data.startswith(RAW):
        choices = Choices(data)
        rows = edited(choices, documents.TRACES, documents.TRACE_WORDS)
        content = lines(rows) if isinstance(rows, list) and choices.randrange(4) else json.dumps(rows, indent=1)
        options = choices.choice([{}, {}, {"block_size": 16}, {"block_size": 1}, {"time_unit": "ns"}, {"requests": 2}])
    try:
        trace = read(content, **options)
    except TraceError:
        return
    assert trace.times[0] == 0 and np.isfinite(trace.times).all() and (np.diff(trace.times) >= 0).all()
    assert trace.output_lengths.min() >= 0
    for index, length in enumerate(trace.input_lengths):
        assert len(trace.blocks(index)) == length // trace.block_size


def serve_a_little(router):
    """A configuration that was accepted must work."""
    for worker in router.workers[:2]:
        router.report_load(worker.url, tokens=5, kv_usage=0.5)
        with contextlib.suppress(NoWorkerError):
            for prompt in "Once upon a time, " * 20, range(300), range(200), []:
                with router.route(prompt, model=worker.model, routing_key="key") as route:
                    route.first_token()
                    router.explain(prompt, model=worker.model)
            router.route([1], model=worker.model).fail()
    router.check()
    assert router.stats().load == 0


@target(raw([documents.TOML, documents.TOML.encode("utf-16"), *map(json.dumps, documents.CONFIGS[-3:])]))
def config(data):
    with tempfile.NamedTemporaryFile() as file:
        file.write(data[1:])
        file.flush()
        source = file.name
        if not data.startswith(RAW):
            source = edited(Choices(data), documents.CONFIGS, documents.CONFIG_WORDS)
            source = source if isinstance(source, dict) else {"policy": source}
        try:
            router = Router.from_config(source, clock=float)
        except ConfigError:
            return
    serve_a_little(router)


@target(raw(documents.LAUNCH_LINES))
def flags(data):
    args = data[1:].decode(errors="surrogateescape")
    if not data.startswith(RAW):
        words = edited(Choices(data), [line.split() for line in documents.LAUNCH_LINES], documents.FLAG_WORDS)
        args = list(map(str, words)) if isinstance(words, list) else str(words)
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            router = Router.from_args(args, seed=0, clock=float)
    except ConfigError:
        return
    serve_a_little(router)


@target(raw([*map(msgspec.msgpack.encode, documents.BATCHES), *map(Path.read_bytes, EVENT_SAMPLES)]))
def events(data):
    payload = data[1:]
    if not data.startswith(RAW):
        try:
            payload = msgspec.msgpack.encode(edited(Choices(data), documents.BATCHES, documents.EVENT_WORDS))
        except (OverflowError, UnicodeEncodeError):  # msgpack cannot say it
            return
    try:
        decoded = decode_batch(payload).events
    except EventError:
        return
    index, router = EventIndex(count_copies=len(data) % 2 == 1), fleet("kv_cost", urls="ab")
    for worker, batch in ("a", decoded), ("b", decoded[::-1]), ("b", decode_batch(encode_batch(decoded)).events):
        index.apply(worker, batch)
        index.check()
        router.apply_events(worker, batch)
    for event in decoded:
        if isinstance(event, BlockStored):
            held = index.match(event.token_ids, event.namespace, tier=event.tier)
            assert all(0 < length <= len(event.token_ids) for length in held.values())
            router.route(event.token_ids, namespace=event.namespace).release()
    router.check()
    index.remove_worker("a")
    index.remove_worker("b")
    index.check()
    assert index.stats()["blocks"] == index.stats()["nodes"] == 0


@target(raw(map(json.dumps, documents.BODIES)))
def prompt(data):
    try:
        body = (
            json.loads(data[1:])
            if data.startswith(RAW)
            else edited(Choices(data), documents.BODIES, documents.BODY_WORDS)
        )
    except (ValueError, RecursionError):
        return
    try:
        found = prompt_of(body)
    except (TypeError, ValueError):
        return
    assert isinstance(found, str) or all(type(token) is int and 0 <= token < 2**32 for token in found)
    if isinstance(body.get("messages"), list):
        assert found.startswith(prompt_of(body | {"messages": body["messages"][:-1]}))


def end_of(stream):
    """How many bytes it takes to see the whole end line, with its line break."""
    seen = 0
    for line in re.split(rb"[\r\n]", stream)[:-1]:
        seen += len(line) + 1
        if line in (b"data: [DONE]", b"data:[DONE]"):
            return seen
    return math.inf


@target([b"\5\1\15\16\0\7\100\2" + stream for stream in (b"data: {}\n\ndata: [DONE]\n\n", b"data:[DONE]\r")])
def scanner(data):
    """The first eight bytes are the sizes of the chunks, which repeat."""
    sizes, stream = itertools.cycle([*data[:8], 1]), data[8:]
    scanning, fed, end = DoneScanner(), 0, end_of(stream)
    while fed < len(stream):
        chunk = stream[fed : fed + next(sizes)]
        fed += len(chunk)
        # An array ends with its last byte, unlike bytes, so the sanitizer sees a read just past it.
        assert scanning.feed(np.frombuffer(chunk, np.uint8).copy() if fed % 2 else chunk) == (fed >= end)


def watched(chunks):
    watching = AnswerWatcher()
    for chunk in chunks:
        watching.feed(chunk)
    watching.close()
    words = watching.id, watching.stop_reason, watching.error
    counts = watching.prompt_tokens, watching.cached_tokens, watching.output_tokens
    assert all(word is None or type(word) is str for word in words)
    assert all(count is None or (type(count) is int and count >= 0) for count in counts)
    return watching.started, watching.done, words, counts


@target(raw([*(stream.bytes() for stream in answers.STREAMS.values()), *map(json.dumps, answers.WHOLE.values())]))
def watcher(data):
    """Nothing raises, and the findings are the same however the bytes are cut."""
    body = data[1:]
    if not data.startswith(RAW):
        changed = edited(Choices(data), documents.ANSWERS, documents.ANSWER_WORDS)
        changed = changed if isinstance(changed, list) else [changed]
        body = "".join(f"data: {json.dumps(event)}\n\n" for event in changed).encode()
    whole = watched([body])
    for size in 1, 2 + len(body) % 61:
        assert watched(body[start : start + size] for start in range(0, len(body), size)) == whole
