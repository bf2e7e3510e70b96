import random

import pytest

from radixlib import FairShare


def fill(places, tenant):
    taken = 0
    while places.has_room(tenant):
        places.add(tenant)
        taken += 1
    return taken


def test_a_lone_tenant_gets_all_and_no_more():
    assert fill(FairShare(10), "a") == 10


def test_a_latecomer_gets_an_equal_share_and_the_first_waits_for_the_total_to_fall():
    places = FairShare(10)
    assert [fill(places, "a"), fill(places, "b"), fill(places, "c")] == [10, 5, 0]
    places.add("a", -5)
    assert [fill(places, "a"), fill(places, "b"), fill(places, "c")] == [0, 0, 3]


@pytest.mark.parametrize("seed", range(3))
def test_tenants_that_all_flood_each_get_their_share_whatever_their_rates(seed):
    rng, places, holders = random.Random(seed), FairShare(60), []
    for _ in range(20_000):
        tenant = rng.choices("abc", [100, 10, 5])[0]
        if places.has_room(tenant):
            places.add(tenant)
            holders.append(tenant)
        if rng.random() < 0.02:
            places.add(holders.pop(0), -1)
        assert places.used == len(holders) <= 90
    assert all(holders.count(tenant) >= 19 for tenant in "abc")


def test_bad_amounts_are_refused_and_change_nothing():
    places = FairShare(10)
    places.add("a", 3)
    with pytest.raises(ValueError, match="holds 3, and cannot give back 4"):
        places.add("a", -4)
    with pytest.raises(TypeError, match="amount"):
        places.add("a", 1.5)
    with pytest.raises(ValueError, match="limit"):
        FairShare(0)
    assert places.used == 3
