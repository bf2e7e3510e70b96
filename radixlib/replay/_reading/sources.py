"""From files, folders and streams to JSON values, however they were compressed, encoded or laid out."""

import gzip
import io
import json
import os
import re
import sys
import zlib
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, TypeAlias

from radixlib import TraceError
from radixlib.replay import limits
from radixlib.replay._reading import fields

Source: TypeAlias = str | os.PathLike[str] | IO[bytes]

LOG_MARK = "radixlib_log"  # the first field of each line of `radixlib serve`'s request log
TORN_LINE = {LOG_MARK: None}  # stands for such a line that is still being written, or that a full disk has cut

_SUFFIXES = (".json", ".jsonl", ".ndjson")
# A logger puts a date before each line, and writes other messages than rows. SGLang's text rows get their own error.
_LOGGED = r"\[\d{4}-\d\d-\d\d [^\]\n]*\] *+(?:(?![{\[]|Receive).*)?"
_SERVES_OWN = r"Serving on http.*|\d{4}-\d\d-\d\d [\d:,]+ (?:DEBUG|INFO|WARNING|ERROR) .*"  # with `--request-log -`
# Between rows: commas, comments, and the byte-order marks of files that were joined.
_GAP = re.compile(rf"(?:[\s,\ufeff]+|(?:#|//).*|{_LOGGED}|{_SERVES_OWN})*+")
_JSON_NAME = re.compile(r"\.(json|jsonl|ndjson)([.-][\d_.-]+)?(\.gz)?$", re.IGNORECASE)  # rotated files too
_END_OF_LINE = re.compile(r"[ \t,\ufeff]*+$", re.MULTILINE)
_LOG_START = f'{{"{LOG_MARK}":'
_TOO_DEEP = f"the JSON is nested deeper than the limit of {limits.MAX_NESTING}"
_CUT_SHORT = "the JSON is cut short"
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
    """The sources, with each folder replaced by its JSON files, or else its logs."""
    for source in sources:
        if not isinstance(source, str | os.PathLike) or source == "-" or not os.path.isdir(source):
            yield source
            continue
        with _blaming(name_of(source)):
            paths = sorted(path for path in Path(source).iterdir() if not path.name.startswith("."))
        files = [path for path in paths if _JSON_NAME.search(path.name)]
        files = files or [path for path in paths if ".log" in path.suffixes]
        if not files:
            raise TraceError(
                f"{name_of(source)}: the folder has no {', '.join(_SUFFIXES)} or .log files, plain or gzipped"
            )
        yield from files


def json_values(source: Source) -> Generator[tuple[int, Any], None, None]:
    """Each JSON value with its line number, read as it is asked for. An array of objects counts as those objects."""
    name = name_of(source)
    with _blaming(name), ExitStack() as stack:
        if isinstance(source, str | os.PathLike):
            source = sys.stdin.buffer if source == "-" else stack.enter_context(open(source, "rb"))
        stream = io.BufferedReader(_Borrowed(source), 2**16)
        if stream.peek(2).startswith(b"\x1f\x8b"):
            stream = io.BufferedReader(_Borrowed(gzip.GzipFile(fileobj=stream)), 2**16)
        # Bytes of a legacy code page stay distinct and one character each, which is all that matching needs.
        text = io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)[:4]), "surrogateescape")
        for line, value in _parse(name, text):
            if isinstance(value, list) and all(isinstance(first, dict) and "role" not in first for first in value[:1]):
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


class _Borrowed(io.RawIOBase):
    """Lets any stream be peeked at, and leaves it open. It takes what a pipe has, without waiting for a full buffer."""

    def __init__(self, stream: Any) -> None:
        self._read = getattr(stream, "read1", stream.read)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = b""
        while len(data) < min(4, len(buffer)) and (more := self._read(len(buffer) - len(data))):
            data += more
        buffer[: len(data)] = data
        return len(data)


