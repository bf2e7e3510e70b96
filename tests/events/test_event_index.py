import copy
import itertools
import pickle
import random
import threading

import numpy as np
import pytest

from radixlib import EventError, EventIndex, RadixError
from radixlib._core.memory import fail_allocation
from radixlib.events import AllBlocksCleared, BlockRemoved, BlockStored, KVEvent

PROMPT = list(range(1, 17))


def chain(first=0, last=4, **options):
    """Blocks `first` up to `last` of PROMPT. Block i has four tokens and the hash 100 + i."""
    hashes = range(100 + first, 100 + last)
    return BlockStored(hashes, 99 + first if first else None, PROMPT[4 * first : 4 * last], 4, **options)


def index_of(*events, **options):
    index = EventIndex(**options)
    index.apply("a", events)
    index.check()
    return index


def test_only_whole_blocks_match():
    index = index_of(chain())
    assert [index.match(PROMPT[:n]).get("a") for n in (0, 3, 4, 7, 16)] == [None, None, 4, 4, 16]
    assert index.match(np.array([*PROMPT[:11], 0, 13])) == {"a": 8}


def test_workers_and_ranks_may_use_different_block_sizes():
    index = index_of(chain())
    index.apply("b@0", [BlockStored(range(16), None, PROMPT, 1)])
    index.apply("b@1", [BlockStored([1, 2], None, PROMPT[:12], 6), BlockStored([3], 2, PROMPT[12:14], 2)])
    assert index.match(PROMPT[:11]) == {"a": 8, "b@0": 11, "b@1": 6}
    assert index.match(PROMPT) == {"a": 16, "b@0": 16, "b@1": 14}
    index.apply("b@0", [AllBlocksCleared()])
    index.remove_worker("a")
    index.remove_worker("never seen")
    assert index.match(PROMPT) == {"b@1": 14}


def test_a_hole_ends_the_match_until_it_is_filled():
    index = index_of(chain(), BlockRemoved([101]))
    assert index.match(PROMPT) == {"a": 4}
    index.apply("a", [chain(1, 2)])
    assert index.match(PROMPT) == {"a": 16}


def test_orphans_are_counted_and_neither_kept_nor_matched_as_roots():
    index = index_of(chain(1, 3), chain(3, 4))
    assert index.match(PROMPT[4:]) == index.match(PROMPT) == {}
    assert {"orphans": 3, "blocks": 0, "nodes": 0}.items() <= index.stats().items()


def test_a_block_is_present_or_absent_unless_copies_are_counted():
    events = [chain(0, 1), chain(0, 1), BlockRemoved([100])]
    index = index_of(*events, BlockRemoved([100, 7]))
    assert index.match(PROMPT) == {}
    assert {"stored": 1, "repeats": 1, "removed": 1, "unknown_removals": 2}.items() <= index.stats().items()
    assert index_of(*events, count_copies=True).match(PROMPT) == {"a": 4}
    assert index_of(*events, BlockRemoved([100]), count_copies=True).match(PROMPT) == {}


def test_many_copies_do_not_spill_into_another_tier():
    index = index_of(*[chain(0, 1)] * 256, count_copies=True)
    assert (index.match(PROMPT), index.match(PROMPT, tier="cpu")) == ({"a": 4}, {})


@pytest.mark.parametrize("hashes, parent", [([101], 101), ([7], 7), ([100], 101), ([7, 101], 101)])
def test_a_block_that_is_its_own_ancestor_is_refused_and_the_others_remain(hashes, parent):
    index = index_of(chain(0, 2), BlockStored(hashes, parent, PROMPT[8 : 8 + 4 * len(hashes)], 4))
    assert index.match(PROMPT) == {"a": 8}
    assert index.stats()["refused"] == len(hashes)


def test_a_hash_repeated_within_an_event_is_refused_from_there():
    index = index_of(BlockStored([1, 2, 1, 3], None, PROMPT, 4))
    assert (index.match(PROMPT), index.stats()["refused"]) == ({"a": 8}, 2)


def test_a_block_that_leaves_the_gpu_still_matches_on_the_host():
    index = index_of(chain(0, 3), chain(0, 2, tier="cpu"), BlockRemoved([100]))
    assert index.match(PROMPT) == index.match(PROMPT, tier="disk") == {}
    assert index.match(PROMPT, tier="cpu") == {"a": 8}
    assert index.match(PROMPT, tier=("gpu", "cpu")) == {"a": 12}


def test_a_copy_announced_by_hash_alone_counts_for_known_blocks():
    index = index_of(chain(0, 2), BlockStored([101, 100, 555], tier="cpu"), BlockRemoved([100, 101]))
    assert (index.match(PROMPT, tier="cpu"), index.stats()["orphans"]) == ({"a": 8}, 1)


