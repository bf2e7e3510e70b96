"""Tells the trace formats apart by their content, and reads their rows."""

from array import array
from bisect import bisect_right
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from radixlib import TraceError
from radixlib.replay import fields, limits, request_logs
from radixlib.replay.builder import TraceBuilder
from radixlib.replay.checks import check_count
from radixlib.replay.fields import Row, first_present, required, show, whole_number
from radixlib.replay.sources import Source, files_of, json_values, name_of, trace_error
from radixlib.replay.trace import Trace

TIME_UNITS = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}

_LONGEST_GAP = 20 * 365 * 86400  # seconds between two requests


class _Format(NamedTuple):
    name: str
    block_size: int
    time_unit: str


_MOONCAKE = _Format("mooncake", 512, "ms")
_BAILIAN = _Format("bailian", 16, "s")
_SESSIONS = _Format("agent sessions", 64, "s")
_LOG = _Format("request log", 16, "s")


def read_trace(
    source: Source | Sequence[Source],
    *,
    block_size: int | None = None,
    time_unit: str | None = None,
    requests: int | None = None,
) -> Trace:
    """Read a file, a folder, a binary stream, `"-"` for standard input, or a list of these as one trace.

    The format is told from the content, and gzip is undone. `block_size` (tokens) and `time_unit` (`"s"`, `"ms"`,
    `"us"` or `"ns"`) are for files that depart from their format's own. A row that cannot be right raises
    `TraceError` with the file, the line and the cause.
    """
    if block_size is not None:
        block_size = check_count("block_size", block_size, 1, limits.MAX_BLOCK_SIZE)
    if time_unit not in (None, *TIME_UNITS):
        raise ValueError(f"time_unit must be one of {', '.join(TIME_UNITS)}, not {time_unit!r}")
    sources: list[Any] = list(source) if isinstance(source, list | tuple) else [source]
    if not sources:
        raise ValueError("source must name at least one file, not an empty list")
    name = name_of(sources[0]) + (f" and {len(sources) - 1} more" if len(sources) > 1 else "")
    if requests is not None:
        requests = check_count("requests", requests, 1)
    reader = _Reader(block_size)
    for file in files_of(sources):
        reader.read(file)
    return reader.finish(name, time_unit)[:requests]


def _detect(value: Any) -> _Format:
    if isinstance(value, dict):
        if isinstance(value.get("requests"), list) and "hash_ids" not in value:
            return _SESSIONS
        is_log = request_logs.as_row(value) is not None
        if "hash_ids" in value or ("input_length" in value and not is_log):
            return _BAILIAN if "chat_id" in value and "parent_chat_id" in value else _MOONCAKE
    if request_logs.as_row(value) is None:
        found = f"the fields {show(list(value))}" if isinstance(value, dict) else show(value)
        prompts = ", ".join(map(repr, request_logs.PROMPT_FIELDS))
        raise ValueError(f"a row needs 'hash_ids', 'requests' or a prompt ({prompts}); this one has {found}")
    return _LOG


