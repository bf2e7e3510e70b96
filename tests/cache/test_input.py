"""Every way to give ids, and every way to give them wrongly."""

import array

import numpy as np
import pytest

from radixlib import CacheManager, DecLockRefParams, HostTier, RadixCache, with_media
from tests.support.cache.kinds import Kind, books, settle, store

IDS = [3, 5, 7, 9, 11]


class Tensor:
    def __array__(self, dtype=None, copy=None):
        return np.array(IDS)


class GpuTensor:
    def __array__(self, dtype=None, copy=None):
        raise TypeError("copy it to the CPU first")


def unaligned(dtype):
    return np.frombuffer(b"\0" + np.array(IDS, dtype).tobytes(), dtype, offset=1)


DTYPES = [order + kind + width for order in "<>" for kind in "iu" for width in "1248"]
FORMS = {
    "list": IDS,
    "tuple": tuple(IDS),
    "range": range(3, 12, 2),
    "scalars": list(np.array(IDS)),
    "tensor": Tensor(),
    "memoryview": memoryview(array.array("i", IDS)),
    "subclass": np.array(IDS).view(type("Subclass", (np.ndarray,), {})),
    **{f"array {code}": array.array(code, IDS) for code in "bBhHiIlLqQ"},
    **{dtype: np.array(IDS, dtype) for dtype in DTYPES},
    **{f"read-only {dtype}": np.frombuffer(np.array(IDS, dtype).tobytes(), dtype) for dtype in DTYPES},
    **{f"strided {dtype}": np.repeat(np.array(IDS, dtype), 3)[::3] for dtype in DTYPES},
    **{f"reversed {dtype}": np.array(IDS[::-1], dtype)[::-1] for dtype in DTYPES},
    **{f"unaligned {dtype}": unaligned(dtype) for dtype in DTYPES},
}


@pytest.mark.parametrize("ids", FORMS.values(), ids=FORMS)
def test_every_form_reads_alike(ids):
    cache = RadixCache(window=8)
    cache.insert(ids, ids, window_slots=ids)
    for tokens in ids, IDS:
        match = cache.match_prefix(tokens)
        assert match.slots.tolist() == match.window_slots.tolist() == with_media(tokens, []).tolist() == IDS
    manager = CacheManager(16)
    with manager.acquire(ids) as lease:
        lease.extend(ids)
        lease.commit(10)
    assert manager.cache.peek(IDS + IDS) == 10


@pytest.mark.parametrize("form", [list, np.array, lambda ids: np.array(ids, np.uint32)])
def test_the_largest_ids(form):
    cache = RadixCache()
    cache.insert(form([2**32 - 1, 2**31]), form([2**31 - 1, 0]))
    assert cache.match_prefix([2**32 - 1, 2**31]).slots.tolist() == [2**31 - 1, 0]
    assert cache.peek([2**32 - 1, 0]) == 1


@pytest.mark.parametrize("empty", [[], (), range(0), np.array([]), array.array("i")], ids=repr)
def test_no_tokens(empty):
    cache = RadixCache()
    assert cache.insert(empty, empty).node == cache.match_prefix(empty).node
    assert cache.node_count == 0


BAD_IDS = {
    "negative": ([1, -1], ValueError, r"\[1\].*-1"),
    "oversized": ([1, 2**32], ValueError, r"\[1\].*4294967296"),
    "huge": ([1, 10**5000], ValueError, r"\[1\]"),
    "negative int8": (np.array([1, -1], np.int8), ValueError, r"\[1\].*-1"),
    "negative int32": (np.array([1, -1], np.int32), ValueError, r"\[1\].*-1"),
    "oversized uint64": (np.array([1, 2**63], np.uint64), ValueError, r"\[1\]"),
    "negative range": (range(0, -2, -1), ValueError, r"\[1\].*-1"),
    "float": ([1, 2.0], TypeError, r"\[1\].*2\.0"),
    "bool": ([1, True], TypeError, r"\[1\].*True"),
    "None inside": ([1, None], TypeError, r"\[1\].*None"),
    "nested": ([[1, 2], [3, 4]], TypeError, r"\[0\]"),
    "float array": (np.array([1.0, 2.0]), TypeError, "float64"),
    "bool array": (np.array([True, False]), TypeError, "bool"),
    "batch": (np.array([[1, 2]]), ValueError, r"\(1, 2\)"),
    "scalar": (np.int32(1), ValueError, "dimension"),
    "text": ("ab", TypeError, "str"),
    "bytes": (b"ab", TypeError, "bytes"),
    "set": ({1, 2}, TypeError, "set"),
    "GPU tensor": (GpuTensor(), TypeError, "CPU"),
    "endless range": (range(2**70), ValueError, "limit of 67,108,864"),
    "long array": (np.broadcast_to(np.int8(1), 2**26 + 1), ValueError, "limit of 67,108,864"),
}


