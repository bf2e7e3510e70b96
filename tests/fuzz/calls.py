"""Targets whose input is a sequence of calls."""

import contextlib
import itertools

import numpy as np

from radixlib import CapacityError, LockError, NoWorkerError, PrefixIndex, StaleNodeError
from radixlib._core.memory import fail_allocation
from radixlib.events import AllBlocksCleared, BlockRemoved, BlockStored
from tests.fuzz.choices import Choices
from tests.fuzz.targets import target
from tests.support.cache.comparison import Comparison
from tests.support.cache.engine import Engine, identities
from tests.support.cache.kinds import KINDS, OUTCOMES, POLICIES, SHARING_KINDS, related_tokens, settle
from tests.support.routing import fleets

REFUSALS = (TypeError, ValueError, MemoryError, CapacityError, LockError, NoWorkerError, StaleNodeError)


def steps_in(data):
    return min(len(data) // 8, 100)


@target()
def cache(data):
    """Sound calls on a RadixCache, held to the model."""
    choices = Choices(data)
    Comparison(choices, choices.choice(KINDS), choices.choice(list(POLICIES))).run(steps_in(data))


@target()
def manager(data):
    """Sound calls on a CacheManager, by an engine that reads back all that it writes."""
    choices = Choices(data)
    Engine(choices, choices.choice(KINDS), choices.choice(list(POLICIES))).run(steps_in(data))


@target()
def long_prompts(data):
    """Prompts of hundreds of pages in runs of consecutive slots, which are stored and compared by other code."""
    choices, next_slot, prompts, written, returned = Choices(data), 0, [[]], {}, []
    kind = choices.choice(SHARING_KINDS)
    cache = kind.cache(1, choices.choice(list(POLICIES.values())), choices.randint(1, 256) * 2, 1500)

    def compute(values):
        nonlocal next_slot
        slots = []
        while len(slots) < len(values):
            run = min(choices.choice([1, 7, 40, 300, 2000]), len(values) - len(slots))
            slots += range(next_slot, next_slot + run)
            next_slot += run + 1
        written.update(zip(slots, values, strict=True))
        return slots

    for _ in range(steps_in(data) // 4):
        known = choices.choice(prompts)
        tokens = known[: choices.randint(0, 4 * len(known))] + [choices.randrange(3)] * 2 * choices.randrange(256)
        prompts.append(tokens[:1000])
        expected, match = identities(None, tokens), cache.match_prefix(tokens)
        assert [written[slot] for slot in match.slots.tolist()] == expected[: match.length]
        if match.host_length and choices.randrange(2):
            cache.load_back(match.host_node, compute(expected[match.length : match.length + match.host_length]))
        else:
            slots = match.slots.tolist() + compute(expected[match.length :])
            window = range(next_slot * 1000, next_slot * 1000 + len(slots) * kind.window)
            state = next_slot if kind.recurrent else None
            next_slot += 1
            returned += cache.insert(tokens, slots, window_slots=window, state=state).duplicates.tolist()
        for freed in [*settle(cache), cache.evict(choices.choice([0, 0, 1, 50, 400])), *settle(cache)]:
            returned += freed.slots.tolist()
        cache.check()
    assert sorted(returned + cache.reset().slots.tolist()) == list(written)


class Caller:
    """Calls in any order, now and then with a wrong argument or a failing allocation. Any call may be refused."""

    def __init__(self, data):
        self.choices, self.steps, self.prompts = Choices(data), steps_in(data), []

    def run(self, calls, *checked):
        for _ in range(self.steps):
            fail_allocation(self.choices.randrange(12) if self.choices.random() > 0.9 else -1)
            try:
                with contextlib.suppress(*REFUSALS):
                    self.choices.choice(calls)()
            finally:
                fail_allocation(-1)
            for each in checked:
                each.check()

    def mostly(self, value):
        return self.choices.value(["a"], 1) if self.choices.random() > 0.97 else value

    def pick(self, *options):
        return self.mostly(self.choices.choice(options))

    def recent(self, handles):
        if not handles:
            raise ValueError("there is nothing to call yet")
        return self.choices.choice(handles[-6:])

    def count(self):
        """Never near a limit, which would only make the call slow."""
        return self.choices.randrange(20) if self.choices.random() < 0.97 else self.choices.choice([-1, 2**62, None])

    def tokens(self):
        self.prompts.append(related_tokens(self.choices, self.prompts[-6:], 2))
        return self.choices.choice([list, np.int32, np.uint64])(self.prompts[-1])

    def namespace(self):
        return self.pick(None, None, None, "a")

    def ending(self):
        return {"outcome": self.pick(*OUTCOMES), "answer_len": self.pick(None, None, 0, 300)}

    def slots_below(self, end):
        return self.mostly([self.choices.randrange(end) for _ in range(self.choices.randrange(3))])


@target()
def careless_cache(data):
    it, fresh, nodes, locks, transfers = Caller(data), itertools.count(), [], [], []
    kind, page_size = it.choices.choice(KINDS), it.choices.randint(1, 2)
    cache = kind.cache(page_size, it.choices.choice(list(POLICIES.values())), it.choices.randint(1, 6), 12)

    def slots(count):
        return list(itertools.islice(fresh, count))

    def insert(after=None):
        tokens = it.tokens()
        pages = len(tokens) // page_size + (it.choices.random() > 0.9)
        layers = {"window_slots": slots(it.choices.randint(0, pages) * kind.window)}
        layers["state"] = it.choices.choice([next(fresh), None]) if kind.recurrent else None
        layers |= it.ending()
        nodes.append(cache.insert(it.mostly(tokens), slots(pages), it.namespace(), it.pick(0, 1), after, **layers).node)

    def match():
        found = cache.match_prefix(it.mostly(it.tokens()), it.namespace(), it.pick(True, False))
        nodes.extend([found.node, found.host_node])

    calls = [insert, insert, insert, match, match, lambda: insert(it.recent(nodes))]
    calls += [
        lambda: cache.evict(it.count(), window_tokens=it.pick(0, 0, 3), states=it.pick(0, 0, 1)),
        lambda: locks.append(cache.inc_lock_ref(it.mostly(it.recent(nodes)))),
        lambda: cache.dec_lock_ref(it.recent(nodes)),
        lambda: cache.invalidate(it.slots_below(next(fresh) + 1)),
        lambda: cache.count_request(it.mostly(it.recent(nodes)), it.tokens(), it.namespace()),
        lambda: (it.recent(nodes).slots, nodes.extend(it.recent(nodes).path)),
        lambda: cache.dec_lock_ref(it.recent(nodes), it.mostly(it.recent(locks).to_dec_params())),
        lambda: cache.load_back(it.recent(nodes), slots(it.choices.randrange(5))),
        lambda: transfers.extend(cache.take_transfers()),
        lambda: it.recent(transfers).complete(),
        lambda: it.recent(transfers).fail(),
        lambda: cache.reset() if it.choices.random() > 0.8 else repr(nodes[-3:]),
    ]
    it.run(calls, cache)


@target()
def careless_manager(data):
    it, leases, transfers = Caller(data), [], []
    kind, page_size = it.choices.choice(KINDS), it.choices.randint(1, 2)
    eviction = it.choices.choice(list(POLICIES.values()))
    options = {name: it.choices.random() > 0.5 for name in ("events", "stable_slots")}
    manager = kind.manager(40, page_size, eviction, it.choices.randint(1, 6), 24, **options)

    def acquire():
        names = "max_cached", "allocate", "headroom", "lookahead"
        terms = {name: it.count() for name in names if it.choices.random() > 0.8}
        leases.append(manager.acquire(it.mostly(it.tokens()), it.namespace(), session=it.pick(None, None, 1), **terms))

    def commit():
        lease = it.recent(leases)
        lease.commit(it.choices.choice([lease.length, it.count()]), checkpoint=it.pick(False, kind.recurrent))

    calls = [acquire, commit, lambda: it.recent(leases).release(**it.ending())] * 3
    calls += [
        lambda: it.recent(leases).extend(it.pick([0], [1, 0], [])),
        lambda: it.recent(leases).reserve(it.count(), it.pick(0, 0, 8)),
        lambda: manager.invalidate(it.slots_below(40)),
        lambda: it.recent(leases).truncate(it.count()),
        lambda: manager.release_session(1),
        lambda: manager.evict(it.count()),
        lambda: manager.load_back(it.tokens(), it.namespace()),
        lambda: transfers.extend(manager.take_transfers()),
        lambda: it.recent(transfers).complete(),
        lambda: it.recent(transfers).fail(),
        lambda: manager.reset() if it.choices.random() > 0.8 else manager.take_events(),
    ]
    try:
        it.run(calls, manager)
    finally:
        for lease in leases:
            lease.release()
    for transfer in transfers + manager.take_transfers():
        with contextlib.suppress(LockError):
            transfer.complete()
    manager.reset()
    assert manager.free_size == 40


@target()
def router(data):
    """A router and a prefix index."""
    it, routes, clock = Caller(data), [], fleets.Clock()
    block_size = it.choices.randint(1, 3)
    policies = [*fleets.POLICIES, *({"name": name, "block_size": block_size} for name in ("kv_cost", "least_delay"))]
    router = fleets.fleet(it.choices.choice(policies), capacity=it.choices.choice([None, 20]), clock=clock)
    index = PrefixIndex(it.choices.randrange(64), block_size)

    def url():
        return it.pick(*"abcde")

    def prompt():
        tokens = it.tokens()
        return it.pick(tokens, tokens, "".join("aé\U0001f600"[token] * 3 for token in tokens))

    def route():
        request = {
            "model": it.pick(None, None, "m"),
            "routing_key": it.pick(None, "k", "l"),
            "namespace": it.namespace(),
        }
        routes.append(router.route(prompt(), exclude=it.pick((), (), ["a"]), **request))

    def add_worker():
        role, model = it.choices.choice([("regular", None), ("prefill", "m"), ("decode", "m"), ("regular", "m")])
        router.add_worker(url(), role, model=model, capacity=it.pick(None, 1, 30))

    def announce():
        blocks = [it.choices.randrange(8) for _ in range(it.choices.randint(1, 3))]
        tokens = [block % 3 for block in blocks for _ in range(block_size)]
        stored = BlockStored(
            blocks, it.pick(None, None, *range(8)), tokens, block_size, tier=it.pick("gpu", "gpu", "cpu")
        )
        router.apply_events(url(), [it.pick(stored, stored, stored, BlockRemoved(blocks), AllBlocksCleared())])

    def wait():
        clock.now += it.choices.choice([0.001, 1, 100, 1e5])

    calls = [route] * 5 + [add_worker, announce, announce, wait, routes.clear]
    calls += [
        lambda: it.recent(routes).first_token(it.pick(None, 0, 5)),
        lambda: it.recent(routes).release(),
        lambda: it.recent(routes).fail(it.pick(None, None, "d")),
        lambda: it.recent(routes).cancel(),
        lambda: router.remove_worker(url()),
        lambda: router.set_healthy(url(), it.pick(True, False)),
        lambda: router.report_load(url(), it.pick(None, 0, 1000), it.pick(None, 0, 0.5, 1)),
        lambda: router.policies.set_policy(it.choices.choice(policies), model=it.pick(None, "m")),
        lambda: router.explain(prompt(), model=it.pick(None, "m")),
        lambda: index.insert(prompt(), url(), it.namespace()),
        lambda: index.match(prompt(), it.namespace()),
        lambda: index.remove_worker(url()),
    ]
    it.run(calls, router, index)
    routes.clear()
    stats = router.stats()
    assert stats.load == stats.pending_tokens == stats.draining_workers == 0
