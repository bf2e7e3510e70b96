import random
import re
from collections import OrderedDict

import pytest
from multidict import CIMultiDict

from radixlib.gateway import forwardable_headers, request_id

DROPPED = [
    *["Connection", "Keep-Alive", "Proxy-Authenticate", "Proxy-Authorization", "Proxy-Connection", "TE", "Trailer"],
    *["Transfer-Encoding", "Upgrade", "Host", "Content-Length"],
]
KEPT = dict.fromkeys(["Authorization", "Content-Type", "Content-Encoding", "Tk", "Hosx", "", "名", "x" * 40], "1")


@pytest.mark.parametrize("spell", [str, str.lower, str.upper, str.swapcase])
@pytest.mark.parametrize("kind", [dict, OrderedDict])
def test_hop_by_hop_headers_go_in_any_letter_case(spell, kind):
    headers = kind({**{spell(name): "close" for name in DROPPED}, **KEPT})
    assert forwardable_headers(headers) == KEPT
    assert len(headers) == len(DROPPED) + len(KEPT)


def test_headers_that_connection_names_go_too():
    headers = {"X-Early": "1", "Connection": "keep-alive, x-early ,X-LATE", "x-late": "2", "Accept": "*/*"}
    assert forwardable_headers(headers) == {"Accept": "*/*"}
    assert forwardable_headers([[k.encode(), v.encode()] for k, v in headers.items()]) == [(b"Accept", b"*/*")]


def test_repeated_headers_stay_in_order():
    pairs = [("Set-Cookie", "a=1"), ("Upgrade", "h2c"), ("Set-Cookie", "b=2")]
    for headers in (pairs, iter(pairs), CIMultiDict(pairs)):
        assert forwardable_headers(headers) == [("Set-Cookie", "a=1"), ("Set-Cookie", "b=2")]


@pytest.mark.parametrize("headers", [None, "ab", ["ab"], [("a", "b", "c")], {1: "a"}, {"Connection": None}])
def test_what_is_no_set_of_headers_is_refused(headers):
    with pytest.raises(TypeError, match="header"):
        forwardable_headers(headers)


def test_request_ids_do_not_repeat_even_under_one_seed():
    ids = set()
    for _ in range(1000):
        random.seed(0)
        ids.add(request_id("chatcmpl-"))
    assert len(ids) == 1000
    assert all(re.fullmatch("chatcmpl-[0-9a-f]{24}", one) for one in ids)


def test_a_request_id_cannot_start_another_header():
    with pytest.raises(ValueError, match="prefix"):
        request_id("a\r\nX-Admin: 1")
    with pytest.raises(TypeError, match="prefix"):
        request_id(b"a")
