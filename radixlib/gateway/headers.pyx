"""Which headers a proxy passes on."""

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_GET_SIZE
from cpython.unicode cimport PyUnicode_DATA, PyUnicode_GET_LENGTH, PyUnicode_KIND
from libc.stdint cimport uint32_t

from radixlib._core.arguments cimport brief


cdef frozenset HOP_BY_HOP = frozenset(
    "connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer trailers "
    "transfer-encoding upgrade host content-length".split()
)

# By first letter, a bit for each length that such a name has. Most headers pass on this alone, never lower-cased.
cdef uint32_t suspect_lengths[32]
for known in HOP_BY_HOP:
    suspect_lengths[ord(known[0]) & 31] |= 1 << len(known)
del known


def forwardable_headers(headers):
    """The headers of a request or response without those that concern only one connection.

    Drops the hop-by-hop headers, all that `Connection` names, and `Host` and `Content-Length`, which the next sender
    sets for itself. Names may be str or bytes, in any letter case. A dict gives a dict. Any other mapping, or an
    iterable of pairs, gives a list of pairs, so that a repeated header stays repeated.
    """
    cdef set named = set()
    cdef dict kept
    if type(headers) is dict:
        kept = (<dict>headers).copy()
        for name, value in (<dict>headers).items():
            if is_hop_by_hop(name, value, named):
                kept.pop(name, None)
        return {name: value for name, value in kept.items() if folded(name) not in named} if named else kept

    cdef list pairs = []
    for pair in pairs_of(headers):
        if not isinstance(pair, (tuple, list)) or len(pair) != 2:
            raise TypeError(f"headers must be a mapping or (name, value) pairs, not one {type(pair).__name__}")
        name, value = pair
        if not is_hop_by_hop(name, value, named):
            pairs.append(pair if type(pair) is tuple else (name, value))
    if named:
        pairs = [pair for pair in pairs if folded(pair[0]) not in named]
    return dict(pairs) if isinstance(headers, dict) else pairs


cdef object pairs_of(object headers):
    if type(headers) is list:
        return headers
    # httpx joins repeated headers in `items`, and keeps them apart in `multi_items`.
    items = getattr(headers, "multi_items", None) or getattr(headers, "items", None)
    if items is not None:
        return items()
    if not hasattr(headers, "__iter__"):
        raise TypeError(f"headers must be a mapping or (name, value) pairs, not {type(headers).__name__}")
    return headers


cdef bint is_hop_by_hop(object name, object value, set named) except -1:
    """Also adds to `named` the further headers that a `Connection` header lists."""
    cdef Py_ssize_t length
    cdef const char* letters
    if isinstance(name, str):
        if PyUnicode_KIND(name) != 1:
            return False
        letters, length = <const char*>PyUnicode_DATA(name), PyUnicode_GET_LENGTH(name)
    elif isinstance(name, bytes):
        letters, length = PyBytes_AS_STRING(name), PyBytes_GET_SIZE(name)
    else:
        raise TypeError(f"a header's name must be a str or bytes, not {brief(name)}")
    if length > 31 or not suspect_lengths[letters[0] & 31] >> length & 1:
        return False
    cdef str lower = folded(name)
    if lower == "connection":
        for option in folded(value).split(","):
            option = option.strip()
            if option not in HOP_BY_HOP and option != "close":
                named.add(option)
    return lower in HOP_BY_HOP


cdef str folded(object text):
    if isinstance(text, bytes):
        text = bytes.decode(text, "latin-1")
    if not isinstance(text, str):
        raise TypeError(f"the Connection header must be a str or bytes, not {brief(text)}")
    return str.lower(text)
