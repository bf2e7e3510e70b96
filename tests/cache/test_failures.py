"""A failed allocation, or a KeyboardInterrupt, at each point of each call in turn."""

import contextlib
import itertools
import random
import sys

import pytest

from radixlib._core.memory import fail_allocation
from tests.support.cache.comparison import Comparison
from tests.support.cache.effort import seeds
from tests.support.cache.engine import Engine
from tests.support.cache.kinds import KINDS, POLICIES, SHARING_KINDS, Kind, settle, store


@contextlib.contextmanager
def failing_allocation(after):
    fail_allocation(after)
    try:
        yield
    finally:
        fail_allocation(-1)


@contextlib.contextmanager
def interrupting(after):
    """Python runs signal handlers only in Python code, so this raises where the library calls into some."""
    calls = itertools.count()

    def interrupt(frame, event, _):
        ours = frame.f_globals["__name__"] in ("contextlib", __name__)
        if event == "call" and not ours and next(calls) == after:
            raise KeyboardInterrupt

    sys.setprofile(interrupt)
    try:
        yield
    finally:
        sys.setprofile(None)


FAULTS = [failing_allocation, interrupting]


def until_it_works(fault, call, after_each_failure):
    # Each point is tried twice, since a buffer that one attempt grew shifts the count of the next.
    for attempt in itertools.count():
        try:
            with fault(attempt // 2):
                return call()
        except (MemoryError, KeyboardInterrupt):
            after_each_failure()


class FailingComparison(Comparison):
    """The model does not hear of the failed attempts, so they must have changed nothing."""

    def call(self, method, *args, **options):
        return until_it_works(failing_allocation, lambda: method(*args, **options), self.verify)

    def expect_copies(self, pages):
        """A copy ahead of eviction is optional, and is skipped when memory is short."""


class FailingEngine(Engine):
    """A call that fails may have evicted or started a write-back, but no slot is lost and every lease is right."""

    fault, failed = None, False

    def call(self, method, *args, **options):
        self.failed = False
        return until_it_works(self.fault, lambda: method(*args, **options), self.after_failure)

    def after_failure(self):
        self.failed = True
        self.verify()

    def expect_unchanged(self, before, error):
        if not self.failed:
            super().expect_unchanged(before, error)

    def expect_match(self, lease, shared, session):
        if not self.failed:
            super().expect_match(lease, shared, session)


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_a_cache_call_that_cannot_allocate_changes_nothing(kind):
    for seed in seeds(4, kind):
        rng = random.Random(seed)
        FailingComparison(rng, kind, rng.choice(list(POLICIES))).run(80)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_a_manager_stays_whole(kind, fault):
    for seed in seeds(4, kind):
        rng = random.Random(seed)
        engine = FailingEngine(rng, kind, rng.choice(list(POLICIES)))
        engine.fault, engine.STEPS = fault, Engine.STEPS * 2 + ("reset",)
        engine.run(100)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("policy", ["lru", "slru-small", "user"])
@pytest.mark.parametrize("kind", SHARING_KINDS, ids=str)
def test_a_call_that_frees_loses_no_slot_when_it_fails(kind, policy, fault):
    cache, back, flying = kind.cache(1, POLICIES[policy], host_size=20), [], []

    def attempt(call):
        result = until_it_works(fault, call, cache.check)
        back.extend(slot for slots in (result.slots, result.window_slots, result.states) for slot in slots.tolist())

    for key in range(12):
        store(cache, kind, [key] * 6, 6 * key)
        cache.match_prefix([key] * (6 - key % 2))
        if key % 3 == 0:
            attempt(lambda: cache.evict(8, window_tokens=10, states=2))
        flying += cache.take_transfers()
        if key % 2 and len(flying) > 1:
            attempt(flying.pop(0).complete)
    attempt(lambda: cache.evict(3))
    attempt(cache.reset)
    for transfer in flying:
        attempt(transfer.fail)
    assert settle(cache) == []
    given = [*range(72), *range(1000, 1072 if kind.window else 0), *range(2000, 2072 if kind.recurrent else 0, 6)]
    assert sorted(back) == given


@pytest.mark.parametrize("policy", POLICIES.values(), ids=POLICIES)
def test_a_constructor_that_cannot_allocate_raises(policy):
    kind, failures = Kind(True, True, "write_back"), []
    manager = until_it_works(failing_allocation, lambda: kind.manager(8, 1, policy), lambda: failures.append(1))
    assert failures and manager.free_size == 8
