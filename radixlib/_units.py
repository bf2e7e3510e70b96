"""Values as people write them: sizes, shares, rates, durations and policies with options."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any

_QUANTITY = re.compile(r"([0-9][0-9_]{0,30}(?:\.[0-9]{0,30})?|\.[0-9]{1,30})(e[+-]?[0-9]{1,2})? *([a-z%]*)", re.I)
_TOKENS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9}
_BYTES = {"b": 1} | {
    prefix + unit: base**power for power, prefix in enumerate("kmgtp", 1) for unit, base in (("b", 1000), ("ib", 1024))
}
_SECONDS: dict[str, int | Decimal] = {"ms": Decimal("0.001"), "s": 1, "min": 60, "h": 3600}


def _split(text: str) -> tuple[Decimal, str] | None:
    found = _QUANTITY.fullmatch(text.strip())
    return (Decimal(found[1] + (found[2] or "")), found[3].lower()) if found else None


def _scaled(text: str, units: Mapping[str, int | Decimal]) -> Decimal | None:
    quantity = _split(text)
    return quantity[0] * units[quantity[1]] if quantity and quantity[1] in units else None


def parse_count(text: str) -> int:
    """`8`, `20k` or `1.5M`."""
    count = _scaled(text, _TOKENS)
    if count is None or count != int(count):
        raise ValueError(f"{text!r} is not a whole number such as 8, 20k or 1.5M")
    return int(count)


def parse_number(text: str) -> float:
    """`0.5`, `10k` or `inf`."""
    if text.strip().lower() == "inf":
        return float("inf")
    if (number := _scaled(text, _TOKENS)) is None:
        raise ValueError(f"{text!r} is not a positive number such as 0.5, 60 or 10k")
    return float(number)


def parse_bytes(text: str) -> float:
    """`131072`, `128KiB` or `0.3MB`."""
    if not (size := _scaled(text, _TOKENS | _BYTES)):
        raise ValueError(f"{text!r} is not a size in bytes such as 131072 or 128KiB")
    return float(size)


def parse_size(text: str, bytes_per_token: float | None) -> int:
    """Tokens, from `3M`, or from `80GB` or `80GiB` if the bytes of a token's KV are known."""
    if (size := _scaled(text, _BYTES)) is not None:
        if bytes_per_token is None:
            raise ValueError(f"{text!r} is in bytes, so --kv-bytes-per-token is needed to turn it into tokens")
        return int(float(size) / bytes_per_token)
    if text.strip().lower().endswith("g"):
        raise ValueError(f"{text!r} could be tokens or bytes; write tokens with k or M, and bytes with GB or GiB")
    if (size := _scaled(text, _TOKENS)) is None or size != int(size):
        raise ValueError(f"{text!r} is not a size: write whole tokens (500k, 3M) or bytes (80GB, 80GiB)")
    return int(size)


def parse_share(text: str) -> float:
    """A fraction, from `30%` or `0.3`."""
    quantity = _split(text)
    if quantity and quantity[1] in ("", "%") and (share := quantity[0] / (100 if quantity[1] else 1)) <= 1:
        return float(share)
    raise ValueError(f"{text!r} is not a share: write 0% to 100%, or a fraction from 0 to 1")


def parse_seconds(text: str) -> float | None:
    """Seconds, from `100ms`, `90s`, `5min` or `1h`; None for anything else."""
    seconds = _scaled(text, _SECONDS)
    return None if seconds is None else float(seconds)


def parse_policy(text: str) -> str | dict[str, Any]:
    """`name`, or `name:option=value:option=value`."""
    name, *settings = map(str.strip, text.split(":"))
    spec: dict[str, Any] = {"name": name}
    for setting in settings:
        option, equals, value = map(str.strip, setting.partition("="))
        if not equals:
            raise ValueError(f"{text!r} must be a name, or name:option=value")
        try:
            spec[option.replace("-", "_")] = json.loads(value)
        except (ValueError, RecursionError):
            spec[option.replace("-", "_")] = value
    return spec if settings else name


def _abbreviate(count: float, suffixes: tuple[str, ...]) -> str:
    """Three significant digits, and the suffix of the largest power of 1000 that fits."""
    rounded = float(f"{count:.3g}")
    power = sum(rounded >= 1000**power for power in range(1, len(suffixes)))
    return f"{rounded / 1000**power:,.10g}{suffixes[power]}"


def format_count(count: float) -> str:
    return _abbreviate(count, ("", "k", "M"))


def format_share(share: float) -> str:
    """Rounded down, so that a share just short of a goal never reads as the goal."""
    return f"{math.floor(1000 * share + 1e-9) / 10:.1f}%"


def format_bytes(count: float) -> str:
    return _abbreviate(count, (" B", " kB", " MB", " GB", " TB"))


def format_limit(seconds: float) -> str:
    return f"{seconds:g} s" if seconds >= 1 else f"{1000 * seconds:g} ms"


def format_duration(seconds: float) -> str:
    for name, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.1f} {name}"
    return "1 second" if seconds == 1 else f"{seconds:.3g} seconds"


def decimals_for(seconds: Iterable[float]) -> int:
    """Two, or as many more as it takes for the shortest of these times not to read as nothing."""
    shortest = min((time for time in seconds if time > 0), default=1)
    return 2 + (shortest < 0.02) + (shortest < 0.002)
