"""From files, folders and streams to JSON values, however they were compressed, encoded or laid out."""

import codecs
import gzip
import io
import json
import os
import re
import sys
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, TypeAlias

from radixlib import TraceError
from radixlib.replay import limits

Source: TypeAlias = str | os.PathLike[str] | IO[bytes]

_SUFFIXES = (".json", ".jsonl", ".ndjson")
_OTHER_CONTAINERS = {b"PK\x03\x04": "zip", b"\x28\xb5\x2f\xfd": "zstd", b"\xfd7zX": "xz", b"BZh": "bzip2"}
_PADDING = " \t\n\ufeff\x1a"  # files that were joined have byte-order marks in the middle
_REMARKS = ("#", "//", "```")  # a line that starts with one is a comment, or the fence of a pasted sample
_SPACE = re.compile(f"(?:[{_PADDING}]+|(?:{'|'.join(_REMARKS)}).*)*+")
_TOO_DEEP = f"the JSON is nested deeper than the limit of {limits.MAX_NESTING}"
_DECODER = json.JSONDecoder()


def trace_error(name: str, line: int, cause: object) -> TraceError:
    return TraceError(f"{name}, line {line}: {cause}")


def name_of(source: Source) -> str:
    if isinstance(source, str | os.PathLike):
        return "standard input" if source == "-" else os.fspath(source)
    if isinstance(source, io.TextIOBase) or not hasattr(source, "read"):
        raise TypeError(f"source must be a path, a binary file or a list of them, not {source!r}")
    return str(getattr(source, "name", "stream"))


def files_of(sources: Sequence[Source]) -> Iterator[Source]:
    """The sources, with each folder replaced by the JSON files in it."""
    for source in sources:
        if not isinstance(source, str | os.PathLike) or source == "-" or not os.path.isdir(source):
            yield source
            continue
        with _blaming(name_of(source)):
            files = sorted(path for path in Path(source).iterdir() if _is_trace_file(path))
        if not files:
            raise TraceError(f"{name_of(source)}: the folder has no {', '.join(_SUFFIXES)} files, plain or gzipped")
        yield from files


def _is_trace_file(path: Path) -> bool:
    return not path.name.startswith(".") and path.name.lower().removesuffix(".gz").endswith(_SUFFIXES)


def json_values(source: Source) -> Iterator[tuple[int, Any]]:
    """Each JSON value with its line number. An array of objects counts as those objects."""
    name = name_of(source)
    with _blaming(name), ExitStack() as stack:
        if source == "-":
            stream: IO[bytes] = sys.stdin.buffer
        elif isinstance(source, str | os.PathLike):
            stream = stack.enter_context(open(source, "rb"))
        else:
            stream = source
        for line, value in _parse(name, _as_text(name, stream)):
            if isinstance(value, list) and value and isinstance(value[0], dict) and "role" not in value[0]:
                yield from ((line, item) for item in value)
            else:
                yield line, value


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise TraceError(f"{name}: the gzip data is damaged or cut short ({error})") from error
    except UnicodeError as error:
        raise TraceError(f"{name}: the text cannot be decoded ({error})") from error
    except OSError as error:
        raise TraceError(f"{name}: {error.strerror or error}") from error


class _Sniffed(io.RawIOBase):
    """A stream whose first bytes can be looked at, even on a pipe. Closing it leaves the caller's stream open."""

    def __init__(self, stream: IO[bytes] | gzip.GzipFile) -> None:
        self._stream = stream
        self.head = b""
        while len(self.head) < 4 and (more := stream.read(4 - len(self.head))):
            self.head += more

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self.head[: len(buffer)] or self._stream.read(len(buffer))
        self.head = self.head[len(data) :]
        buffer[: len(data)] = data
        return len(data)