@pytest.mark.parametrize("window_first", [False, True])
def test_a_hybrid_model_is_followed_by_its_full_attention_group(window_first):
    stores = [chain(group=1), chain(group=0, full_attention=False)]
    index = index_of(*(stores[::-1] if window_first else stores), BlockRemoved([100, 101], group=0))
    assert index.match(PROMPT) == {"a": 16}
    index.apply("a", [BlockRemoved([103], group=1)])
    assert index.match(PROMPT) == {"a": 12}


def test_namespaces_share_nothing():
    spaces = [None, ("ab", "c"), ("a", "bc"), (None, "A"), (None, "B"), ("A", None), (1, None), ("1", None)]
    index = EventIndex()
    for worker, space in enumerate(spaces):
        index.apply(worker, [chain(0, 1, namespace=space), chain(1, 2)])  # vLLM names the salt at the root only
    assert [index.match(PROMPT, space) for space in spaces] == [{worker: 8} for worker in range(len(spaces))]
    assert index.match(PROMPT, (None, None)) == {0: 8}


class Engine:
    """Makes up events, and knows by brute force what they leave."""

    def __init__(self, block_size):
        self.size, self.hashes, self.held = block_size, {}, {"gpu": set(), "cpu": set()}

    def prefixes(self, tokens):
        return [tuple(tokens[:end]) for end in range(self.size, len(tokens) + 1, self.size)]

    def length(self, tokens, tiers):
        held = set().union(*(self.held[tier] for tier in tiers))
        return self.size * len(list(itertools.takewhile(held.__contains__, self.prefixes(tokens))))

    def step(self, rng, tokens):
        tier, prefixes = rng.choice(["gpu", "gpu", "cpu"]), self.prefixes(tokens)
        hashes = [self.hashes.setdefault(prefix, len(self.hashes)) for prefix in prefixes]
        if rng.random() < 0.01:
            self.held = {"gpu": set(), "cpu": set()}
            return AllBlocksCleared()
        if rng.random() < 0.5:
            held = sorted(self.held[tier])
            gone = rng.sample(held, rng.randint(0, len(held)) // rng.choice([1, 4]))
            self.held[tier].difference_update(gone)
            return BlockRemoved([self.hashes[prefix] for prefix in gone], tier=tier)
        starts = [i + 1 for i, prefix in enumerate(prefixes) if any(prefix in held for held in self.held.values())]
        first = rng.choice([0, *starts])
        self.held[tier].update(prefixes[first:])
        stored = tokens[first * self.size : len(prefixes) * self.size]
        return BlockStored(hashes[first:], hashes[first - 1] if first else None, stored, self.size, tier=tier)


def related_prompts(rng):
    prompts = [[]]
    for _ in range(12):
        base = rng.choice(prompts)
        prompts.append(base[: rng.randint(len(base) // 2, len(base))] + rng.choices(range(3), k=rng.randint(1, 12)))
    return prompts


@pytest.mark.parametrize("seed", range(8))
def test_agrees_with_a_brute_force_model(seed):
    rng, index = random.Random(seed), EventIndex()
    engines, prompts = [Engine(size) for size in (1, 2, 2, 3, 5)], related_prompts(rng)
    for _ in range(400):
        worker = rng.randrange(len(engines))
        index.apply(worker, [engines[worker].step(rng, rng.choice(prompts))])
        index.check()
        for tiers in [("gpu",), ("cpu",), ("gpu", "cpu")]:
            query = rng.choice(prompts)[: rng.randint(1, 40)]
            lengths = {worker: engine.length(query, tiers) for worker, engine in enumerate(engines)}
            assert index.match(query, tier=tiers) == {worker: length for worker, length in lengths.items() if length}
    for worker in range(len(engines)):
        index.remove_worker(worker)
    assert {"workers": 0, "blocks": 0, "nodes": 0, "orphans": 0, "refused": 0}.items() <= index.stats().items()


@pytest.mark.parametrize("shared", [3, 4, 6, 7])
def test_prompts_that_part_within_a_block_match_their_own_blocks_only(shared):
    """`check` also holds that the tokens they share list none of them, or a match would visit every one."""
    prompts = [PROMPT[:shared] + [100 + number] * (12 - shared) for number in range(50)]
    index, whole = EventIndex(), shared // 4 * 4
    for number, prompt in enumerate(prompts):
        index.apply("a", [BlockStored([hash(tuple(prompt[:end])) for end in (4, 8, 12)], None, prompt, 4)])
        index.check()
        assert index.match(prompt) == {"a": 12}
        assert index.match(PROMPT[:shared] + [101 + number] * 12).get("a", 0) == whole
    for prompt in prompts:
        index.apply("a", [BlockRemoved([hash(tuple(prompt[:end])) for end in range(12, whole, -4)])])
        index.check()
        assert index.match(prompt).get("a", 0) == whole


def test_nodes_are_joined_again_when_a_branch_goes():
    index = index_of(BlockStored(range(100), None, range(100), 1))
    for depth in range(99):
        index.apply("a", [BlockStored([1000], depth, [7777], 1), BlockRemoved([1000])])
    assert (index.stats()["nodes"], index.match(range(100))) == (1, {"a": 100})


def test_a_failed_allocation_leaves_the_index_whole():
    rng = random.Random(0)
    engines, prompts = [Engine(2), Engine(3)], related_prompts(rng)
    steps = [(step % 2, engines[step % 2].step(rng, rng.choice(prompts))) for step in range(200)]
    index, failures = EventIndex(), 0
    for worker, event in steps:
        for after in itertools.count():
            fail_allocation(after)
            try:
                index.apply(worker, [event])
                break
            except MemoryError:
                failures += 1
            finally:
                fail_allocation(-1)
                index.check()
    assert failures > 50
    for prompt, worker in itertools.product(prompts, range(2)):
        assert index.match(prompt).get(worker, 0) == engines[worker].length(prompt, ["gpu"])


def test_bad_arguments_change_nothing():
    index = index_of(chain(0, 1))
    before = index.stats()
    for events in [None, chain(), [chain(), None], [chain(), KVEvent()], [chain(), {"type": "BlockRemoved"}]]:
        with pytest.raises(TypeError, match="events"):
            index.apply("b", events)
    with pytest.raises(TypeError, match="unhashable"):
        index.apply([], [chain()])
    with pytest.raises(TypeError, match="tokens"):
        index.match("text")
    with pytest.raises(ValueError, match="tier must be one of gpu, cpu"):
        index.match(PROMPT, tier="tape")
    with pytest.raises(TypeError, match="pickle"):
        copy.copy(index)
    assert index.stats() == before
    assert EventIndex.__new__(EventIndex).match(PROMPT) == {}


def test_reentry_is_an_error_and_not_a_hang():
    class Nosy:
        def __hash__(self):
            return len(index.match(PROMPT))

    index = index_of(chain())
    with pytest.raises(RadixError, match="re-entered"):
        index.apply(Nosy(), [chain()])
    assert index.match(PROMPT) == {"a": 16}


def test_the_number_of_workers_is_limited_and_their_places_are_reused():
    index = EventIndex()
    for worker in range(65536):
        index.apply(worker, [])
    with pytest.raises(ValueError, match="limit of 65,536"):
        index.apply("a", [chain()])
    index.remove_worker(5)
    index.apply("a", [chain()])
    assert index.match(PROMPT) == {"a": 16}


def test_threads_share_an_index():
    index, seen = EventIndex(), set()

    def work(worker):
        for _ in range(500):
            index.apply(worker, [chain(), BlockRemoved([103])])
            seen.add(index.match(PROMPT)[worker])
            index.remove_worker(worker)

    threads = [threading.Thread(target=work, args=(worker,)) for worker in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (seen, index.stats()["nodes"]) == ({12}, 0)


def test_events_are_values():
    stored = BlockStored([-1, np.int64(2)], 3, np.arange(4), 2, namespace=("sql", None), tier="cpu", group=1)
    assert (stored.block_hashes, stored.parent_block_hash, stored.token_ids) == ([2**64 - 1, 2], 3, [0, 1, 2, 3])
    events = [stored, chain(), BlockRemoved([b"x" * 32]), BlockRemoved([b"y" + b"x" * 31]), AllBlocksCleared()]
    assert pickle.loads(pickle.dumps(events)) == copy.deepcopy(events) == eval(repr(events)) == events
    assert all(one != other for one, other in itertools.combinations(events, 2))
    assert len({*events, *copy.deepcopy(events)}) == len(events)
    with pytest.raises(AttributeError):
        stored.block_size = 1


@pytest.mark.parametrize(
    "arguments, error, words",
    [
        (([1, 2], None, [1, 2, 3], 2), EventError, "3 token_ids do not fill 2 blocks"),
        (([1], None, [1], 0), EventError, "do not fill"),
        (([2**64], None, [1], 1), EventError, "64 bits"),
        (([1], -(2**63) - 1, [1], 1), EventError, "parent_block_hash"),
        ((["1"], None, [1], 1), TypeError, "block hash"),
        ((b"12", None, [1], 1), TypeError, "block_hashes"),
        (([1], None, [-1], 1), ValueError, "token_ids"),
    ],
)
def test_a_malformed_event_cannot_be_made(arguments, error, words):
    with pytest.raises(error, match=words):
        BlockStored(*arguments)
