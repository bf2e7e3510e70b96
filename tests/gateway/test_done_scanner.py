import copy
import random
import re

import numpy as np
import pytest

from radixlib.gateway import DoneScanner

EVENT = b'data: {"choices": [{"delta": {"content": "No"}}]}\n\n'


@pytest.mark.parametrize("line", [b"data: [DONE]\n", b"data:[DONE]\n", b"data: [DONE]\r"])
@pytest.mark.parametrize("before", [b"", EVENT, b"data: 1\r\r"])
def test_the_end_line_is_found_wherever_the_chunks_are_cut(before, line):
    stream = before + line
    for first in range(len(stream)):
        for second in range(first, len(stream)):
            scanner = DoneScanner()
            chunks = [stream[:first], stream[first:second], stream[second:], b"", EVENT]
            assert [scanner.feed(chunk) for chunk in chunks] == [False, False, True, True, True]


@pytest.mark.parametrize(
    "stream",
    [
        b'data: {"content": "data: [DONE]"}\n\n',
        b'data: {"content": "\\ndata: [DONE]\\n"}\n\n',
        b"data: data: [DONE]\n\n",
        b": data: [DONE]\n",
        b"data: [DONE] soon\n",
        b"data: [DONE]",
        b"event: [DONE]\n",
    ],
)
def test_the_same_words_elsewhere_are_no_end(stream):
    for cut in range(len(stream)):
        scanner = DoneScanner()
        assert not scanner.feed(stream[:cut])
        assert not scanner.feed(stream[cut:])


def test_agrees_with_a_search_of_the_whole_stream():
    rng = random.Random(0)
    pieces = [b"data:", b"data: ", b"[DONE]", b"[DONE]\n", b"\n", b"\r", b" ", b"N", b"x" * 40]
    ends = 0
    for _ in range(1500):
        stream = b"".join(rng.choices(pieces, k=12))
        scanner, seen = DoneScanner(), 0
        while seen < len(stream):
            size = rng.choice([1, 2, 5, 13, 14, 15, 60])
            done = scanner.feed(stream[seen : seen + size])
            seen += size
            assert done == bool(re.search(rb"(^|[\r\n])data: ?\[DONE\][\r\n]", stream[:seen]))
        ends += done
    assert 50 < ends < 1450


def test_any_buffer_will_do_but_text_will_not():
    line = b"data: [DONE]\n"
    strided = np.repeat(np.frombuffer(line, np.uint8), 2)[::2]
    assert all(DoneScanner().feed(chunk) for chunk in [bytearray(line), memoryview(line), strided])
    assert DoneScanner.__new__(DoneScanner).feed(line)
    for chunk in ["data: [DONE]\n", None]:
        with pytest.raises(TypeError, match="chunk must be bytes"):
            DoneScanner().feed(chunk)
    with pytest.raises(TypeError, match="pickle"):
        copy.copy(DoneScanner())
