"""The stored format: as the manual gives it, as the first release wrote it, and damaged."""

import itertools
import random
import runpy
import struct

import pytest

from radixlib import RadixError, RoutingPolicy, UpdateError
from radixlib.routing._replicas.wire import with_checksum
from tests.support.manual import ROOT
from tests.support.routing.fleets import CACHE_AWARE, fleet, loads, matches, pick, tokens, warm
from tests.support.routing.stored import POLICIES, SAMPLES

PROMPTS = [
    ("a", tokens(1, 256), {}),
    ("b", list(range(128)), {"model": "m", "namespace": ("tenant", 7, b"salt", None)}),
    ("b", "Plain text. " * 64, {"namespace": "tenant"}),
    ("a", "A short one!", {}),
    ("c", "語" * 256 + "a" * 256 + "🙂" * 256, {}),
]
MANUAL = runpy.run_path(str(ROOT / "docs/examples/replica_format.py"))
digest, WORKER_A = MANUAL["digest"], MANUAL["text_digest"]("a")


def written(kind):
    """Updates with every kind of record, and a snapshot."""
    router = fleet(POLICIES[kind], replica="sample")
    for url, prompt, request in PROMPTS:
        with router.route(prompt, worker=url, routing_key=f"user-{url}", **request) as route:
            route.first_token(64)
    router.route(tokens(2, 128), worker="a").cancel()
    router.remember("resp_1", "c")
    with router.route(tokens(3, 128), worker="b"):
        return router.take_updates(), router.snapshot()


def record(kind, body, detail=0):
    return struct.pack("<IBBH", 8 + len(body), kind, detail, 0) + body


def batch(*records, version=1):
    body = b"".join(records)
    checked = struct.pack("<4Q", 48 + len(body), 5, 7, 1) + body
    return b"RXUP" + struct.pack("<IQ", version, digest(checked)) + checked


def start(number=1, length=128, uncached=128, prompt=b"", detail=0):
    return record(1, struct.pack("<QQII", number, WORKER_A, length, uncached) + prompt, detail)