@pytest.fixture
def world():
    """A cache and a manager with every option. Afterwards, nothing in them may have changed."""
    kind = Kind(True, True, "write_through")
    cache, manager = kind.cache(2), kind.manager(64, 2)
    node = store(cache, kind, [1, 2, 3, 4], namespace="a").node
    settle(cache)
    with manager.acquire(range(9)) as lease:
        lease.commit(4)

        def state():
            manager.check()
            figures = lease.length, lease.room, lease.committed, node.hit_count, node.last_access
            return books(cache), books(manager.cache), manager.free_size, figures

        before = state()
        yield cache, node, manager, lease
        assert state() == before


@pytest.mark.parametrize(("ids", "error", "message"), BAD_IDS.values(), ids=BAD_IDS)
def test_bad_ids(world, ids, error, message):
    cache, node, manager, lease = world
    for name, call in (
        ("tokens", cache.match_prefix),
        ("tokens", cache.peek),
        ("tokens", lambda ids: cache.insert(ids, [8])),
        ("slots", lambda ids: cache.insert([5, 6, 7, 8], ids)),
        ("window_slots", lambda ids: cache.insert([5, 6, 7, 8], [8, 9], window_slots=ids)),
        ("tokens", lambda ids: manager.acquire(ids, session="new")),
        ("tokens", manager.load_back),
        ("tokens", lease.extend),
        ("tokens", lambda ids: cache.count_request(node, ids)),
        ("slots", cache.invalidate),
        ("slots", manager.invalidate),
    ):
        with pytest.raises(error, match=f"^{name}.*{message}"):
            call(ids)


