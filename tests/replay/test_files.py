import gzip
import io
import json
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from radixlib import TraceError
from radixlib.replay import limits, read_trace
from tests.support.replay.samples import MOONCAKE, contents, lines, read, row

CLEAN = lines(MOONCAKE)


def with_values(convert):
    return lines(
        {name: list(map(convert, value)) if name == "hash_ids" else convert(value) for name, value in item.items()}
        for item in MOONCAKE
    )


def with_ids(convert):
    return lines(item | {"hash_ids": list(map(convert, item["hash_ids"]))} for item in MOONCAKE)


SAME_AS_CLEAN = {
    "byte-order mark": "\ufeff" + CLEAN,
    "files joined with their marks": "".join("\ufeff" + line for line in CLEAN.splitlines(keepends=True)),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "blank lines": "\n \n" + CLEAN.replace("\n", "\n\t\n"),
    "no last newline": CLEAN.rstrip(),
    "commas after the rows": CLEAN.replace("\n", ",\n"),
    "comments": f"// exported today\n{CLEAN}# the end\n",
    "an empty array among others": f"[]\n{json.dumps(MOONCAKE)}\n",
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16 without a mark": CLEAN.encode("utf-16-be"),
    "a legacy code page": CLEAN.replace("{", '{"note": "café", ').encode("cp1252"),
    "gzip": gzip.compress(CLEAN.encode()),
    "gzip of UTF-16": gzip.compress(CLEAN.encode("utf-16")),
    "numbers as strings": with_values(str),
    "numbers as floats": with_values(float),
    "hexadecimal ids": with_ids(lambda number: f"{number}e9999"),
    "negative ids": with_ids(lambda number: -number),
    "ids of 128 bits": with_ids(lambda number: number << 100),
    "extra fields": lines(item | {"prompt": "x", "chat_id": 1, "more": {"a": [1]}} for item in MOONCAKE),
    "rows out of order": lines(MOONCAKE[index] for index in (1, 0, 3, 2)),
    "an array": json.dumps(MOONCAKE),
    "an indented array": json.dumps(MOONCAKE, indent=2),
    "an array of one row a line": "[\n" + ",\n".join(map(json.dumps, MOONCAKE)) + "\n]\n",
    "indented rows": "\n".join(json.dumps(item, indent=2) for item in MOONCAKE),
}


@pytest.mark.parametrize("variant", SAME_AS_CLEAN)
def test_however_it_was_saved_it_reads_like_a_clean_file(variant):
    assert contents(read(SAME_AS_CLEAN[variant])) == contents(read(CLEAN))


def test_several_files_are_one_trace(tmp_path):
    (tmp_path / "a.jsonl").write_text(lines(MOONCAKE[:2]))
    (tmp_path / "b.JSONL.gz").write_bytes(gzip.compress(lines(MOONCAKE[2:]).encode()))
    assert contents(read_trace(tmp_path)) == contents(read_trace(sorted(tmp_path.iterdir()))) == contents(read(CLEAN))
    (tmp_path / "c.jsonl").write_text(lines([row(0, 1, [1, 2, 3])]))
    with pytest.raises(TraceError, match=r"c\.jsonl, line 1"):
        read_trace(tmp_path)


def test_the_callers_stream_stays_open():
    stream = io.BytesIO(CLEAN.encode())
    assert len(read_trace(stream)) == 4
    assert not stream.closed


def zipped():
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr("trace.jsonl", CLEAN)
    return stream.getvalue()


UNREADABLE = {
    "there are no requests": "\n\n",
    "line 4: the JSON is cut short": CLEAN[:-3],
    "line 1: the JSON is cut short": CLEAN.replace("}", "", 1),
    "line 1: not valid JSON at column 1, near 'timestamp,input": "timestamp,input_length\n0,5\n",
    "line 5: not valid JSON at column 1, near 'oops'": CLEAN + "oops\n",
    "line 4: not valid JSON": json.dumps(MOONCAKE, indent=1).replace("1100", "11oo"),
    "line 12: 'input_length' must be": json.dumps(MOONCAKE, indent=1).replace("1600", "-1"),
    "line 41: the JSON is cut short": json.dumps(MOONCAKE, indent=1).removesuffix("\n]") + "\n\n",
    "gzip data is damaged or cut short": gzip.compress(CLEAN.encode())[:-12],
    "line 1: this is not text; of compressed files, only gzip": zipped(),
    "cannot be decoded": CLEAN.encode("utf-16")[:-1],
    "line 1: the JSON is nested deeper than the limit of 100": "[" * 101 + "]" * 101,
    "line 5: the JSON is nested deeper than the limit of 100": CLEAN + "[" * 1_000_000,
    "line 5: a number has too many digits": CLEAN + "9" * 5000,
}


@pytest.mark.parametrize("cause", UNREADABLE)
def test_an_unreadable_file_gets_its_cause(cause):
    with pytest.raises(TraceError, match=cause):
        read(UNREADABLE[cause])


def test_a_missing_file_and_an_empty_folder(tmp_path):
    with pytest.raises(TraceError, match=r"absent\.jsonl: No such file"):
        read_trace(tmp_path / "absent.jsonl")
    with pytest.raises(TraceError, match="the folder has no"):
        read_trace(tmp_path)


def test_an_endless_line_is_refused_at_the_limit(monkeypatch):
    class Endless:
        given = 0

        def read(self, size):
            self.given += size
            return b"1" * size

    monkeypatch.setattr(limits, "MAX_LINE", 100_000)
    stream = Endless()
    with pytest.raises(TraceError, match="line 1: the line is longer than the limit of 100,000"):
        read_trace(stream)
    assert stream.given < 300_000


@pytest.mark.parametrize(
    ("limit", "content", "cause"),
    [
        ("MAX_LINE", json.dumps(MOONCAKE, indent=1), "JSON that spans lines is limited to 12 "),
        ("MAX_BLOCKS", CLEAN, "line 4: the trace has more than the limit of 12 blocks"),
        ("MAX_TOKENS", json.dumps("x" * 49), "the prompt has 13 tokens, above the limit of 12"),
    ],
)
def test_limits(monkeypatch, limit, content, cause):
    monkeypatch.setattr(limits, limit, 12)
    with pytest.raises(TraceError, match=cause):
        read(content)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"source": 5}, TypeError),
        ({"source": io.StringIO(CLEAN)}, TypeError),
        ({"source": []}, ValueError),
        ({"source": "x", "block_size": 0}, ValueError),
        ({"source": "x", "block_size": 1.5}, TypeError),
        ({"source": "x", "time_unit": "days"}, ValueError),
    ],
)
def test_wrong_arguments_are_named(arguments, error):
    with pytest.raises(error, match=f"^{list(arguments)[-1]} must"):
        read_trace(**arguments)


NAMES = [*MOONCAKE[0], "requests", "t", "in", "out", "block_size", "prompt", "messages", "content", "body", "usage"]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 600) | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(NAMES), inner, max_size=4),
    max_leaves=6,
)


@settings(max_examples=150)
@given(st.sampled_from([{}, MOONCAKE[0], {"prompt": "a"}]), st.dictionaries(st.sampled_from(NAMES), VALUES, max_size=2))
def test_any_row_gives_a_trace_or_a_trace_error_of_one_line(base, changes):
    try:
        trace = read([base | changes])
    except TraceError as error:
        assert str(error).startswith("stream")
        assert "\n" not in str(error)
    else:
        assert len(trace.tokens(0)) == trace.input_lengths[0]
