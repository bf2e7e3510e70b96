"""An argument that another thread changes during a call may be refused or read as a mix, but breaks nothing."""

import contextlib
import itertools

import numpy as np
import pytest

from radixlib import CacheManager, EventIndex, PrefixIndex, RadixCache, with_media
from radixlib.events import BlockRemoved, BlockStored
from radixlib.gateway import DoneScanner, forwardable_headers, prompt_of
from tests.support.racing import ROUNDS, meddling, race
from tests.support.routing.fleets import fleet

LENGTH = 64


def changing_list():
    tokens = []

    def change():
        tokens.extend(range(1000, 1000 + LENGTH))
        tokens.reverse()
        tokens[0] = np.int32(1)
        tokens.clear()

    return tokens, change


def changing_array(dtype):
    """Seen many times over, so that NumPy writes it for long, and without the GIL."""
    tokens = np.zeros(LENGTH, dtype)
    contents = np.random.default_rng(0).integers(2, size=(20_000, LENGTH), dtype=dtype)
    repeated = np.lib.stride_tricks.as_strided(tokens, contents.shape, (0, tokens.itemsize))
    return tokens, lambda: np.copyto(repeated, contents)


SOURCES = {"list": changing_list, "int32": lambda: changing_array(np.int32), "int64": lambda: changing_array(np.int64)}


@pytest.fixture(params=SOURCES)
def tokens(request):
    tokens, change = SOURCES[request.param]()
    with meddling(change):
        yield tokens


def test_a_cache_stays_whole(tokens):
    cache, slots = RadixCache(), itertools.count(0, LENGTH)

    def step(_):
        first = next(slots)
        with contextlib.suppress(ValueError):
            cache.insert(tokens, range(first, first + LENGTH))
        cache.match_prefix(tokens)
        cache.check()
        cache.evict(cache.total_size - 4 * LENGTH if cache.total_size > 4 * LENGTH else 0)

    race(step)


def test_a_manager_stays_whole(tokens):
    manager = CacheManager(8 * LENGTH, eviction="adaptive")

    def step(_):
        with contextlib.suppress(ValueError), manager.acquire(tokens) as lease:
            lease.extend(tokens)
            lease.commit(lease.length)
        manager.check()

    race(step)
    assert manager.available_size == 8 * LENGTH


@pytest.mark.parametrize("policy", ["cache_aware", "least_delay"])
def test_a_router_and_an_index_stay_whole(tokens, policy):
    router, index = fleet(policy, capacity=2 * LENGTH), PrefixIndex(4 * LENGTH)

    def step(_):
        with contextlib.suppress(ValueError):
            router.route(tokens).release()
            index.insert(tokens, "a")
        index.match(tokens)
        router.check()
        index.check()

    race(step)
    assert router.stats().load == 0


@pytest.mark.parametrize("form", [list, np.int32, np.uint32, np.int64])
def test_events_and_media_take_a_copy(form):
    ids = form([1, 2, 3])
    stored, removed, keyed = BlockStored(ids, None, ids, 1), BlockRemoved(ids), with_media(ids, [])
    ids[:] = [7, 8, 9]
    assert stored.token_ids == list(stored.block_hashes) == list(removed.block_hashes) == keyed.tolist() == [1, 2, 3]


def test_an_event_index_stays_whole(tokens):
    index = EventIndex()

    def step(_):
        with contextlib.suppress(ValueError):
            index.apply("a", [BlockStored(tokens, None, tokens, 1), BlockRemoved(tokens)])
            with_media(tokens, [(0, 2, b"digest")])
        index.match(tokens)
        index.check()

    race(step)


def test_the_gateway_helpers_survive():
    parts, message, pair, chunk = [], {}, [], bytearray()
    body = {"messages": [message, {"role": "user", "content": parts}], "tools": [message, parts]}

    def change():
        parts.extend([{"type": "text", "text": "x" * len(parts)}, "y" * LENGTH] * 8)
        message.update(role="user", content="z" * LENGTH, connection="close")
        pair[:] = ["connection", "x" * LENGTH]
        with contextlib.suppress(BufferError):
            chunk[:] = b"" if chunk else b"data: N\n" * LENGTH
        for container in parts, message, pair:
            container.clear()

    def step(_):
        # What Python's own loops and unpacking raise for a container that changes, or a refusal of what was read.
        for call in (
            lambda: prompt_of(body),
            lambda: prompt_of({"prompt": parts}),
            lambda: forwardable_headers(message),
            lambda: forwardable_headers([pair] * 8),
        ):
            with contextlib.suppress(RuntimeError, IndexError, TypeError, ValueError):
                call()
        assert not DoneScanner().feed(chunk)

    with meddling(change):
        race(step, rounds=4 * ROUNDS)
