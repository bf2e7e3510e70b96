"""Targets for what `radixlib serve` reads from a worker's socket."""

import contextlib
import json

from radixlib.gateway import AnswerWatcher
from radixlib.serve._http.answers import AnswerParser, BadAnswerError
from radixlib.serve._http.passage import passable_length
from tests.fuzz import documents
from tests.fuzz.choices import Choices
from tests.fuzz.targets import target
from tests.support.answers import STREAMS, choice, data
from tests.support.serve.mocks import http_chunk

HEAD = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
TOKEN, STOP = data(choice(delta={"content": "a"})).encode(), data(choice(finish_reason="stop")).encode()
CHUNKED = [
    b"".join(http_chunk(event + line_end * 2) for event in stream.bytes(3).split(b"\n\n")[:-1])
    for stream in STREAMS.values()
    for line_end in (b"\n", b"\r\n")
]


def parsed(*reads):
    answer = AnswerParser()
    with contextlib.suppress(BadAnswerError):
        for read in reads:
            answer.feed(read)
    return answer


@target([http_chunk(TOKEN) * 2 + chunks for chunks in CHUNKED])
def relay(read):
    """What the relay passes on is whole chunks to llhttp, and the watcher would have learnt nothing from it."""
    for has_stop_reason in False, True:
        passed = read[: passable_length(read, has_stop_reason)]
        answer, watcher = parsed(HEAD + http_chunk(TOKEN), passed or http_chunk(TOKEN)), AnswerWatcher()
        assert answer.is_between_chunks and not answer.is_whole
        watcher.feed(TOKEN + STOP * has_stop_reason)
        watcher.feed(b"".join(answer.pieces))
        watcher.close()
        assert (watcher._parsed, watcher.done) == (1 + has_stop_reason, False)


@target(
    [chunks + ending for chunks in CHUNKED[:4] for ending in (b"", b"0\r\n\r\n", b"0\r\nA: b\r\n\r\n", b"1;a=b\r\n")]
)
def chunk_borders(body):
    """Wherever the parser says that it is between chunks, one more chunk reads as itself."""
    size = 1 + len(body) % 23
    reads = [HEAD, *(body[start : start + size] for start in range(0, len(body), size))]
    answer = AnswerParser()
    with contextlib.suppress(BadAnswerError):
        for read in reads:
            answer.feed(read)
            if answer.is_between_chunks:
                answer.pieces.clear()
                try:
                    answer.feed(http_chunk(TOKEN))
                except BadAnswerError:
                    raise AssertionError("it was inside a chunk") from None
                assert answer.pieces == [TOKEN] and answer.is_between_chunks


@target()
def long_answers(choices):
    """Whatever an answer has in the part that is left out, the fields after it are read."""
    bulk = Choices(choices).value(documents.ANSWER_WORDS, depth=5)
    answer = {
        "id": "a" * 2**14,
        "text": "\\é" * 400 + json.dumps(bulk),
        "bulk": [bulk] * 3,
        "usage": {"input_tokens": 7},
    }
    body, watcher, size = json.dumps(answer).encode(), AnswerWatcher(), 100 + len(choices)
    for start in range(0, len(body), size):
        watcher.feed(body[start : start + size])
    assert watcher.close() and watcher.prompt_tokens == 7
