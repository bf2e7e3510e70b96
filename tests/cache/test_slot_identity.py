import random

import pytest

from tests.cache.effort import seeds
from tests.cache.engine import Engine
from tests.cache.kinds import KINDS, POLICIES


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_no_lease_reads_a_wrong_slot(kind, policy):
    for seed in seeds(1, kind, policy):
        for stable in False, True:
            Engine(random.Random(seed), kind, policy, stable).run(150)
