"""Tells a trace's format by its first row, and settles what no single row can: the unit of time and the block size."""

from array import array
from bisect import bisect_right
from collections.abc import Hashable, Sequence
from contextlib import closing
from dataclasses import replace
from math import inf, isnan
from typing import Any

import numpy as np
from numpy.typing import NDArray

from radixlib import TraceError
from radixlib._core.arguments import check_int
from radixlib.replay import limits
from radixlib.replay._common.hashing import hash_blocks
from radixlib.replay._reading import fields, request_logs
from radixlib.replay._reading.builder import TraceBuilder
from radixlib.replay._reading.fields import show, whole_number
from radixlib.replay._reading.formats import FORMATS
from radixlib.replay._reading.formats.base import Format
from radixlib.replay._reading.request import Blocks, Request
from radixlib.replay._reading.sources import Source, files_of, json_values, name_of, trace_error
from radixlib.replay.trace import Trace, describe_skipped

TIME_UNITS = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}

_LONGEST_GAP = 20 * 365 * 86400  # seconds between two requests


def read_trace(
    source: Source | Sequence[Source],
    *,
    block_size: int | None = None,
    time_unit: str | None = None,
    requests: int | None = None,
) -> Trace:
    """Read a file, a folder, a binary stream, `"-"` for standard input, or a list of these as one trace.

    The format is told from the content, and gzip is undone. `block_size` (tokens) and `time_unit` (`"s"`, `"ms"`,
    `"us"` or `"ns"`) are for files that depart from their format's own. With `requests`, reading stops in each file
    after that many, and the earliest are kept. A row that cannot be right raises `TraceError` with the file, the line
    and the cause.
    """
    if block_size is not None:
        block_size = check_int(block_size, "block_size", 1, limits.MAX_BLOCK_SIZE)
    if time_unit not in (None, *TIME_UNITS):
        raise ValueError(f"time_unit must be one of {', '.join(TIME_UNITS)}, not {time_unit!r}")
    if requests is not None:
        requests = check_int(requests, "requests", 1)
    sources: list[Any] = list(source) if isinstance(source, list | tuple) else [source]
    if not sources:
        raise ValueError("source must name at least one file, not an empty list")
    name = name_of(sources[0]) + (f" and {len(sources) - 1} more" if len(sources) > 1 else "")
    reader = _Reader(block_size)
    for file in files_of(sources):
        reader.read(file, requests)
    trace = reader.finish(name, time_unit)
    return trace if requests is None else trace[:requests]


def _format_of(value: Any) -> type[Format]:
    row = request_logs.bare_prompt(value)
    for candidate in FORMATS if isinstance(row, dict) else ():
        if candidate.recognises(row):
            return candidate
    found = f"the fields {show(list(value))}" if isinstance(value, dict) else show(value)
    if isinstance(value, dict) and fields.are_lengths_only(value):
        raise ValueError(f"the row {fields.LENGTHS_ONLY}: it has {found}")
    prompts = "'messages', 'prompt', 'input', 'text' or 'input_ids'"
    raise ValueError(f"a row needs 'hash_ids', 'requests' or a prompt (such as {prompts}); this one has {found}")


