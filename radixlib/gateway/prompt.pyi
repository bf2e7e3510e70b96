from collections.abc import Mapping
from typing import Any

def prompt_of(body: Mapping[str, Any]) -> str | list[int]: ...