@pytest.mark.parametrize(("kind", "reader"), list(itertools.product(POLICIES, repeat=2)))
@pytest.mark.parametrize("part", ["updates", "snapshot"])
def test_the_first_releases_bytes_are_read(kind, reader, part):
    router = fleet(POLICIES[reader], replica="reader")
    router.apply_updates((SAMPLES / f"format-1-{kind}.{part}").read_bytes())
    for url, prompt, request in PROMPTS:
        assert matches(router, prompt, **request) == {url: len(prompt) // (4 if isinstance(prompt, str) else 1)}
    assert (matches(router, tokens(2, 128)), matches(router, tokens(3, 128))) == ({}, {"b": 128})
    assert (loads(router), router.recall("resp_1")) == ({"a": 0, "b": part == "updates", "c": 0}, "c")
    if kind == reader == "blocks":
        assert [pick(router, routing_key=f"user-{url}") for url in "cab"] == ["c", "a", "b"]


def test_the_first_release_could_read_what_is_written_now():
    for part, now in zip(["updates", "snapshot"], written("blocks"), strict=True):
        then = (SAMPLES / f"format-1-blocks.{part}").read_bytes()
        assert (now[:8], now[16:32], now[40:]) == (then[:8], then[16:32], then[40:])  # the sender is drawn at random


def test_a_batch_made_from_the_manual_is_read_and_an_unknown_kind_is_skipped():
    prompt = tokens(1, 128)
    digests = MANUAL["opening_digest"](prompt[:64]), digest(struct.pack("<64I", *prompt[64:]))
    symbols = struct.pack("<QIIQQ", 0, 64, 65, *digests)
    router = fleet()
    router.apply_updates(batch(record(99, bytes(4000)), start(prompt=symbols, detail=8)))
    assert (loads(router)["a"], matches(router, prompt)) == (1, {"a": 128})
    router.apply_updates(bytearray(batch(record(3, struct.pack("<Q", 1), detail=0))))
    assert (loads(router)["a"], matches(router, prompt)) == (0, {})


@pytest.mark.parametrize(("url", "prompt", "request_"), PROMPTS, ids=range(len(PROMPTS)))
def test_the_manual_gives_the_space_of_a_prompt(url, prompt, request_):
    router = fleet(replica="語")
    warm(router, url, prompt, **request_)
    updates = router.take_updates()
    space = MANUAL["space"](isinstance(prompt, str), request_.get("model"), request_.get("namespace"))
    assert struct.unpack_from("<Q", updates, 24) == (MANUAL["text_digest"]("語"),)
    assert struct.unpack_from("<Q", updates, 48 + 32) == (space,)


class Own(RoutingPolicy):
    def select(self, workers, request):
        return workers[0]


@pytest.mark.parametrize("policy", [POLICIES["blocks"], *CACHE_AWARE, Own()], ids=range(6))
@pytest.mark.parametrize("length", [8, 100, 256, 1000])
@pytest.mark.parametrize("is_text", [True, False])
@pytest.mark.parametrize("name", ["secret", None])
def test_no_part_of_a_prompt_is_in_the_clear(policy, length, is_text, name):
    router = fleet(policy, ["http://secret"], replica=name)
    symbols = random.Random(0).choices(range(97, 123), k=length)
    prompt = bytes(symbols).decode() if is_text else symbols
    warm(router, "http://secret", prompt, model="secret", namespace="secret", routing_key="secret", adapter="secret")
    router.remember("secret", "http://secret")
    data = router.take_updates() + router.snapshot()
    assert b"secret" not in data
    for width, start in itertools.product("BHIQ", range(length - 3)):
        assert struct.pack(f"<4{width}", *symbols[start : start + 4]) not in data
    (peer := fleet(urls=["http://secret"])).apply_updates(data)
    assert matches(peer, prompt, model="secret", namespace="secret")


@pytest.mark.parametrize("policy", CACHE_AWARE)
def test_a_snapshot_has_no_digest_for_each_step_of_an_opening(policy):
    """From the digests of ever longer prefixes, a reader could work out one character after the other."""
    router, secret = fleet(policy), "my password is hunter2"
    for length in range(1, len(secret) + 1):
        warm(router, "a", secret[:length])
    digests = [struct.pack("<Q", MANUAL["opening_digest"](map(ord, secret[:n]))) for n in range(1, len(secret) + 1)]
    assert [digest in router.snapshot() for digest in digests] == [False] * (len(secret) - 1) + [True]


def test_a_policy_without_an_index_tells_nothing_of_the_prompt():
    router = fleet("least_load", replica="one")
    warm(router, "a", "secret " * 200)
    assert len(router.take_updates()) == 48 + 32 + 16 + 8


def test_every_flipped_byte_and_every_cut_is_refused_and_changes_nothing():
    updates, router = written("blocks")[0], fleet()
    for place in range(len(updates)):
        flipped = updates[:place] + bytes([updates[place] ^ 1 << place % 8]) + updates[place + 1 :]
        for damaged in flipped, updates[:place] or b"\0":
            with pytest.raises(UpdateError):
                router.apply_updates(updates + damaged)
    assert (router.stats().load, router.stats().index_size, router.recall("resp_1")) == (0, 0, None)
    assert issubclass(UpdateError, RadixError)
    assert issubclass(UpdateError, ValueError)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"{}", "not a router's updates"),
        (batch(version=2), "in format 2"),
        (batch(start())[:-8], "cut short"),
        (with_checksum(batch(start())[:-8]), "has a size of 32"),
        (batch(start(uncached=129)), "not one of its kind"),
        (batch(start(prompt=struct.pack("<QII", 0, 64, 2**20 + 1), detail=8)), "not one of its kind"),
        (batch(start(prompt=struct.pack("<QIIQ", 0, 0, 2, 0), detail=3)), "not one of its kind"),
        (batch(record(2, struct.pack("<QIf", 1, 0, float("nan")))), "not one of its kind"),
        (batch(record(3, bytes(8), detail=3)), "not one of its kind"),
        (batch(record(4, bytes(8))), "not one of its kind"),
    ],
    ids=range(10),
)
def test_the_error_names_the_cause(data, message):
    with pytest.raises(UpdateError, match=message):
        fleet().apply_updates(data)


@pytest.mark.parametrize("value", [None, "RXUP", 7])
def test_updates_are_bytes(value):
    with pytest.raises(TypeError, match="updates must be bytes"):
        fleet().apply_updates(value)
