"""The prefix cache and cache-aware router of LLM serving."""

from radixlib.errors import (
    CapacityError,
    ConfigError,
    EventError,
    LockError,
    NoWorkerError,
    RadixError,
    StaleNodeError,
    TraceError,
)

__all__ = [
    "CapacityError",
    "ConfigError",
    "EventError",
    "LockError",
    "NoWorkerError",
    "RadixError",
    "StaleNodeError",
    "TraceError",
]
