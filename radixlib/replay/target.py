"""A latency target."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from radixlib._core.arguments import check_number
from radixlib._units import format_limit, parse_seconds

_ROUNDING = 1 + 1e-9  # times are sums of floats, and one that equals its limit meets it


@dataclass(frozen=True, kw_only=True)
class Target:
    """The longest that a request may take, in seconds. It meets the target if it keeps to both limits."""

    ttft: float = math.inf
    """Time to the first token."""
    tpot: float = math.inf
    """Time per output token after the first, as a mean over the request's own answer."""

    def __post_init__(self) -> None:
        for name in "ttft", "tpot":
            if getattr(self, name) != math.inf:
                check_number(getattr(self, name), name, 1e-9)

    def __str__(self) -> str:
        limits = [f"{format_limit(self.ttft)} to the first token"] * (self.ttft < math.inf)
        limits += [f"{format_limit(self.tpot)} per output token"] * (self.tpot < math.inf)
        return " and ".join(limits) or "any time"


def within(seconds: NDArray[np.float64], limit: float) -> NDArray[np.bool_]:
    return seconds <= limit * _ROUNDING


def parse_target(text: str) -> Target:
    """`ttft=5s,tpot=100ms`, or one of the two."""
    limits: dict[str, float] = {}
    for item in text.split(","):
        name, _, value = map(str.strip, item.lower().partition("="))
        seconds = parse_seconds(value)
        if name not in ("ttft", "tpot") or name in limits or not seconds:
            raise ValueError(f"{text!r} is not a target: give ttft, tpot or both with a unit, as in ttft=5s,tpot=100ms")
        limits[name] = seconds
    return Target(**limits)
