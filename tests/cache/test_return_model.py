"""`ReturnModel`, and what `adaptive` does with several samples, windows and states."""

import itertools
import random

import pytest

from radixlib import CacheManager, RadixCache, ReturnModel


def chats(count, seed=0):
    """Most prompts are asked once, and a chat that has come back tends to come back again."""
    rng, fresh, due = random.Random(seed), itertools.count(1), {}
    for now in range(count):
        earlier = due.pop(now, [])
        prompt = earlier + list(itertools.islice(fresh, rng.randint(1, 2) if earlier else rng.randint(4, 12)))
        yield prompt
        if rng.random() < (0.9 if earlier else 0.15) and len(prompt) < 30:
            due[next(later for later in itertools.count(now + rng.randint(20, 60)) if later not in due)] = prompt


class Shelf:
    """A cache of whole prompts with no tree, which evicts by a model's ranks, or by LRU without one."""

    def __init__(self, capacity, model=None):
        self.capacity, self.model, self.visits = capacity, model, {}

    def ask(self, prompt, **ending):
        prompt = tuple(prompt)
        hit = next((prompt[:end] for end in range(len(prompt), 0, -1) if prompt[:end] in self.visits), ())
        held = sum(map(len, self.visits))
        visit = self.model and self.model.observe(prompt, cached=len(hit), held=held, prefixes=len(self.visits))
        self.visits.pop(hit, None)
        while sum(map(len, self.visits)) + len(prompt) > self.capacity:
            del self.visits[self.victim()]
        self.visits[prompt] = visit
        if self.model:
            self.model.end(visit, **ending)
        return len(hit)

    def victim(self):
        stalest = next(iter(self.visits))
        if self.model is None:
            return stalest
        worth = self.model.worth(self.visits[stalest], len(stalest))
        return min(self.visits, key=lambda prompt: self.model.rank(self.visits[prompt], len(prompt), worth))


def test_a_cache_without_a_tree_gains_what_the_model_says():
    model = ReturnModel()
    lru, ours = (sum(map(Shelf(300, one).ask, chats(1500))) for one in (None, model))
    assert ours > 1.5 * lru > 0
    assert model.gain_tokens == pytest.approx(ours - lru, rel=0.2)


def test_a_scan_does_not_flush_what_has_come_back():
    hot, scan = [[1] * 10, [2] * 10], [[number] * 10 for number in range(10, 70)]
    for model, hit in (None, 0), (ReturnModel(), 10):
        assert list(map(Shelf(100, model).ask, hot * 2 + scan + hot))[-2:] == [hit] * 2


def test_outcomes_count():
    model = ReturnModel()
    over, calling = (model.observe([token] * 8, cached=0, held=64) for token in (1, 2))
    model.end(over, "end_of_conversation")
    model.end(calling, "tool_call", answer_len=20)
    assert 0 < model.worth(over, 8) < model.worth(calling, 8) / 5
    assert model.rank(over, 8, model.worth(calling, 8)) < model.rank(calling, 8, model.worth(calling, 8)) == 1


def test_a_system_prompt_is_worth_more_than_what_follows_it():
    model = ReturnModel(page_size=4)
    for number in range(1, 300):
        visit = model.observe([0] * 40 + [number] * 41, cached=40 * (number > 1), held=4000)
        model.end(visit)
    assert (visit.number, visit.known_len, visit.prompt_len) == (299, 40, 80)
    assert model.worth(visit, 40) > 100 * model.worth(visit, 44) == 100 * model.worth(visit, 80)


def test_only_a_request_with_the_very_prompt_of_an_open_turn_is_a_further_sample():
    model, prompt = ReturnModel(), list(range(1001))  # the history's digests leave its last tokens out
    first = model.observe(prompt, cached=0, held=0)
    others = [(prompt, "salt"), ([*prompt[:-1], 7], None), (prompt[:-1], None)]
    assert all(model.observe(*other, cached=0, held=0) is not first for other in others)
    assert model.observe(prompt, cached=1000, held=1001) is first
    model.end(first)
    assert model.observe(prompt, cached=1000, held=1001) is not first


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda model, visit: ReturnModel(0), ValueError, "page_size"),
        (lambda model, visit: model.observe([1], cached=2, held=0), ValueError, "only 1 tokens"),
        (lambda model, visit: model.observe([-1], cached=0, held=0), ValueError, "tokens"),
        (lambda model, visit: model.observe("text", cached=0, held=0), TypeError, "tokens"),
        (lambda model, visit: model.observe([1], cached=0, held=1.5), TypeError, "held"),
        (lambda model, visit: model.end(visit, "done"), ValueError, "outcome"),
        (lambda model, visit: model.worth(visit, -1), ValueError, "length"),
        (lambda model, visit: model.rank(visit, 1, float("nan")), ValueError, "stalest_worth"),
        (lambda model, visit: ReturnModel().worth(visit, 1), ValueError, "not from this model"),
        (lambda model, visit: type(visit)(), TypeError, "observe"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(call, error, words):
    model = ReturnModel()
    visit = model.observe([], cached=0, held=0)
    with pytest.raises(error, match=words):
        call(model, visit)
    assert model.observe([5], cached=0, held=0).number == 2


def hits_of_first_samples(samples):
    manager, hits = CacheManager(300, eviction="adaptive"), []
    for prompt in chats(1500):
        leases = []
        for _ in range(samples):
            leases.append(manager.acquire([*prompt, 0]))
            leases[-1].commit(len(prompt))
        hits.append(leases[0].cached_len)
        for lease in leases:
            lease.release()
    return sum(hits)


def test_samples_of_one_prompt_count_once():
    assert hits_of_first_samples(3) == pytest.approx(hits_of_first_samples(1), rel=0.03)


@pytest.mark.parametrize(
    "pools",
    [{"recurrent": True, "state_capacity": 24}, {"window": 4, "window_capacity": 120}],
    ids=["states", "windows"],
)
def test_adaptive_ranks_states_and_windows_when_they_are_the_scarce_memory(pools):
    def hits(eviction):
        manager, total = CacheManager(100_000, eviction=eviction, **pools), 0
        for prompt in chats(1500):
            with manager.acquire([*prompt, 0]) as lease:
                total += lease.cached_len
                lease.commit(len(prompt), checkpoint="recurrent" in pools)
        manager.check()
        return total

    assert hits("adaptive") > 1.3 * hits("lru")


def test_the_state_at_a_prompts_end_outlasts_those_of_earlier_turns_even_with_one_after_its_answer():
    cache = RadixCache(eviction="adaptive", recurrent=True)
    for state, length in enumerate([10, 20]):
        cache.match_prefix(range(length))
        cache.insert(range(length), range(length), state=state)
    cache.insert(range(25), range(25), state=2)
    cache.match_prefix(range(10), count=False)  # which LRU would spare for it
    assert cache.evict(states=1).states.tolist() == [0]


def test_stats_have_a_gain_only_under_adaptive():
    def stats(eviction):
        manager = CacheManager(300, eviction=eviction)
        for prompt in chats(1500):
            with manager.acquire([*prompt, 0]) as lease:
                lease.commit(len(prompt))
        return manager.cache.stats()

    lru, ours = stats("lru"), stats("adaptive")
    assert lru.gain_tokens is None
    assert ours.gain_tokens == pytest.approx(ours.hit_tokens - lru.hit_tokens, rel=0.1)
