"""The library's own errors. A wrong type is a plain `TypeError`, and a wrong value a plain `ValueError`."""


class RadixError(Exception):
    """Base of every error below. Raised as it is when a callback re-enters the object that called it."""


class LockError(RadixError):
    """A lock, lease or transfer was used that is not held, or no longer held."""


class StaleNodeError(RadixError):
    """A node handle was used after its end was evicted or its cache reset, or in another cache."""


class CapacityError(RadixError):
    """There is no room for the request now. Nothing was lost, so it can be tried again."""


class NoWorkerError(RadixError):
    """No worker is eligible for the request."""

    overloaded: bool = False
    """Whether a worker would be eligible but for its `max_load`. A proxy then answers 429, and otherwise 503."""


class ConfigError(RadixError, ValueError):
    """A policy spec, configuration file or launch flag is wrong."""


class TraceError(RadixError, ValueError):
    """A trace cannot be read. The message names the file, the line and the cause."""


class EventError(RadixError, ValueError):
    """A KV event or its payload is malformed."""


class UpdateError(RadixError, ValueError):
    """The bytes from another replica are damaged, or in a format that this release does not read."""
