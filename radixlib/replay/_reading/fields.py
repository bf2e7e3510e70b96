"""The fields of a trace's rows, read leniently and checked strictly. Each `ValueError` names its field."""

import json
import math
import re
import reprlib
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any, NamedTuple, TypeAlias

from radixlib.replay import limits
from radixlib.replay._common.hashing import digest

Row: TypeAlias = Mapping[str, Any]

NUMBER, DATE, MISSING = "a number", "a date", "missing"
LENGTHS_ONLY = "holds lengths only, so no shared prefix can be told"
SESSION_FIELDS = ("session_id", "conversation_id", "sessionId")
SCOPE_FIELDS = ("prompt_cache_key", "user")  # many conversations may have the same

_OUTCOMES = dict.fromkeys(
    ("tool_use", "tool_call", "tool_calls", "tool-calls", "function_call", "pause_turn"), "tool_call"
)
_OUTCOMES |= dict.fromkeys(("end_turn", "end_of_turn", "stop", "stop_sequence"), "end_of_turn")
_OUTCOMES["end_of_conversation"] = "end_of_conversation"

_INTEGER = re.compile(r"[+-]?[0-9]{1,100}")
_DECIMAL = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")


class Time(NamedTuple):
    value: float  # in the trace's unit if it was a number, and in Unix seconds if it was a date
    style: str  # NUMBER, DATE or MISSING
    field: str


class OtherFormatError(ValueError):
    """The row is not of the format of those before it."""


def show(value: object) -> str:
    """A value as it may appear in a one-line message, however large it is."""
    return "null" if value is None else reprlib.repr(value)


def first_present(row: Row, names: Iterable[str]) -> str | None:
    for name in names:
        if row.get(name) is not None:
            return name
    return None


def without_nulls(row: Row) -> Row:
    return {name: value for name, value in row.items() if value is not None}


def required(row: Row, name: str) -> Any:
    if name not in row:
        raise ValueError(f"{name!r} is missing; the row has {show(list(row))}")
    return row[name]


def parsed(value: Any) -> Any:
    """An object or a list that a proxy logged as a string of JSON. Anything else comes back as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            pass
    return value


def as_object(value: Any) -> dict[str, Any]:
    """A JSON object, also one that was logged as a string. Anything else gives an empty one."""
    value = parsed(value) if isinstance(value, str) else value
    return value if isinstance(value, dict) else {}


def objects_in(row: Row, name: str) -> list[Row]:
    items = required(row, name)
    if not isinstance(items, list):
        raise ValueError(f"{name!r} must be a list, not {show(items)}")
    for number, item in enumerate(items, 1):
        if not isinstance(item, dict):
            raise ValueError(f"item {number} of {name!r} must be a JSON object, not {show(item)}")
    return items


@contextmanager
def blaming_item(kind: str, number: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{kind} {number}: {error}") from error


def are_lengths_only(names: Iterable[str]) -> bool:
    """Whether these fields or columns have a prompt's and an answer's length, and nothing of the prompt itself."""
    names = [name.strip(' "\n').lower() for name in names]
    has_content = any(name in ("prompt", "text", "messages") or name.endswith("_ids") for name in names)
    return sum("tok" in name or "len" in name or name in ("isl", "osl") for name in names) >= 2 and not has_content


def to_number(value: object) -> int | float | None:
    """A JSON number, or one written as a string. Anything else gives None."""
    if type(value) is int or type(value) is float:
        return value
    if isinstance(value, str):
        if _INTEGER.fullmatch(value := value.strip()):
            return int(value)
        if _DECIMAL.fullmatch(value):
            return float(value)
    return None


def whole_number(name: str, value: object, low: int = 0, high: int = limits.MAX_TOKENS) -> int:
    number = to_number(value)
    if number is None or number % 1 != 0 or number < low:
        raise ValueError(f"{name!r} must be a whole number of at least {low}, not {show(value)}")
    if number > high:
        raise ValueError(f"{name!r} is {show(value)}, above the limit of {high:,}")
    return int(number)


def time_number(name: str, value: object) -> float:
    number = to_number(value)
    if number is None or not 0 <= number <= limits.MAX_TIME:
        raise ValueError(f"{name!r} must be a number from 0 to {limits.MAX_TIME:g}, not {show(value)}")
    return float(number)


def time_of(row: Row, names: Sequence[str] = ("timestamp",)) -> Time:
    name = first_present(row, names) or names[0]
    if name not in row:
        return Time(0, MISSING, name)
    value = row[name]
    if not isinstance(value, str) or to_number(value) is not None:
        return Time(time_number(name, value), NUMBER, name)
    try:
        moment = datetime.fromisoformat(value.strip().upper())
    except ValueError:
        raise ValueError(f"{name!r} must be a number or an ISO 8601 date and time, not {show(value)}") from None
    return Time(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp(), DATE, name)


def delay_of(row: Row) -> float:
    """aiperf's wait after the answer before, in seconds. A row with a time of its own need not say it."""
    if row.get("delay") is None:
        return math.nan if "timestamp" in row else 0
    return time_number("delay", row["delay"]) / 1000


def session_of(row: Row, names: Iterable[str]) -> int:
    """A hash of the first of these fields that names something, or 0."""
    for name in names:
        if isinstance(value := row.get(name), str | int | float) and value != "":
            return digest(str(value).removesuffix(".0"))
    return 0


def conversation_of(row: Row) -> tuple[int, bool]:
    """A `Request`'s `session` and `is_scope`."""
    session = session_of(row, SESSION_FIELDS)
    return (session, False) if session else (session_of(row, SCOPE_FIELDS), True)


def outcome_of(stop_reason: object) -> str | None:
    """How a turn ended, from any API's word for why its answer stopped."""
    return _OUTCOMES.get(stop_reason) if isinstance(stop_reason, str) else None


def block_ids(value: object) -> "array[int]":
    if not isinstance(value, list):
        raise ValueError(f"'hash_ids' must be a list, not {show(value)}")
    if set(map(type, value)) == {int} and min(value) >= 0 and max(value) < 2**64:
        return array("Q", value)
    return array("Q", map(_block_id, value))


def _block_id(value: object) -> int:
    if isinstance(value, str):
        text = value.strip()
        # A long hexadecimal digest can look like a float, such as "12e45678", and must not be rounded like one.
        if _INTEGER.fullmatch(text.removesuffix(".0")):
            value = int(text.removesuffix(".0"))
        elif text:
            return digest(text)
    elif isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        value = int(value)
    if type(value) is not int:
        raise ValueError(f"'hash_ids' must hold integers or strings, not {show(value)}")
    return value % 2**64 if -(2**63) <= value < 2**64 else digest(hex(value))


def token_ids(name: str, values: list[Any]) -> list[int]:
    if set(map(type, values)) == {int} and min(values) >= 0 and max(values) < 2**32:
        return values
    return [whole_number(name, value, high=2**32 - 1) for value in values]
