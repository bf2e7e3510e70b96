"""What engine code may rely on whatever the kind of cache and its policy."""

import numpy as np
import pytest

from radixlib import (
    CapacityError,
    DecLockRefParams,
    DecLockRefResult,
    EvictResult,
    IncLockRefResult,
    InsertResult,
    LockError,
    MatchResult,
    StaleNodeError,
)
from tests.support.cache.kinds import KINDS, POLICIES, books, settle, store

pytestmark = [
    pytest.mark.parametrize("policy", POLICIES.values(), ids=POLICIES),
    pytest.mark.parametrize("kind", KINDS, ids=str),
]
PROMPT, OTHER = list(range(12)), [0, 1, 2, 3, 50, 51, 52, 53]


def test_the_lock_calls_are_the_same(kind, policy):
    cache = kind.cache(2, policy)
    assert type(store(cache, kind, PROMPT)) is InsertResult
    settle(cache)
    match = cache.match_prefix(PROMPT)
    settle(cache)
    assert type(match) is MatchResult and match.length == 12 * kind.sharing
    for array in match.slots, match.window_slots:
        assert array.dtype == np.int32 and array.flags.writeable

    for node in match.node, cache.match_prefix([99, 99]).node:
        for params_of in (
            lambda lock: lock.to_dec_params(),
            lambda lock: None,
            lambda lock: DecLockRefParams(),
            lambda lock: DecLockRefParams(swa_uuid_for_lock=lock.swa_uuid_for_lock),
        ):
            before = books(cache)
            lock = cache.inc_lock_ref(node)
            assert type(lock) is IncLockRefResult and type(lock.delta) is int and lock.delta == -node.depth
            assert lock.swa_uuid_for_lock == (8 if kind.window and node.depth else None)
            assert node.locked and cache.protected_size == node.depth
            released = cache.dec_lock_ref(node, params_of(lock))
            assert type(released) is DecLockRefResult and released.delta == node.depth
            with pytest.raises(LockError):
                cache.dec_lock_ref(node, params_of(lock))
            assert books(cache) == before


def test_every_slot_comes_back_once_and_a_locked_one_stays(kind, policy):
    cache = kind.cache(2, policy)
    back = {"slots": [], "window_slots": [], "states": []}
    for tokens, first_slot in (PROMPT, 0), (OTHER, 6), (PROMPT, 10):
        added = store(cache, kind, tokens, first_slot)
        back["slots"] += added.duplicates.tolist()
        back["window_slots"] += added.window_duplicates.tolist()
        back["states"] += [added.duplicate_state] * (added.duplicate_state is not None)
        settle(cache)

    def collect(call):
        before = books(cache)
        results = [call(), *settle(cache)]
        after = books(cache)
        assert all(type(result) is EvictResult for result in results)
        assert sum(result.num_tokens for result in results) == before.total_size - after.total_size
        assert sum(result.window_tokens for result in results) == before.window_size - after.window_size
        assert sum(len(result.states) for result in results) == before.state_count - after.state_count
        for name, slots in back.items():
            slots += [slot for result in results for slot in getattr(result, name).tolist()]

    match = cache.match_prefix(PROMPT)
    settle(cache)
    lock = cache.inc_lock_ref(match.node)
    collect(lambda: cache.evict(99, window_tokens=99, states=99))
    assert cache.total_size == cache.peek(PROMPT) == match.length
    assert (cache.window_size, cache.state_count) == (2 * len(match.window_slots), match.state is not None)
    cache.dec_lock_ref(match.node, lock.to_dec_params())
    collect(lambda: cache.evict(3))
    assert cache.total_size == 8 * kind.sharing
    collect(cache.reset)
    assert sorted(back["slots"]) == list(range(16))
    assert sorted(back["window_slots"]) == list(range(1000, 1016)) * kind.window
    assert sorted(back["states"]) == [2000, 2006, 2010] * kind.recurrent
    with pytest.raises(StaleNodeError):
        cache.inc_lock_ref(match.node)


def test_a_lease_is_shared_and_a_refusal_changes_nothing(kind, policy):
    manager = kind.manager(24, 2, policy)
    with manager.acquire(PROMPT) as lease:
        assert lease.commit(12, checkpoint=kind.recurrent).tolist() == []
        slots = lease.slots.tolist()
    settle(manager)
    with manager.acquire([*PROMPT, 7]) as lease:
        assert lease.cached_len == 12 * kind.sharing
        assert not kind.sharing or lease.slots.tolist()[:6] == slots
        before = books(manager.cache), manager.free_size, lease.slots.tolist(), lease.length
        for refused in (
            lambda: manager.acquire(range(100, 112)),
            lambda: manager.acquire([5], headroom=10),
            lambda: lease.extend(range(12)),
            lambda: lease.reserve(12),
        ):
            with pytest.raises(CapacityError, match="no room"):
                refused()
            assert (books(manager.cache), manager.free_size, lease.slots.tolist(), lease.length) == before
    settle(manager)
    manager.check()
    assert manager.free_size + manager.cache.total_size == manager.available_size == 24