class _Reader:
    def __init__(self, block_size: int | None) -> None:
        self._builder = TraceBuilder()
        self._block_size = block_size
        self._format: _Format | None = None
        self._time_style: str | None = None
        self._sessions = 0
        self._first_turns: dict[int, int] = {}
        # Where each request came from: whether its ids fit the block size is known only when all are read.
        self._lines = array("q")
        self._file_starts: list[int] = []
        self._file_names: list[str] = []

    def read(self, file: Source) -> None:
        name = name_of(file)
        self._file_starts.append(len(self._builder))
        self._file_names.append(name)
        for line, value in json_values(file):
            try:
                self._add(value)
            except ValueError as error:
                raise trace_error(name, line, error) from error
            self._lines.extend([line] * (len(self._builder) - len(self._lines)))

    def finish(self, name: str, time_unit: str | None) -> Trace:
        if self._format is None or not self._builder:
            raise TraceError(f"{name}: there are no requests in it")
        if self._time_style in ("a date", "missing"):
            time_unit = "s"
        unit = time_unit or _unix_time_unit(min(self._builder.times)) or self._format.time_unit
        self._check_times(TIME_UNITS[unit])
        return self._builder.finish(
            name,
            self._format.name,
            self._settle_block_size(self._format.block_size),
            per_second=TIME_UNITS[unit],
            timed=self._time_style != "missing",
        )

    def _add(self, value: Any) -> None:
        if self._format is None:
            self._format = _detect(value)
        if self._format is _LOG:
            self._add_logged(value)
        elif not isinstance(value, dict):
            raise ValueError(f"a row in the {self._format.name} format must be a JSON object, not {show(value)}")
        else:
            if value.get("block_size") is not None:
                self._state_block_size(whole_number("block_size", value["block_size"], 1, limits.MAX_BLOCK_SIZE))
            if self._format is _SESSIONS:
                self._sessions += 1
                self._add_session(value, 0, 0 if value.get("hash_id_scope") == "global" else self._sessions)
            else:
                self._add_blocks(value)

    def _add_blocks(self, row: Row) -> None:
        ids = fields.block_ids(required(row, "hash_ids"))
        input_length = whole_number("input_length", required(row, "input_length"))
        output_length = whole_number("output_length", required(row, "output_length"))
        session = self._conversation(row) if self._format is _BAILIAN else fields.session_of(row)
        self._builder.add(self._time(row, ("timestamp",)), input_length, output_length, ids, session=session)

    def _conversation(self, row: Row) -> int:
        """Bailian's rows name only the turn before, so a conversation goes by its first turn in the trace."""
        turn = fields.session_of(row, ("chat_id",))
        first_turn = self._first_turns.get(fields.session_of(row, ("parent_chat_id",)), turn)
        if turn:
            self._first_turns[turn] = first_turn
        return first_turn

    def _add_session(self, session: Row, start: float, scope: int) -> None:
        requests = required(session, "requests")
        if not isinstance(requests, list):
            raise ValueError(f"'requests' must be a list, not {show(requests)}")
        for number, row in enumerate(requests, 1):
            try:
                if not isinstance(row, dict):
                    raise ValueError(f"it must be a JSON object, not {show(row)}")
                time = start + fields.time_number("t", required(row, "t"))
                if row.get("type") == "subagent" or ("requests" in row and "hash_ids" not in row):
                    self._add_session(row, time, scope)
                else:
                    input_length, output_length = (whole_number(name, required(row, name)) for name in ("in", "out"))
                    ids = fields.block_ids(required(row, "hash_ids"))
                    self._builder.add(
                        time,
                        input_length,
                        output_length,
                        ids,
                        scope=scope,
                        session=self._sessions,
                        think_time=fields.time_number("think_time", row["think_time"])
                        if row.get("think_time") is not None
                        else np.nan,
                        outcome=fields.outcome_of(row.get("stop")),
                    )
            except ValueError as error:
                raise ValueError(f"request {number}: {error}") from error

    def _add_logged(self, value: Any) -> None:
        row = request_logs.as_row(value)
        if row is None:
            raise ValueError(f"the rows before are a request log, and this one is in the {_detect(value).name} format")
        self._block_size = self._block_size or _LOG.block_size
        prompts = request_logs.read_prompts(row, self._block_size)
        time, session = self._time(row, request_logs.TIME_FIELDS), fields.session_of(row)
        logged = request_logs.logged_output_length(row)
        output_length = request_logs.guessed_output_length(row) if logged is None else logged // len(prompts)
        self._builder.guessed_answers |= logged is None
        for prompt in prompts:
            self._builder.guessed_prompts |= prompt.is_text
            self._builder.add(time, prompt.length, output_length, prompt.ids, scope=prompt.scope, session=session)

    def _time(self, row: Row, names: Sequence[str]) -> float:
        name = first_present(row, names) or (names[0] if names[0] in row else None)
        time, style = fields.timestamp(name, row[name]) if name else (len(self._builder), "missing")
        self._time_style = self._time_style or style
        if style != self._time_style:
            raise ValueError(f"{name or names[0]!r} is {style} here, but {self._time_style} in the rows before")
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

    def _state_block_size(self, size: int) -> None:
        if self._block_size not in (None, size):
            raise ValueError(f"'block_size' is {size} here, but {self._block_size} was given before")
        self._block_size = size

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
