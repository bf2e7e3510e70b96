from collections.abc import Iterable, Mapping
from typing import TypeVar, overload

_Name = TypeVar("_Name", bound=str | bytes)
_Value = TypeVar("_Value")

@overload
def forwardable_headers(headers: dict[_Name, _Value]) -> dict[_Name, _Value]: ...  # type: ignore[overload-overlap]
@overload
def forwardable_headers(headers: Mapping[_Name, _Value]) -> list[tuple[_Name, _Value]]: ...
@overload
def forwardable_headers(headers: Iterable[tuple[_Name, _Value]]) -> list[tuple[_Name, _Value]]: ...
