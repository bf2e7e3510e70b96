from collections.abc import Mapping
from typing import Any

def prompt_of(body: Mapping[str, Any], *, media_chars: int = 0) -> str | list[int]: ...
