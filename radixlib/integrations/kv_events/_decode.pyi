from collections.abc import Callable
from typing import Any

from radixlib.events import KVEvent

def decode(
    payload: object, parse: Callable[[bytes], Any]
) -> tuple[float, list[KVEvent], int | None, tuple[str, ...]]: ...
