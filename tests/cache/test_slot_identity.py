import random

import pytest

from tests.support.cache.effort import seeds
from tests.support.cache.engine import Engine
from tests.support.cache.kinds import KINDS, POLICIES


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_no_lease_reads_a_wrong_slot(kind, policy):
    """Every kind and every policy runs both with and without `stable_slots`."""
    for number, seed in enumerate(seeds(1, kind, policy), KINDS.index(kind) + list(POLICIES).index(policy)):
        Engine(random.Random(seed), kind, policy, stable=number % 2 == 1).run(150)
