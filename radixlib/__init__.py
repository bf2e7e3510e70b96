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
from radixlib.routing.event_index import EventIndex

__all__ = [
    "CapacityError",
    "ConfigError",
    "EventError",
    "EventIndex",
    "LockError",
    "NoWorkerError",
    "RadixError",
    "StaleNodeError",
    "TraceError",
]
