"""The compiled index against the reference, under random operations."""

import random

import pytest

from radixlib import PrefixIndex
from radixlib.events import AllBlocksCleared, BlockRemoved
from tests.support.routing.fleets import fleet, matches, send
from tests.support.routing.reference import ReferenceIndex


def random_prompt(rng, earlier, alphabet):
    stem = rng.choice(earlier)[: rng.choice([rng.randrange(16), 99])] if earlier and rng.random() < 0.8 else []
    earlier.append([*stem, *rng.choices(alphabet, k=rng.randrange(8))][:24])
    del earlier[:-12]
    return earlier[-1]


@pytest.mark.parametrize("block_size", [1, 3])
@pytest.mark.parametrize("seed", range(8))
def test_prefix_index_follows_the_reference(seed, block_size):
    rng, earlier = random.Random(seed), []
    max_size = rng.choice([7, 40, 120])
    index, reference = PrefixIndex(max_size, block_size), ReferenceIndex(max_size, block_size)
    for _ in range(400):
        prompt = random_prompt(rng, earlier, [97, 233, 0x4F60, 0xD800, 0x1F600])
        prompt = "".join(map(chr, prompt)) if rng.random() < 0.5 else prompt
        worker, namespace = rng.randrange(12), rng.choice([None, None, None, "salt"])
        assert index.match(prompt, namespace) == reference.match(prompt, namespace)
        for side in (index, reference):
            side.insert(prompt, worker, namespace)
        if rng.random() < 0.1:
            worker = rng.randrange(12)
            for side in (index, reference):
                side.remove_worker(worker)
        assert index.size == reference.size
        index.check()


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("block_size", [1, 3])
@pytest.mark.parametrize("seed", range(4))
def test_a_routers_index_follows_the_reference(seed, block_size, overlap):
    """The reference does not say what becomes of a prompt that is trimmed while its route is open."""
    rng, earlier, open_routes = random.Random(seed), [], []
    max_size = 1000 if overlap else rng.choice([50, 1000])
    policy = {"name": "least_delay", "block_size": block_size, "max_tree_size": max_size}
    router, reference = fleet(policy, urls="", circuit_breaker=None), ReferenceIndex(max_size, block_size)
    for step in range(400):
        if step < 4 or rng.random() < 0.05:
            url = "abcd"[step % 4]
            reference.remove_worker(url)
            reference.capacities[url] = 1000 if overlap else rng.choice([10, 30, 60])
            router.add_worker(url, capacity=reference.capacities[url])
        prompt, url = random_prompt(rng, earlier, [1, 2, 3]), rng.choice(router.workers).url
        assert matches(router, prompt) == reference.match(prompt)
        open_routes.append((send(router, url, prompt), reference.place(prompt, url)))
        while open_routes and (not overlap or rng.random() < 0.48):
            route, placement = open_routes.pop(rng.randrange(len(open_routes)))
            ending = rng.choice(["release", "first_token", "fail", "cancel"])
            getattr(route, ending)()
            (reference.withdraw if ending in ("fail", "cancel") else reference.confirm)(placement)
            route.cancel()
        assert router.stats().index_size == reference.size
        router.check()


@pytest.mark.parametrize("seed", range(8))
def test_open_routes_outlive_trims_removals_and_changes_of_policy(seed):
    rng, earlier, open_routes = random.Random(seed), [], []
    router = fleet("cache_aware", "ab", capacity=rng.choice([20, 200]), circuit_breaker=None)
    for _ in range(1500):
        url = rng.choice("ab")
        open_routes.append(send(router, url, random_prompt(rng, earlier, [1, 2])))
        while open_routes and rng.random() < 0.48:
            route = open_routes.pop(rng.randrange(len(open_routes)))
            rng.choice([route.release, route.cancel, route.cancel])()
        if rng.random() < 0.1:
            router.apply_events(url, [rng.choice([AllBlocksCleared(), *[BlockRemoved([1])] * 4])])
        if rng.random() < 0.01:
            options = {"block_size": rng.choice([1, 2]), "max_tree_size": rng.choice([30, 1000])}
            router.policies.set_policy({"name": "cache_aware", **options})
        router.check()


@pytest.mark.parametrize("seed", range(4))
def test_least_delay_chooses_the_best_score_without_scoring_everyone(seed):
    rng, earlier, open_routes = random.Random(seed), [], []
    router = fleet({"name": "least_delay", "block_size": 2, "decode_weight": 2}, map(str, range(20)), capacity=60)
    for _ in range(500):
        prompt, exclude = random_prompt(rng, earlier, [1, 2, 3]), [str(rng.randrange(40))]
        rows = router.explain(prompt, exclude=exclude)
        open_routes.append(router.route(prompt, exclude=exclude))
        assert open_routes[-1].worker in [row.worker for row in rows if row.score == rows[0].score]
        rng.choice(open_routes).first_token()
        if len(open_routes) > 30:
            open_routes.pop(rng.randrange(30)).release()
