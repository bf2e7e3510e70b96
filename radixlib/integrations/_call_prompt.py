"""Finding the prompt among the arguments of a call, whose types are the caller's own."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from radixlib.gateway import prompt_of


def prompt_of_call(arguments: Sequence[Any]) -> str | list[int]:
    """That of the first argument that has one, or "". Any object may have a `text`, so plain values go first."""
    for read in (_read_value, _read_object):
        for argument in arguments:
            with suppress(TypeError, ValueError, RecursionError):  # to refuse a bad request is the callee's business
                if prompt := read(argument):
                    return prompt
    return ""


def _read_value(value: Any) -> str | list[int]:
    if hasattr(value, "model_dump"):
        value = value.model_dump(mode="json", exclude_none=True)
    elif hasattr(value, "tolist") and getattr(value, "ndim", 1) == 1:  # an array or a tensor
        value = value.tolist()
    if hasattr(value, "_fields"):  # a named tuple is a body, and not a batch of prompts
        value = value._asdict()
    return prompt_of(value if isinstance(value, Mapping) else {"prompt": value})


def _read_object(value: Any) -> str | list[int]:
    body = value if isinstance(value, dict) else _attributes_of(value)
    try:
        return prompt_of(body)
    except (TypeError, ValueError):  # its messages may be objects too
        return prompt_of(json.loads(json.dumps(body, default=_as_json)))


def _attributes_of(value: Any) -> dict[str, Any]:
    """Other properties than the two usual ones are left alone, since they may do anything."""
    slots = [name for cls in type(value).__mro__ for name in getattr(cls, "__slots__", ())]
    names = [*getattr(value, "__dict__", ()), *slots, "messages", "prompt"]
    found = {name: getattr(value, name, None) for name in names if not name.startswith("_")}
    return {name: field for name, field in found.items() if field is not None}


def _as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else _attributes_of(value)