BAD_CALLS = [
    (lambda cache, **_: cache.insert(range(4), [8]), ValueError, "slots has 1"),
    (lambda cache, **_: cache.insert(range(4), [7, 8, 9]), ValueError, "slots has 3"),
    (lambda cache, **_: cache.insert(range(2), [2**31]), ValueError, "2147483648"),
    (lambda cache, **_: cache.insert(range(2), np.array([2**31], np.uint32)), ValueError, "2147483648"),
    (lambda cache, **_: cache.insert(range(2), None), TypeError, "slots"),
    (lambda cache, **_: cache.insert(range(2), [8], window_slots=[1, 2]), ValueError, "window_slots has 2"),
    (lambda cache, **_: cache.insert(range(3), [8], state=1), ValueError, "state"),
    (lambda cache, **_: cache.insert(range(2), [8], state=-1), ValueError, "state"),
    (lambda cache, **_: cache.insert(range(2), [8], priority=0.5), TypeError, "priority"),
    (lambda cache, **_: cache.insert(range(2), [8], priority=2**63), ValueError, "priority"),
    (lambda cache, **_: cache.insert(range(2), [8], after=0), TypeError, "after"),
    (lambda cache, node, **_: cache.insert(range(2), [8], "b", after=node), ValueError, "namespace 'b'"),
    (lambda cache, **_: cache.insert(range(2), [8], 1.0), TypeError, "namespace"),
    (lambda cache, **_: cache.match_prefix([1], True), TypeError, "namespace"),
    (lambda cache, **_: cache.peek([1], ("a", ["b"])), TypeError, "namespace"),
    (lambda cache, **_: cache.peek([1], (0,) * 1025), ValueError, "1024 parts"),
    (lambda cache, **_: cache.peek([1], (((((((((0,),),),),),),),),)), ValueError, "8 deep"),
    (lambda cache, **_: cache.match_prefix([1, 2], "a", count=None), TypeError, "count"),
    (lambda cache, **_: cache.evict(-1), ValueError, "num_tokens.*-1"),
    (lambda cache, **_: cache.evict(1.0), TypeError, "num_tokens"),
    (lambda cache, **_: cache.evict(2, window_tokens=-1), ValueError, "window_tokens"),
    (lambda cache, **_: cache.evict(2, states=None), TypeError, "states"),
    (lambda cache, **_: cache.inc_lock_ref(None), TypeError, "node"),
    (lambda cache, node, **_: cache.dec_lock_ref(node, 0), TypeError, "params"),
    (lambda cache, node, **_: cache.load_back(node, [8]), ValueError, "slots has 1"),
    (lambda **_: DecLockRefParams(swa_uuid_for_lock="a"), TypeError, "swa_uuid_for_lock"),
    (lambda manager, **_: manager.acquire([1], max_cached=-1), ValueError, "max_cached"),
    (lambda manager, **_: manager.acquire([1], allocate=-1), ValueError, "allocate"),
    (lambda manager, **_: manager.acquire([1], headroom=0.1), TypeError, "headroom"),
    (lambda manager, **_: manager.acquire([1], lookahead=-1), ValueError, "lookahead"),
    (lambda manager, **_: manager.acquire([1], session=[]), TypeError, "session"),
    (lambda manager, **_: manager.release_session([]), TypeError, "session"),
    (lambda lease, **_: lease.commit(10), ValueError, "n is 10"),
    (lambda lease, **_: lease.commit(5, checkpoint=True), ValueError, "end with a page"),
    (lambda lease, **_: lease.commit(2, checkpoint=True), ValueError, "behind"),
    (lambda lease, **_: lease.truncate(3), ValueError, "4 tokens are committed"),
    (lambda lease, **_: lease.truncate(10), ValueError, "n is 10"),
    (lambda lease, **_: lease.reserve(-1), ValueError, "-1"),
    (lambda lease, **_: lease.reserve(1, headroom=-1), ValueError, "headroom"),
    (lambda lease, **_: lease.reserve(2**26), ValueError, "limit"),
    (lambda **_: RadixCache().insert([1], [1], window_slots=[1]), ValueError, "no window"),
    (lambda **_: RadixCache().insert([1], [1], state=1), ValueError, "not recurrent"),
    (lambda **_: RadixCache(page_size=0), ValueError, "page_size"),
    (lambda **_: RadixCache(window=0), ValueError, "window"),
    (lambda **_: RadixCache(sharing="no"), TypeError, "sharing"),
    (lambda **_: RadixCache(host=64), TypeError, "HostTier"),
    (lambda **_: RadixCache(4, host=HostTier(3)), ValueError, "capacity"),
    (lambda **_: HostTier(64, "write_bak"), ValueError, "did you mean 'write_back'"),
    (lambda **_: CacheManager(3, page_size=4), ValueError, "capacity"),
    (lambda **_: CacheManager(4, stable_slots="yes"), TypeError, "stable_slots"),
    (lambda **_: CacheManager(1e6), TypeError, "capacity"),
    (lambda **_: CacheManager(4, first_slot=2**31 - 3), ValueError, "capacity"),
    (lambda **_: CacheManager(4, window=2), ValueError, "window_capacity"),
    (lambda **_: CacheManager(4, state_capacity=2), ValueError, "recurrent"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS)
def test_bad_calls(world, call, error, message):
    with pytest.raises(error, match=message):
        call(**dict(zip(["cache", "node", "manager", "lease"], world, strict=True)))


def test_the_largest_amounts_do_not_overflow():
    most, kind = 2**63 - 1, Kind(True, True)
    cache, manager = kind.cache(2), kind.manager(8, 2)
    store(cache, kind, range(4), priority=most)
    assert cache.evict(window_tokens=most).window_tokens == 4
    assert len(cache.evict(states=most).states) == 1
    assert cache.evict(most).num_tokens == 4
    with manager.acquire(range(4), max_cached=most, allocate=most) as lease:
        lease.commit(4)
    manager.evict(most)
    assert manager.free_size == 8


class Meddling:
    """An id that runs code while it is read."""

    def __init__(self, meddle):
        self.meddle = meddle

    def __index__(self):
        self.meddle()
        return 2


def test_a_list_that_is_emptied_while_it_is_read():
    cache, tokens = RadixCache(), [1]
    tokens += [Meddling(tokens.clear), *range(3, 1000)]
    cache.insert(tokens, range(999))
    assert cache.peek(range(1, 1000)) == 999


@pytest.mark.parametrize("bad", [-1, 2**32 + 3])
@pytest.mark.parametrize("position", [0, 3, 4, 9, 10])
@pytest.mark.parametrize("eviction", ["lru", "adaptive"])
def test_a_64_bit_id_is_checked_wherever_it_stands(eviction, position, bad):
    """Such ids are not copied first, so each step checks its own: the match, the new pages and the partial page."""
    cache, manager = RadixCache(2, eviction), CacheManager(64, 2, eviction)
    cache.insert(range(6), range(3))
    with manager.acquire(range(6)) as lease:
        lease.commit(6)
    tokens, before = array.array("q", range(11)), (books(cache), books(manager.cache))
    tokens[position] = bad
    inserts = [lambda ids: cache.insert(ids, range(5)), lambda ids: cache.insert(ids, [0, 7, 2, 8, 9])]
    for call in cache.peek, cache.match_prefix, manager.acquire, *inserts:
        with pytest.raises(ValueError, match=rf"tokens\[{position}\].*{bad}"):
            call(tokens)
    assert (books(cache), books(manager.cache)) == before
    tokens.append(0)  # an array cannot grow while anyone holds its buffer


def test_slots_that_are_spoilt_after_they_were_checked():
    cache, slots = RadixCache(), np.array([5, 6], np.int32)
    cache.insert([1, Meddling(lambda: slots.fill(-1))], slots)
    assert cache.match_prefix([1, 2]).slots.tolist() == [5, 6]
