"""Which headers a proxy passes on."""

from collections.abc import Iterable

from radixlib._core.arguments import brief


cdef frozenset HOP_BY_HOP = frozenset(
    """connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer trailers
    transfer-encoding upgrade host content-length""".split()
)


def forwardable_headers(headers):
    """The headers of a request or response without those that concern only one connection.

    Drops the hop-by-hop headers, all that `Connection` names, and `Host` and `Content-Length`, which the next sender
    sets for itself. Names may be str or bytes, in any letter case. A dict gives a dict. Any other mapping, or an
    iterable of pairs, gives a list of pairs, so that a repeated header stays repeated.
    """
    cdef list rows = []
    cdef frozenset dropped = HOP_BY_HOP
    for pair in pairs_of(headers):
        if not isinstance(pair, (tuple, list)) or len(pair) != 2:
            raise TypeError(f"headers must be a mapping or (name, value) pairs, not one {type(pair).__name__}")
        name, value = pair
        folded = folded_text(name, "a header's name")
        if folded == "connection":
            dropped = dropped.union([one.strip() for one in folded_text(value, "the Connection header").split(",")])
        rows.append((folded, name, value))
    kept = [(name, value) for folded, name, value in rows if folded not in dropped]
    return dict(kept) if isinstance(headers, dict) else kept


cdef object pairs_of(object headers):
    if type(headers) is list:
        return headers
    # httpx joins repeated headers in `items`, and keeps them apart in `multi_items`.
    items = getattr(headers, "multi_items", None) or getattr(headers, "items", None)
    if items is None and not isinstance(headers, Iterable):
        raise TypeError(f"headers must be a mapping or (name, value) pairs, not {type(headers).__name__}")
    return headers if items is None else items()


cdef object folded_text(object text, str what):
    if not isinstance(text, (str, bytes)):
        raise TypeError(f"{what} must be a str or bytes, not {brief(text)}")
    return (text.decode("latin-1") if isinstance(text, bytes) else text).lower()
