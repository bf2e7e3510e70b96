"""Random operations on a cache, and a check that somebody else knows what it holds."""

import itertools
import random

NAMESPACES = [None, ("sql", None), (None, "salt"), "tenant"]


class Traffic:
    def __init__(self, cache, seed):
        self.cache, self.rng, self.slots, self.transfers = cache, random.Random(seed), itertools.count(), []
        prompts = [[]]
        for _ in range(10):
            base = self.rng.choice(prompts)
            tail = self.rng.choices(range(3), k=cache.page_size * self.rng.randint(1, 8))
            prompts.append(base[: self.rng.randint(len(base) // 2, len(base))] + tail)
        self.queries = [(prompt, self.rng.choice(NAMESPACES)) for prompt in prompts * 2]

    def fresh_slots(self, tokens):
        return list(itertools.islice(self.slots, tokens // self.cache.page_size))

    def step(self):
        cache, rng, roll = self.cache, self.rng, self.rng.random()
        tokens, namespace = rng.choice(self.queries)
        if roll < 0.45:
            cache.insert(tokens, self.fresh_slots(len(tokens)), namespace=namespace)
        elif roll < 0.7:
            match = cache.match_prefix(tokens[: rng.randint(0, len(tokens))], namespace)
            if match.host_length:
                cache.load_back(match.host_node, self.fresh_slots(match.host_length))
        elif roll < 0.995:
            cache.evict(rng.randrange(12 * cache.page_size))
        else:
            cache.reset()
        self.transfers += cache.take_transfers()
        while self.transfers and rng.random() < 0.7:
            transfer = self.transfers.pop(rng.randrange(len(self.transfers)))
            (transfer.complete if rng.random() < 0.9 else transfer.fail)()

    def assert_known_to(self, matched):
        for tokens, namespace in self.queries:
            assert matched(tokens, namespace) == self.cache.peek(tokens, namespace)
        tokens, namespace = self.rng.choice(self.queries)
        match = self.cache.match_prefix(tokens, namespace, count=False)
        assert matched(tokens, namespace, tier=("gpu", "cpu")) == match.length + match.host_length