def _as_text(name: str, stream: IO[bytes]) -> IO[str]:
    raw = _Sniffed(stream)
    if raw.head.startswith(b"\x1f\x8b"):
        raw = _Sniffed(gzip.GzipFile(fileobj=io.BufferedReader(raw)))
    for magic, container in _OTHER_CONTAINERS.items():
        if raw.head.startswith(magic):
            raise TraceError(f"{name}: this is a {container} file; unpack it first (only gzip is read directly)")
    encoding = codecs.lookup(json.detect_encoding(raw.head)).name
    # Bytes of a legacy code page stay distinct and one character each, which is all that matching needs.
    errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
    return io.TextIOWrapper(io.BufferedReader(raw, 2**16), encoding, errors)


def _parse(name: str, text: IO[str]) -> Iterator[tuple[int, Any]]:
    number, first = 0, True
    while line := text.readline(limits.MAX_LINE + 1):
        number += 1
        if len(line) > limits.MAX_LINE and not line.endswith("\n"):
            raise trace_error(name, number, f"the line is longer than the limit of {limits.MAX_LINE:,} characters")
        if not (content := line.strip(_PADDING)) or content.startswith(_REMARKS):
            continue
        try:
            value, end = _decode(content, 0)
            if content[end:] not in ("", ","):
                raise json.JSONDecodeError("Extra data", content, end)
        except json.JSONDecodeError as error:
            if not (first and content[0] in "[{" and error.pos == len(content)):
                raise trace_error(name, number, _not_json(error)) from error
            yield from _parse_document(name, number, line + text.read(limits.MAX_LINE), error)
            return
        except ValueError as error:
            raise trace_error(name, number, error) from error
        first = False
        yield number, value


def _parse_document(name: str, first_line: int, text: str, cut: json.JSONDecodeError) -> Iterator[tuple[int, Any]]:
    """Values that span lines, as a pretty-printer writes them. `cut` is what is wrong with the first line alone."""
    if _is_whole_object(text.split("\n", 2)[1:2]) and not cut.doc.endswith("[") and not cut.doc.startswith("["):
        raise trace_error(name, first_line, _not_json(cut))
    if len(text) > limits.MAX_LINE:
        cause = f"JSON that spans lines is limited to {limits.MAX_LINE:,} characters; write one value a line"
        raise trace_error(name, first_line, cause)
    text = text.rstrip(_PADDING)
    line, counted, position = first_line, 0, _skip_space(text, 0)
    # The items of an outer array are read one by one, so that each has its own line number.
    in_array = text.startswith("[", position)
    position = _skip_space(text, position + in_array)
    while position < len(text) or in_array:
        line, counted = line + text.count("\n", counted, position), position
        if in_array and text.startswith("]", position):
            in_array, position = False, _skip_space(text, position + 1)
            continue
        try:
            value, position = _decode(text, position)
        except json.JSONDecodeError as error:
            raise trace_error(name, first_line + error.lineno - 1, _not_json(error)) from error
        except ValueError as error:
            raise trace_error(name, line, error) from error
        yield line, value
        position = _skip_space(text, position)
        position = _skip_space(text, position + text.startswith(",", position))


def _is_whole_object(lines: list[str]) -> bool:
    return any(line.startswith("{") and line.rstrip().endswith("}") for line in lines)


def _skip_space(text: str, position: int) -> int:
    space = _SPACE.match(text, position)
    return space.end() if space else position


def _decode(text: str, start: int) -> tuple[Any, int]:
    try:
        value, end = _DECODER.raw_decode(text, start)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except json.JSONDecodeError:
        raise
    except ValueError:
        raise ValueError("a number has too many digits") from None
    if text.count("[", start, end) + text.count("{", start, end) > limits.MAX_NESTING:
        _check_nesting(value)
    return value, end


def _check_nesting(value: Any) -> None:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(limits.MAX_NESTING):
        members = (parent.values() if isinstance(parent, dict) else parent for parent in level)
        level = [child for children in members for child in children if type(child) in (dict, list)]
    if level:
        raise ValueError(_TOO_DEEP)


def _not_json(error: json.JSONDecodeError) -> str:
    if error.pos >= len(error.doc):
        return "the JSON is cut short"
    near = error.doc[error.pos : error.pos + 20]
    return f"not valid JSON at column {error.colno}, near {near!r} ({error.msg.removesuffix(' at')})"