class _Reader:
    def __init__(self, block_size: int | None) -> None:
        self._builder = TraceBuilder()
        self._block_size = block_size
        self._format: Format | None = None
        self._time_style: str | None = None
        self._named: dict[Hashable, int] = {}
        self._delayed: list[tuple[int, int, float]] = []  # a request, the one that it follows, and by how many seconds
        # Where each request came from: whether its ids fit the block size is known only when all are read.
        self._lines = array("q")
        self._file_starts: list[int] = []
        self._file_names: list[str] = []

    def read(self, file: Source, limit: int | None) -> None:
        name, start, times = name_of(file), len(self._builder), self._builder.times
        self._file_starts.append(start)
        self._file_names.append(name)
        too_late = sorted(times)[limit - 1] if limit and start >= limit else inf
        with closing(json_values(file)) as values:
            for line, value in values:
                before = len(times)
                try:
                    self._read_row(value)
                except ValueError as error:
                    raise trace_error(name, line, error) from error
                self._lines.extend([line] * (len(times) - before))
                if limit and (len(times) - start >= limit or min(times[before:], default=-inf) > too_late):
                    return

    def finish(self, name: str, time_unit: str | None) -> Trace:
        if self._format is None or not self._builder:
            cause = self._format and (describe_skipped(self._format.skipped) or self._format.why_empty)
            raise TraceError(f"{name}: there are no requests in it" + (f": {cause}" if cause else ""))
        if self._time_style != fields.NUMBER:
            time_unit = "s"
        times = self._builder.times
        per_second = TIME_UNITS[time_unit or _unix_time_unit(min(times)) or self._format.time_unit]
        for row, earlier, seconds in self._delayed:
            times[row] = times[earlier] + seconds * per_second
        self._check_times(per_second)
        block_size = self._settle_block_size(self._format.block_size)
        too_many = np.cumsum(np.array(self._builder.stated_lengths) // block_size) > limits.MAX_BLOCKS
        if too_many.any():
            raise self._error(int(too_many.argmax()), limits.too_many_blocks())
        is_timed = self._time_style != fields.MISSING or any(seconds for _, _, seconds in self._delayed)
        try:
            left_out = self._format.finish()
        except ValueError as error:
            raise TraceError(f"{name}: {error}") from error
        trace = self._builder.finish(
            name, self._format.name, block_size, per_second=per_second, timed=is_timed, left_out=left_out
        )
        return replace(trace, skipped=dict(+self._format.skipped))

    def _read_row(self, value: Any) -> None:
        self._format = self._format or _format_of(value)()
        row = self._format.as_row(value)
        if self._format.states_block_size and row.get("block_size") is not None:
            size = whole_number("block_size", row["block_size"], 1, limits.MAX_BLOCK_SIZE)
            if self._block_size not in (None, size):
                raise ValueError(f"'block_size' is {size} here, but {self._block_size} was given before")
            self._block_size = size
        try:
            for request in self._format.requests(row):
                self._add(request, self._format)
        except fields.OtherFormatError:
            other = _format_of(value).name
            raise ValueError(
                f"the rows before are a {self._format.name}, and this one is in the {other} format"
            ) from None

    def _add(self, request: Request, format: Format) -> None:
        builder, blocks, stated = self._builder, request.prompt, request.stated_length
        if not isinstance(blocks, Blocks):
            self._block_size = self._block_size or format.block_size
            builder.guessed_prompts |= isinstance(blocks, str) and not stated
            blocks = _cut(blocks, stated, self._block_size)
        earlier = self._named.get(request.follows, -1)
        extends = earlier if request.is_increment else -1
        if extends >= 0 and not (stated and request.states_whole_length):
            history = builder.stated_lengths[extends] or builder.input_lengths[extends]
            stated = history + builder.output_lengths[extends] + (stated or blocks.length)
            _check_length(stated)
        builder.guessed_answers |= request.is_output_guessed
        time = self._time(request, earlier)
        for name in request.names:
            self._named[name] = len(builder)
        builder.add(
            time,
            blocks.length,
            request.output_length,
            blocks.ids,
            scope=request.scope,
            session=request.session,
            is_scope=request.is_scope,
            is_made_up=request.is_made_up,
            tenant=request.tenant,
            think_time=request.think_time,
            outcome=request.outcome,
            stated_length=stated,
            extends=extends,
        )

    def _time(self, request: Request, earlier: int) -> float:
        (time, style, field), times = request.time, self._builder.times
        if style == fields.MISSING and earlier >= 0 and not isnan(request.think_time):
            self._delayed.append((len(times), earlier, request.think_time))
            return times[earlier]  # the delay is added once the unit is known
        self._time_style = self._time_style or style
        if style != self._time_style:
            raise ValueError(f"{field!r} is {style} here, but {self._time_style} in the rows before")
        if style == fields.MISSING:
            return times[-1] if request.in_batch else len(times) - len(self._delayed)
        return time

    def _check_times(self, per_second: int) -> None:
        """A gap of decades comes from mixed units, or from a 0 among Unix times. The smaller side is blamed."""
        times = np.array(self._builder.times)
        order = np.argsort(times, kind="stable")
        gaps = np.flatnonzero(np.diff(times[order]) > _LONGEST_GAP * per_second)
        if len(gaps):
            row = int(min(order[gaps[0] + 1 :], order[: gaps[0] + 1], key=len).min())
            cause = "the timestamp is decades from the others; all need one origin and one unit (see --time-unit)"
            raise self._error(row, cause)

    def _error(self, row: int, cause: str) -> TraceError:
        return trace_error(self._file_names[bisect_right(self._file_starts, row) - 1], self._lines[row], cause)

    def _settle_block_size(self, usual: int) -> int:
        """The block size that was stated, or else the format's usual one, or else the only power of two that fits."""
        lengths, counts = np.array(self._builder.input_lengths), np.array(self._builder.id_counts)

        def misfits(size: int) -> NDArray[np.intp]:
            return np.flatnonzero((counts != lengths // size) & (counts != -(-lengths // size)))

        size = self._block_size or usual
        if len(misfits(size)) == 0:
            return size
        if self._block_size is None and len(lengths) > 1:
            failures = {1 << power: len(misfits(1 << power)) for power in range(limits.MAX_BLOCK_SIZE.bit_length())}
            best, runner_up = sorted(failures, key=lambda candidate: (failures[candidate], candidate != usual))[:2]
            if failures[best] == 0 < failures[runner_up]:
                return best
            if 0 < failures[best] < len(lengths) / 2:
                size = best
        row = int(misfits(size)[0])
        expected = " or ".join(map(str, sorted({lengths[row] // size, -(-lengths[row] // size)})))
        raise self._error(
            row,
            f"{lengths[row]} tokens in blocks of {size} need {expected} 'hash_ids', not {counts[row]}; "
            "if the blocks have another size, give it with --block-size",
        )


def _unix_time_unit(earliest: float) -> str | None:
    """The unit in which `earliest` is a Unix time between the years 2001 and 2128, if there is one."""
    return next((unit for unit, ticks in TIME_UNITS.items() if 1e9 <= earliest / ticks < 5e9), None)


def _cut(prompt: str | list[int], stated_length: int, block_size: int) -> Blocks:
    per_token = request_logs.CHARS_PER_TOKEN if isinstance(prompt, str) else 1
    length = len(prompt) // per_token if stated_length else -(-len(prompt) // per_token)
    _check_length(length)
    if stated_length > limits.MAX_MEDIA_TOKENS + 4 * len(prompt):
        raise ValueError(f"the prompt is said to have {stated_length:,} tokens, but has {len(prompt):,} characters")
    if isinstance(prompt, str):
        padded = prompt.ljust(length * per_token, "\0")
        symbols = np.frombuffer(padded.encode("utf-32-le", "surrogatepass"), "<u4")
    else:
        symbols = np.array(prompt, np.uint32)
    return Blocks(length, array("Q", hash_blocks(symbols, block_size * per_token).tobytes()))


def _check_length(length: int) -> None:
    if length > limits.MAX_TOKENS:
        raise ValueError(f"the prompt has {length:,} tokens, above the limit of {limits.MAX_TOKENS:,}")
