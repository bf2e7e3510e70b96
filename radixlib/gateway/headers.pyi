from collections.abc import Iterable, Mapping
from typing import TypeVar, overload

_Name = TypeVar("_Name", bound=str | bytes)
_Value = TypeVar("_Value")

@overload
def forwardable_headers(headers: dict[_Name, _Value]) -> dict[_Name, _Value]:  # type: ignore[overload-overlap]
    """The headers of a request or response without those that concern only one connection.

    Drops the hop-by-hop headers, all that `Connection` names, and `Host` and `Content-Length`, which the next sender
    sets for itself. Names may be str or bytes, in any letter case. A dict gives a dict. Any other mapping, or an
    iterable of pairs, gives a list of pairs, so that a repeated header stays repeated.
    """

@overload
def forwardable_headers(headers: Mapping[_Name, _Value]) -> list[tuple[_Name, _Value]]:
    """The headers of a request or response without those that concern only one connection.

    Drops the hop-by-hop headers, all that `Connection` names, and `Host` and `Content-Length`, which the next sender
    sets for itself. Names may be str or bytes, in any letter case. A dict gives a dict. Any other mapping, or an
    iterable of pairs, gives a list of pairs, so that a repeated header stays repeated.
    """

@overload
def forwardable_headers(headers: Iterable[tuple[_Name, _Value]]) -> list[tuple[_Name, _Value]]:
    """The headers of a request or response without those that concern only one connection.

    Drops the hop-by-hop headers, all that `Connection` names, and `Host` and `Content-Length`, which the next sender
    sets for itself. Names may be str or bytes, in any letter case. A dict gives a dict. Any other mapping, or an
    iterable of pairs, gives a list of pairs, so that a repeated header stays repeated.
    """
