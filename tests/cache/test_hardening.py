"""Uses that nobody intends, which must still neither crash the cache nor cost it a slot."""

import copy
import gc
import pickle
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import radixlib
from radixlib import CacheManager, CapacityError, EvictionPolicy, HostTier, RadixCache, RadixError
from tests.support.cache.kinds import Kind, settle, store

EVERYTHING = Kind(True, True, "write_through")


class Calling(EvictionPolicy):
    """Runs `action` in the middle of the cache's call."""

    def __init__(self, action=None):
        self.action = action

    def priority(self, node):
        self.action()
        return 0


def full_manager(policy):
    manager = CacheManager(8, eviction=policy)
    with manager.acquire(range(6)) as lease:
        lease.commit(6)
    return manager


def test_a_second_init_is_refused():
    cache, manager = RadixCache(), full_manager("lru")
    cache.insert([1], [1])
    for owner in cache, manager:
        with pytest.raises(RadixError, match="initialised already"):
            owner.__init__(4)
    assert (cache.peek([1]), manager.cache.total_size, manager.capacity) == (1, 6, 8)


def test_a_subclass_works_and_one_that_skips_init_is_told():
    class Counting(RadixCache):
        def __init__(self, name):
            super().__init__(2)
            self.name = name

    class Forgetful(CacheManager):
        def __init__(self):
            pass

    assert Counting("mine").insert([1, 2], [0]).node.depth == 2
    with pytest.raises(RadixError, match="not initialised"):
        Forgetful().acquire([1])


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps, lambda each: pickle.dumps(each, 0)])
def test_whatever_owns_a_slot_or_a_lock_cannot_be_duplicated(duplicate):
    cache, manager = EVERYTHING.cache(), CacheManager(8)
    lock = cache.inc_lock_ref(store(cache, EVERYTHING, [1, 2]).node)
    with manager.acquire([1]) as lease:
        for owner in cache, manager, manager.cache, lease, lock, lock.to_dec_params(), *cache.take_transfers():
            with pytest.raises(TypeError, match="pickle"):
                duplicate(owner)


@pytest.mark.parametrize("name", ["MatchResult", "InsertResult", "EvictResult", "IncLockRefResult", "DecLockRefResult"])
def test_a_result_cannot_be_built_by_hand(name):
    result_type = getattr(radixlib, name)
    for fields in {}, {"delta": 3}:
        with pytest.raises(TypeError):
            result_type(**fields)
    assert repr(result_type.__new__(result_type)).startswith(name)


def test_settings_and_stats_can_be_pickled():
    for value in HostTier(8, "write_back"), RadixCache().stats():
        assert pickle.loads(pickle.dumps(value)) == value


def test_handles_outlive_their_cache():
    cache, manager = EVERYTHING.cache(), EVERYTHING.manager(8)
    node, (transfer,) = store(cache, EVERYTHING, [1, 2]).node, cache.take_transfers()
    lease, view = manager.acquire([1, 2]), manager.cache
    del cache, manager
    gc.collect()
    assert node.locked and transfer.complete().num_tokens == 0 and not node.locked
    lease.commit(2, checkpoint=True)
    lease.release()
    assert view.peek([1, 2]) == 2


def test_a_cache_in_a_cycle_with_its_policy_is_collected():
    policy = Calling()
    policy.manager = EVERYTHING.manager(8, eviction=policy)
    with policy.manager.acquire([1, 2], session=policy) as policy.lease:
        policy.lease.commit(2)
    watched = weakref.ref(policy)
    del policy
    gc.collect()
    assert watched() is None


def streaming_in_a_block(manager):
    with manager.acquire([9]):
        yield


def streaming_with_finally(manager):
    lease = manager.acquire([9])
    try:
        yield
    finally:
        lease.release()


def streaming_a_session(manager):
    try:
        with manager.acquire([9], session="chat"):
            yield
    finally:
        manager.release_session("chat")


@pytest.mark.parametrize("streaming", [streaming_in_a_block, streaming_with_finally, streaming_a_session])
def test_a_generator_that_the_collector_closes_in_mid_call_releases_its_lease(streaming):
    manager = full_manager(Calling(lambda: (holder.clear(), gc.collect())))
    holder = [[streaming(manager)]]
    holder[0].append(holder[0])
    next(holder[0][0])
    manager.acquire([7, 7, 7]).release()
    assert not holder and manager.available_size == 8
    manager.check()


def test_a_session_that_is_ended_while_its_turn_is_admitted_ends_with_that_turn():
    manager = full_manager(Calling(lambda: manager.release_session("chat")))
    with manager.acquire([9], session="chat") as lease:
        lease.commit(1)
    with manager.acquire([9, 7, 7, 7], session="chat") as lease:
        lease.commit(4)
        assert manager.available_size == 4
    manager.check()
    assert manager.available_size == 8


def test_a_lease_that_is_dropped_in_mid_call_only_warns():
    manager = full_manager(Calling(lambda: dropped.clear()))
    dropped = [manager.acquire([9])]
    with pytest.warns(ResourceWarning):
        manager.evict(1)
    manager.check()
    assert manager.available_size == 7


def test_a_lease_that_is_open_when_the_interpreter_exits_only_warns(child_environment):
    script = "import sys, radixlib; sys.lease = radixlib.CacheManager(4).acquire([1])"
    command = [sys.executable, "-W", "default", "-c", script]
    errors = subprocess.run(command, env=child_environment, capture_output=True, text=True, check=True).stderr
    assert "error" not in errors.lower()


def test_tokens_that_a_policy_overwrites_are_cached_as_they_were_given():
    tokens = np.array([7, 8, 9], np.int32)
    manager = full_manager(Calling(lambda: tokens.fill(0)))
    with manager.acquire(tokens) as lease:
        lease.commit(3)
    assert manager.cache.peek([7, 8, 9]) == 3


def test_input_that_calls_back_is_refused():
    class Reentrant:
        def __index__(self):
            manager.reset()

        __hash__ = __index__

    manager = full_manager("lru")
    for call in lambda: manager.acquire([Reentrant()]), lambda: manager.acquire([1], session=Reentrant()):
        with pytest.raises(RadixError, match="re-entered"):
            call()
    manager.check()
    assert manager.cache.total_size == 6


def test_another_thread_waits_for_a_callback_to_end():
    def start_the_other():
        other.start()
        other.join(0.02)
        assert not seen

    seen, manager = [], full_manager(Calling(start_the_other))
    other = threading.Thread(target=lambda: seen.append(manager.cache.total_size))
    manager.evict(2)
    other.join()
    assert seen == [4]


@pytest.mark.parametrize("kind", [Kind(), EVERYTHING], ids=str)
def test_threads_share_a_manager(kind):
    manager = kind.manager(40, eviction=Calling(lambda: threading.Event().wait(1e-6)))
    kv = np.zeros(40, np.int64)

    def serve(thread):
        served = 0
        for turn in range(150):
            tokens = [(thread + turn // 2) % 7] * 8
            try:
                with manager.acquire([*tokens, 0]) as lease:
                    expected = 100 * tokens[0] + np.arange(9)
                    kv[lease.slots[lease.cached_len :]] = expected[lease.cached_len :]
                    lease.commit(8, checkpoint=kind.recurrent)
                    assert (kv[lease.slots] == expected).all()
                    served += 1
            except CapacityError:
                pass
            settle(manager)
        return served

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as threads:
            assert sum(threads.map(serve, range(4))) > 100
    finally:
        sys.setswitchinterval(interval)
    manager.check()
    assert manager.available_size == 40
