"""Request ids."""

import os

from radixlib._core.arguments import brief


def request_id(prefix: str = "req-") -> str:
    """`prefix` and 24 hex digits from the system's random source, so forked servers never repeat each other."""
    if not isinstance(prefix, str):
        raise TypeError(f"prefix must be a str, not {brief(prefix)}")
    if not prefix.isprintable():  # the id goes into headers and logs
        raise ValueError(f"prefix must have no line break or control character, not {brief(prefix)}")
    return prefix + os.urandom(12).hex()
