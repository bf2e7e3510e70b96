"""How fast a simulated worker is, and how much it holds."""

import json
import math
import os
import tomllib
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from radixlib import ConfigError
from radixlib._core.arguments import check_int, check_number

DEFAULT_PRESET = "llama-70b-h100x4"

_PRESETS = Path(__file__).with_name("presets")
_SLOWEST = 1e-3
_LONGEST_FILE = 2**16


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """One worker: a model on its GPUs. The defaults are round figures; `Hardware.load` has those of real ones."""

    prefill_rate: float = 10_000
    """Uncached prompt tokens computed per second, at the start of a prompt."""
    decode_rate: float = 60
    """Tokens per second of a short request that decodes alone. `math.inf` leaves decoding out: no time or memory."""
    batch_slowdown: float = 0.02
    """Each further request in a decode batch makes a step longer by this fraction of a lone request's step."""
    prefill_chunk: int = 2048
    """Prompt tokens computed in one step, of one prompt or of several."""
    transfer_rate: float = 100_000
    """Tokens of KV per second that one request moves from its prefill worker to its decode worker."""
    step_overhead: float = 0
    """The fixed seconds of a step with prompt tokens. A decode step's own fixed time, if longer, takes its place."""
    request_overhead: float = 0
    """The seconds that a request takes outside the engine's steps, as for the network and the tokenizer."""
    attention_length: float = math.inf
    """The position in a prompt at which attention makes a token take twice as long as the first."""
    kv_read_rate: float = math.inf
    """Tokens of context per second that a decode step reads. It reads all of each request's."""
    host_rate: float = 100_000
    """Tokens of KV per second that a worker loads from its host tier."""
    capacity: int = 1_000_000
    """Tokens of KV cache, for the layers with full attention."""
    window: int | None = None
    """The tokens that the model's sliding-window layers read, if it has any."""
    window_capacity: int | None = None
    """Tokens of KV cache for those layers."""
    state_capacity: int | None = None
    """The recurrent states that the worker holds, if the model has such layers."""
    kv_bytes_per_token: float | None = None
    """The bytes of a token's KV, over all the worker's GPUs. It lets the command line take sizes in bytes."""
    gpus: int | None = None
    """GPUs in the worker, for reports."""
    fit_error: float | None = None
    """The mean relative error of the speeds against the times that they were fitted to, for reports."""
    name: str | None = None
    """What reports call it."""

    def __post_init__(self) -> None:
        check_number(self.prefill_rate, "prefill_rate", _SLOWEST, 1e12)
        for name in ("decode_rate", "transfer_rate", "kv_read_rate", "host_rate", "attention_length"):
            if getattr(self, name) != math.inf:
                check_number(getattr(self, name), name, 1 if name == "attention_length" else _SLOWEST)
        check_number(self.batch_slowdown, "batch_slowdown", 0, 1000)
        check_int(self.prefill_chunk, "prefill_chunk", 1)
        check_number(self.step_overhead, "step_overhead", 0, 1000)
        check_number(self.request_overhead, "request_overhead", 0, 1000)
        check_int(self.capacity, "capacity", 1)
        for name in ("window", "window_capacity", "state_capacity"):
            if getattr(self, name) is not None:
                check_int(getattr(self, name), name, 1)
        if (self.window is None) != (self.window_capacity is None) or (self.window or 0) > (self.window_capacity or 0):
            raise ValueError("window and window_capacity go together, and the capacity must hold a window")
        if self.fit_error is not None:
            check_number(self.fit_error, "fit_error")
        if self.kv_bytes_per_token is not None:
            check_number(self.kv_bytes_per_token, "kv_bytes_per_token", 1, 1e12)
        if self.gpus is not None:
            check_int(self.gpus, "gpus", 1)
        if not isinstance(self.name, str | None):
            raise TypeError(f"name must be a str, not {self.name!r}")

    @classmethod
    def load(cls, source: str | os.PathLike[str]) -> Self:
        """A preset by its name, such as `"llama-70b-h100x4"`, or a TOML file that sets any of the fields."""
        path = _PRESETS / f"{str(source).lower()}.toml" if is_preset(source) else Path(source)
        try:
            with path.open("rb") as file:
                content = file.read(_LONGEST_FILE + 1)
            if len(content) > _LONGEST_FILE:
                raise ValueError(f"a hardware file has at most {_LONGEST_FILE:,} bytes")
            settings = tomllib.loads(content.decode(json.detect_encoding(content)))
            if not settings:
                raise ValueError("the file sets nothing, so it describes no hardware")
            settings.pop("cache_answers", None)  # stored files may have it; every engine caches its answers
            known = [field.name for field in fields(cls)]
            for name in settings:
                if name not in known:
                    raise ValueError(f"unknown key {name!r}. Known: {', '.join(known)}")
            return cls(**{"name": path.stem, **settings})
        except FileNotFoundError:
            presets = ", ".join(preset_names())
            raise ConfigError(f"hardware {os.fspath(source)!r} is neither a file nor a preset ({presets})") from None
        except (OSError, TypeError, ValueError, RecursionError) as error:
            raise ConfigError(f"{path}: {error}") from error


def preset_names() -> list[str]:
    return sorted(path.stem for path in _PRESETS.glob("*.toml"))


def is_preset(source: object) -> bool:
    return isinstance(source, str) and source.lower() in preset_names()


def as_hardware(hardware: object) -> Hardware:
    if isinstance(hardware, str | os.PathLike):
        return Hardware.load(hardware)
    if not isinstance(hardware, Hardware | None):
        raise TypeError(f"hardware must be a Hardware, a preset's name or a file's path, not {hardware!r}")
    return hardware or Hardware.load(DEFAULT_PRESET)


def scaled(hardware: Hardware, speed: float) -> Hardware:
    """The same worker, with every step `speed` times as fast."""
    return replace(
        hardware,
        prefill_rate=hardware.prefill_rate * speed,
        decode_rate=hardware.decode_rate * speed,
        kv_read_rate=hardware.kv_read_rate * speed,
        step_overhead=hardware.step_overhead / speed,
    )


def with_capacity(hardware: Hardware, capacity: int) -> Hardware:
    """The same worker with more or less memory, of which its windows and states keep their shares."""
    share, windows, states = capacity / hardware.capacity, hardware.window_capacity, hardware.state_capacity
    return replace(
        hardware,
        capacity=capacity,
        window_capacity=windows and max(round(share * windows), hardware.window or 0),
        state_capacity=states and max(round(share * states), 1),
    )


def prefill_seconds(hardware: Hardware, start: NDArray[np.int64], end: NDArray[np.int64]) -> NDArray[np.float64]:
    """What computing prompts from position `start` to `end` adds to the steps that it is part of."""
    work: NDArray[np.float64] = (end - start) * (1 + (start + end) / (2 * hardware.attention_length))
    return work / hardware.prefill_rate
