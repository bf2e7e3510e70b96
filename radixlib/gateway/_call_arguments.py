"""Finding the prompt among the arguments of a call, whose types are the caller's own."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from radixlib.gateway.arguments import route_arguments


def route_arguments_of_call(arguments: Sequence[Any], adapter: str | None = None) -> dict[str, Any]:
    """Those of the first argument that has a prompt. Any object may have a `text`, so plain values go first."""
    for read in (_as_body, _fields_of, _plain_fields_of):
        for argument in arguments:
            with suppress(TypeError, ValueError, RecursionError):  # to refuse a bad request is the callee's business
                if (found := route_arguments(read(argument), adapter=adapter))["prompt"]:
                    return found
    return route_arguments({}, adapter=adapter)


def _as_body(value: Any) -> Mapping[str, Any]:
    if hasattr(value, "model_dump"):
        value = value.model_dump(mode="json", exclude_none=True)
    elif hasattr(value, "tolist") and getattr(value, "ndim", 1) == 1:  # an array or a tensor
        value = value.tolist()
    if hasattr(value, "_fields"):  # a named tuple is a body, and not a batch of prompts
        value = value._asdict()
    return value if isinstance(value, Mapping) else {"prompt": value}


def _fields_of(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, dict) else _attributes_of(value)


def _plain_fields_of(value: Any) -> Mapping[str, Any]:
    """For an object whose messages are objects too."""
    plain: dict[str, Any] = json.loads(json.dumps(_fields_of(value), default=_as_json))
    return plain


def _attributes_of(value: Any) -> dict[str, Any]:
    """Other properties than the two usual ones are left alone, since they may do anything."""
    slots = [name for cls in type(value).__mro__ for name in getattr(cls, "__slots__", ())]
    names = [*getattr(value, "__dict__", ()), *slots, "messages", "prompt"]
    found = {name: getattr(value, name, None) for name in names if not name.startswith("_")}
    return {name: field for name, field in found.items() if field is not None}


def _as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else _attributes_of(value)
