"""The error for an optional dependency that is not installed."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Around the imports that an extra provides."""
    try:
        yield
    except ModuleNotFoundError as error:
        message = f"{error.name} is not installed; in the radixlib checkout, run: pip install '.[{extra}]'"
        raise ModuleNotFoundError(message, name=error.name) from None
