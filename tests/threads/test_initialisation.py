import contextlib

import pytest

from radixlib import CacheManager, DecLockRefParams, PrefixIndex, RadixCache, RadixError, Router
from tests.support.racing import ROUNDS, race


@pytest.mark.parametrize(
    ("cls", "use"),
    [
        (RadixCache, lambda cache: cache.insert([1], [1])),
        (CacheManager, lambda manager: manager.acquire([1]).release() or manager.cache.total_size),
        (PrefixIndex, lambda index: index.insert([1], "a")),
        (Router, lambda router: router.stats()),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_of_racing_initialisations_one_wins(cls, use):
    bare = [cls.__new__(cls) for _ in range(ROUNDS)]
    winners = []

    def initialiser():
        unseen = enumerate(bare)

        def step(_):
            position, each = next(unseen)
            with contextlib.suppress(RadixError):
                each.__init__(*[] if cls is Router else [8])
                winners.append(position)
            use(each)

        return step

    race(initialiser(), initialiser(), initialiser())
    assert sorted(winners) == list(range(ROUNDS))


def test_params_cannot_be_initialised_again_under_a_reader():
    params = DecLockRefParams(1000)
    race(lambda rng: params.__init__(rng.randrange(2**40)), lambda _: repr(params))
    assert params.swa_uuid_for_lock == 1000
