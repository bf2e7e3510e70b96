"""Which headers a proxy passes on."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar, overload

from radixlib._core.arguments import brief

_Name = TypeVar("_Name", bound=str | bytes)
_Value = TypeVar("_Value")

_HOP_BY_HOP = frozenset(
    """connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer trailers
    transfer-encoding upgrade host content-length""".split()  # noqa: SIM905
)


@overload
def forwardable_headers(headers: dict[_Name, _Value]) -> dict[_Name, _Value]: ...  # type: ignore[overload-overlap]
@overload
def forwardable_headers(headers: Mapping[_Name, _Value]) -> list[tuple[_Name, _Value]]: ...
@overload
def forwardable_headers(headers: Iterable[tuple[_Name, _Value]]) -> list[tuple[_Name, _Value]]: ...
def forwardable_headers(headers: Any) -> Any:
    """The headers of a request or response without those that concern only one connection.

    Drops the hop-by-hop headers, all that `Connection` names, and `Host` and `Content-Length`, which the next sender
    sets for itself. Names may be str or bytes, in any letter case. A dict gives a dict. Any other mapping, or an
    iterable of pairs, gives a list of pairs, so that a repeated header stays repeated.
    """
    rows, dropped = [], _HOP_BY_HOP
    for pair in _pairs_of(headers):
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"headers must be a mapping or (name, value) pairs, not one {type(pair).__name__}")
        name, value = pair
        folded = name.lower() if type(name) is str else _folded(name, "a header's name")
        if folded == "connection":
            dropped = dropped.union(map(str.strip, _folded(value, "the Connection header").split(",")))
        rows.append((folded, name, value))
    kept = [(name, value) for folded, name, value in rows if folded not in dropped]
    return dict(kept) if isinstance(headers, dict) else kept


def _pairs_of(headers: Any) -> list[Any]:
    # httpx joins repeated headers in `items`, and keeps them apart in `multi_items`.
    items = getattr(headers, "multi_items", None) or getattr(headers, "items", None)
    if items is None and not isinstance(headers, Iterable):
        raise TypeError(f"headers must be a mapping or (name, value) pairs, not {type(headers).__name__}")
    return list(headers if items is None else items())


def _folded(text: object, what: str) -> str:
    if not isinstance(text, str | bytes):
        raise TypeError(f"{what} must be a str or bytes, not {brief(text)}")
    return (text.decode("latin-1") if isinstance(text, bytes) else text).lower()