def _parse(name: str, file: IO[str]) -> Iterator[tuple[int, Any]]:
    """`text` always holds whole lines, so a value that fails at its very end only needs more of them."""
    text, at, line = "", 0, 1
    may_open_array, in_array, last_line, is_serves_log = True, False, 1, False
    try:
        while True:
            if at == len(text):
                text, at = _more(file, 0), 0
                if not text:
                    break
            if (gap := _GAP.match(text, at)) and gap[0]:
                line, at = line + gap[0].count("\n"), gap.end()
                continue
            if in_array and text[at] == "]":
                may_open_array, in_array, at = True, False, at + 1
                continue
            is_serves_log = is_serves_log or text.startswith(_LOG_START, at)
            try:
                value, end = _decode(text, at, must_end_line=not in_array)
            except json.JSONDecodeError as error:
                goes_on, own_line = error.pos == len(text), text[at:].partition("\n")[0] if is_serves_log else ""
                if own_line and _is_torn(own_line):
                    yield line, TORN_LINE
                    at += len(own_line)
                elif goes_on and may_open_array and text[at] == "[":  # an outer array is read item by item, at any size
                    may_open_array, in_array, at = False, True, at + 1
                elif goes_on and (more := _more(file, len(text) - at)):
                    text, at = text[at:] + more, 0
                else:
                    lines_further, cause = _explain(error, at)
                    raise trace_error(name, line + lines_further, cause) from error
            else:
                yield line, value
                last_line = line = line + text.count("\n", at, end)
                may_open_array, at = False, end
    except (TraceError, UnicodeError):
        raise
    except ValueError as error:
        raise trace_error(name, line, error) from error
    if in_array:
        raise trace_error(name, last_line, _CUT_SHORT)


def _is_torn(line: str) -> bool:
    """Rather than damaged: it starts as the server's lines do, and lacks their end."""
    return _LOG_START.startswith(line[: len(_LOG_START)]) and not line.rstrip().endswith("}")


def _more(file: IO[str], held: int) -> str:
    """The next line; or several times what is `held` of a value that spans lines, so that it is seldom parsed anew."""
    if held > limits.MAX_LINE:
        raise ValueError(f"JSON that spans lines is limited to {limits.MAX_LINE:,} characters a row")
    more = file.read(min(7 * held, limits.MAX_LINE - held)) if held else ""
    rest = file.readline(limits.MAX_LINE + 1)
    if len(rest) > limits.MAX_LINE and not rest.endswith("\n"):
        raise ValueError(f"the line is longer than the limit of {limits.MAX_LINE:,} characters")
    return more + rest


def _decode(text: str, start: int, *, must_end_line: bool) -> tuple[Any, int]:
    try:
        value, end = _DECODER.raw_decode(text, start)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except json.JSONDecodeError:
        raise
    except ValueError:
        raise ValueError("a number has too many digits") from None
    if must_end_line and not _END_OF_LINE.match(text, end):
        raise json.JSONDecodeError("Extra data", text, end)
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


def _explain(error: json.JSONDecodeError, start: int) -> tuple[int, str]:
    """What is wrong with the value at `start`, and how many lines after its first."""
    text, at = error.doc, error.pos
    first_line = text[start : start + 1000].partition("\n")[0]
    next_row_begins = at > start and text.startswith("\n{", at - 1)
    if at == len(text) or text[at] == "\n" or next_row_begins or error.msg.startswith("Unterminated"):
        return 0, _CUT_SHORT
    if not first_line.startswith(("{", "[")):
        if not first_line.replace("\t", " ").isprintable():
            return 0, "this is not text; of compressed files, only gzip is read without unpacking"
        if fields.are_lengths_only(re.split("[,;\t]", first_line)):
            return 0, f"this CSV trace {fields.LENGTHS_ONLY}"
        if first_line.startswith("Receive"):
            return 0, "this log is in SGLang's text format; start it with --log-requests-format json"
    near = text[at : at + 20].partition("\n")[0]
    cause = f"not valid JSON at column {error.colno}, near {near!r} ({error.msg.removesuffix(' at')})"
    return text.count("\n", start, at), cause
