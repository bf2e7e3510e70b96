"""A mock engine over a CacheManager, whose KV is the identity of the prefix that it was computed for.

Every pool is a NumPy array. A slot with two owners, or one that is read after it was freed, shows as a wrong identity.
An invalidated slot is marked as spoilt, and so is all that is computed or copied from it. No match may have one.
"""

import contextlib
from dataclasses import dataclass, field

import numpy as np
import pytest

from radixlib import CapacityError, LockError
from tests.support.cache.kinds import OUTCOMES, POLICIES, in_any_form, related_tokens

GARBAGE = -1


def identities(namespace, tokens):
    """For each position, a number that stands for the namespace and all the tokens up to there."""
    found, identity = [], namespace or 0
    for token in tokens:
        identity = (identity * 1_000_003 + token + 7) % (2**61 - 1)
        found.append(identity)
    return found


@dataclass(eq=False)
class Request:
    lease: object
    namespace: int | None
    session: str | None
    tokens: list
    computed: int
    expected: list = field(default_factory=list)
    table: list = field(default_factory=list)  # the slots that it was given, and its window slots by position
    window_table: dict = field(default_factory=dict)
    may_not_share: bool = False

    def spell(self, tokens):
        self.tokens, self.expected = tokens, identities(self.namespace, tokens)


class Engine:
    STEPS = ("acquire", "end_transfer") * 3 + ("advance",) * 6 + ("release",) * 2
    STEPS += ("decode", "speculate", "load_back", "evict", "end_session", "take_transfers", "take_transfers")
    STEPS += ("invalidate", "recompute")

    def __init__(self, rng, kind, policy, stable=None):
        self.rng, self.kind, self.stable = rng, kind, rng.random() < 0.5 if stable is None else stable
        self.page_size = page_size = rng.choice([1, 2, 4])
        self.first_slot, self.pages = rng.choice([0, 5]), rng.choice([12, 24, 60])
        self.window, self.window_pages = rng.randint(1, 3 * page_size), rng.choice([10, 24, 60])
        self.state_slots, host_pages = rng.choice([2, 5, 16]), rng.choice([4, 16, 80])
        self.manager = kind.manager(
            self.pages * page_size,
            page_size,
            POLICIES[policy],
            self.window,
            host_pages * page_size,
            first_slot=self.first_slot,
            events=rng.random() < 0.25,
            window_capacity=self.window_pages * page_size,
            state_capacity=self.state_slots,
            stable_slots=self.stable,
        )
        self.kv = np.full((self.first_slot + self.pages, page_size), GARBAGE)
        self.window_kv = np.full((self.first_slot + self.window_pages, page_size), GARBAGE)
        self.states = np.full(self.first_slot + self.state_slots, GARBAGE)
        self.host = np.full((host_pages, page_size), GARBAGE)
        self.spoilt, self.spoilt_on_host = np.zeros(len(self.kv), bool), np.zeros(host_pages, bool)
        self.requests, self.transfers, self.abandoned, self.prompts, self.histories = [], [], [], [], {}

    def run(self, steps):
        try:
            for _ in range(steps):
                with contextlib.suppress(CapacityError):
                    getattr(self, "reset" if self.rng.random() < 0.005 else self.rng.choice(self.STEPS))()
                self.verify()
            self.drain()
            self.audit()
        finally:
            self.manager.reset()

    def call(self, method, *args, **options):
        return method(*args, **options)

    def books(self):
        manager, stats = self.manager, self.manager.cache.stats()
        leases = [(each.lease.slots.tolist(), each.lease.length, each.lease.committed) for each in self.requests]
        pools = manager.free_size, manager.available_size, manager.window_free_size, manager.state_free_count
        return (leases, stats.requests, stats.hit_tokens), (pools, stats.total_size, stats.evicted_tokens)

    def ask(self, method, *args, **options):
        """A call that may be refused for lack of room, which must then change nothing."""
        before = self.books()
        try:
            return self.call(method, *args, **options)
        except CapacityError as error:
            self.expect_unchanged(before, error)
            raise

    def expect_unchanged(self, before, error):
        # Waiting for a write-back is the one refusal that starts an eviction.
        kept = 1 if self.kind.host == "write_back" and "written back" in str(error) else 2
        assert self.books()[:kept] == before[:kept]

    def prompt(self):
        return related_tokens(self.rng, self.prompts[-6:], self.page_size, 4), self.rng.choice([None, None, None, 1])

    def acquire(self):
        rng, (tokens, namespace) = self.rng, self.prompt()
        session = rng.choice([None, None, None, "a", "b"])
        if session in self.histories and rng.random() < 0.8:
            tokens = related_tokens(rng, [self.histories[session]], self.page_size, 5)
        if session is not None and any(request.session == session for request in self.requests):
            with pytest.raises(LockError):
                self.manager.acquire(tokens, session=session)
            return
        max_cached, allocate = rng.choice([None] * 5 + [rng.randint(0, 9)]), rng.choice([None, None, rng.randint(0, 6)])
        headroom, lookahead = rng.choice([0, 0, 0, 3 * self.page_size]), rng.choice([0, 0, 0, 1, 5])
        limit = max(0, min(len(tokens) - 1, len(tokens) if max_cached is None else max_cached))
        shared = self.manager.cache.peek(tokens[:limit], namespace)
        terms = {"max_cached": max_cached, "allocate": allocate, "headroom": headroom, "session": session}
        terms |= {"priority": rng.randint(0, 2), "lookahead": lookahead}
        last_state = self.manager.state_available_count == 1
        lease = self.ask(self.manager.acquire, in_any_form(rng, tokens), namespace, **terms)
        self.spoilt[lease.slots[self.pages_for(lease.cached_len) :]] = False
        assert not self.spoilt[lease.slots].any()
        request = Request(lease, namespace, session, [], lease.cached_len)
        request.spell(tokens)
        self.requests.append(request)
        self.prompts.append(tokens)
        if last_state and lease.cached_len < shared:  # it has taken that state's slot, and so cannot start from it
            assert self.manager.cache.peek(tokens[:limit], namespace) < shared
        else:
            self.expect_match(lease, shared, session)
        assert lease.cached_len <= limit
        allocated = len(tokens) if allocate is None else min(len(tokens), lease.cached_len + allocate)
        assert lease.room == allocated + lookahead
        assert self.manager.available_size >= headroom

    def pages_for(self, tokens):
        return -(-tokens // self.page_size)

    def expect_match(self, lease, shared, session):
        assert lease.cached_len == shared if session is None else lease.cached_len >= shared

    def write(self, request, start, values):
        lease = request.lease
        slots, window = lease.slots, lease.window_slots
        for position, value in enumerate(values, start):
            page, offset = divmod(position, self.page_size)
            self.kv[slots[page], offset] = value
            self.spoilt[slots[page]] = self.spoilt[slots[: page + 1]].any()
            if self.kind.window:
                self.window_kv[window[page - len(slots)], offset] = value
        if self.kind.recurrent and values:
            self.states[lease.state] = values[-1]

    def advance(self, request=None):
        """Compute a chunk, and mostly commit it."""
        if not self.requests:
            return
        rng = self.rng
        request = request or rng.choice(self.requests)
        lease, length = request.lease, len(request.tokens)
        end = rng.choice([length, length - length % self.page_size, rng.randint(0, length)])
        end = max(end, request.computed)
        if end > lease.room:
            headroom = rng.choice([0, 0, 2 * self.page_size])
            self.grow(request, lease.reserve, end - lease.room, headroom)
            assert self.manager.available_size >= headroom
        self.write(request, request.computed, request.expected[request.computed : end])
        request.computed = end
        if rng.random() < 0.9:
            count = end if rng.random() < 0.8 else rng.randint(lease.committed, end)
            checkpoint = self.kind.recurrent and count == end and end % self.page_size == 0 and rng.random() < 0.7
            self.commit(request, count, checkpoint)

    def commit(self, request, count, checkpoint):
        lease = request.lease
        before, state = lease.slots, lease.state
        changed = self.ask(lease.commit, count, checkpoint=checkpoint)
        assert changed.tolist() == np.flatnonzero(before != lease.slots).tolist()
        assert lease.committed == count
        if lease.state != state:
            assert checkpoint and lease.source_state == state
            self.states[lease.state] = GARBAGE
        if self.kind.sharing and not request.may_not_share and (checkpoint or not self.kind.recurrent):
            whole = count - count % self.page_size
            assert self.manager.cache.peek(request.tokens[:whole], request.namespace) == whole

    def grow(self, request, method, *arguments):
        before = request.lease.slots.tolist()
        added = self.ask(method, *arguments)
        self.spoilt[added] = False
        assert request.lease.slots.tolist() == before + added.tolist()
        self.verify_stable(request)

    def decode(self):
        if self.requests:
            request = self.rng.choice(self.requests)
            tokens = [self.rng.randint(0, 1) for _ in range(self.rng.randint(0, 3))]
            self.grow(request, request.lease.extend, tokens)
            request.spell(request.tokens + tokens)
            self.advance(request)

    def recompute(self):
        """Compute a prompt again, as for its logprobs, and then ask for room that only its duplicates can give."""
        if not self.prompts:
            return
        manager, tokens = self.manager, self.rng.choice(self.prompts[-6:])
        lease = self.ask(manager.acquire, tokens, max_cached=0)
        self.spoilt[lease.slots] = False
        request = Request(lease, None, None, [], 0)
        request.spell(tokens)
        self.requests.append(request)
        self.advance(request)
        available = min(manager.available_size, manager.window_available_size if self.kind.window else manager.capacity)
        pages = len(lease.slots)
        with contextlib.suppress(CapacityError):
            self.grow(request, lease.reserve, available + self.page_size)
            self.kv[lease.slots[pages:]] = GARBAGE
            self.window_kv[lease.window_slots[pages - len(lease.slots) :]] = GARBAGE
            self.verify()
        self.release(request)

    def speculate(self):
        """Compute drafts in reserved room, then keep some. The state is left spoilt if the request ends there."""
        ready = [request for request in self.requests if 0 < request.computed == len(request.tokens)]
        if not ready:
            return
        request, drafts = self.rng.choice(ready), self.rng.randint(1, 5)
        self.grow(request, request.lease.reserve, drafts)
        accepted = [self.rng.randint(0, 1) for _ in range(self.rng.randint(0, drafts))]
        assert self.call(request.lease.extend, accepted).tolist() == []
        self.write(request, request.computed, [GARBAGE] * drafts)
        end = self.rng.randint(request.lease.committed, request.computed + len(accepted))
        self.call(request.lease.truncate, end)
        request.spell((request.tokens + accepted)[:end])
        start, request.computed = min(request.computed, end), end
        if self.rng.random() < 0.3:
            self.release(request)
            return
        self.write(request, start, request.expected[start:])
        if self.kind.recurrent and end:
            self.states[request.lease.state] = request.expected[-1]

    def release(self, request=None):
        if self.requests:
            request = request or self.rng.choice(self.requests)
            self.requests.remove(request)
            self.prompts.append(request.tokens)
            if request.session is not None:
                self.histories[request.session] = request.tokens
            ending = {"answer_len": self.rng.choice([None, 0, 300]), "finished": self.rng.random() < 0.9}
            self.call(request.lease.release, self.rng.choice(OUTCOMES), **ending)

    def invalidate(self):
        """Any slot: one that is free or cached, or that a lease, a session or a transfer holds."""
        in_use = [slot for request in self.requests for slot in request.lease.slots.tolist()]
        slots = [*in_use, *range(self.first_slot, self.first_slot + self.pages)]
        slots = [self.rng.choice(slots) for _ in range(self.rng.choice([1, 1, 3]))]
        self.call(self.manager.invalidate, slots)
        self.spoilt[slots] = True
        for request in self.requests:
            row = request.lease.slots
            self.spoilt[row] = np.logical_or.accumulate(self.spoilt[row])
            # A stable lease's slots do not show which of the tree's it depends on.
            request.may_not_share |= self.stable or self.spoilt[row].any()

    def end_session(self, session=None):
        session = session or self.rng.choice(["a", "b"])
        self.call(self.manager.release_session, session)
        for request in self.requests:
            request.session = None if request.session == session else request.session

    def evict(self):
        self.call(self.manager.evict, self.rng.randint(0, 8 * self.page_size))

    def load_back(self):
        if self.prompts:
            self.ask(self.manager.load_back, [*self.rng.choice(self.prompts[-12:]), 0])

    def pools_of(self, transfer):
        return (self.kv, self.host) if transfer.to_host else (self.host, self.kv)

    def take_transfers(self):
        self.call(self.manager.take_events)
        for transfer in self.call(self.manager.take_transfers):
            source, target = self.pools_of(transfer)
            target[transfer.target] = GARBAGE
            waiting = self.abandoned if self.rng.random() < 0.03 else self.transfers
            waiting.append((transfer, source[transfer.source]))

    def end_transfer(self):
        if not self.transfers:
            self.take_transfers()
            return
        transfer, at_start = self.transfers.pop(self.rng.randrange(len(self.transfers)))
        source, target = self.pools_of(transfer)
        assert (source[transfer.source] == at_start).all() and (target[transfer.target] == GARBAGE).all()
        arrived = self.rng.random() < 0.8
        if arrived:
            target[transfer.target] = at_start
            if transfer.to_host:
                self.spoilt_on_host[transfer.target] = self.spoilt[transfer.source]
            else:
                self.spoilt[transfer.target] = self.spoilt_on_host[transfer.source]
        assert self.call(transfer.complete if arrived else transfer.fail).num_tokens == 0

    def reset(self):
        self.call(self.manager.reset)
        for request in self.requests:
            with pytest.raises(LockError):
                request.lease.commit(0)
            request.lease.release()
        self.requests = []

    def verify(self):
        self.manager.check()
        shared, own, own_window, own_states = set(), [], [], []
        for request in self.requests:
            lease = request.lease
            self.verify_reads(request)
            slots, window = lease.slots.tolist(), lease.window_slots.tolist()
            assert lease.length == len(request.tokens)
            assert len(slots) == max(self.pages_for(lease.room), len(request.table))
            self.verify_stable(request)
            assert min(slots + window, default=self.first_slot) >= self.first_slot
            first_own = lease.committed // self.page_size if self.kind.sharing else 0
            shared.update(slots[:first_own])
            own += slots[first_own:]
            own_window += window[max(0, len(window) - len(slots) + first_own) :]
            own_states += [lease.state] * self.kind.recurrent
        for transfer, _ in self.transfers + self.abandoned:
            own += [] if transfer.to_host else transfer.target.tolist()
        for slots in [*own, *shared], own_window, own_states:
            assert len(set(slots)) == len(slots)

    def verify_stable(self, request):
        if not self.stable:
            return
        slots, window = request.lease.slots.tolist(), request.lease.window_slots.tolist()
        assert slots[: len(request.table)] == request.table
        request.table = slots
        for position, slot in enumerate(window, len(slots) - len(window)):
            assert request.window_table.setdefault(position, slot) == slot

    def verify_reads(self, request):
        lease, computed = request.lease, request.computed
        assert self.kv[lease.slots].ravel()[:computed].tolist() == request.expected[:computed]
        if self.kind.window:
            start = (len(lease.slots) - len(lease.window_slots)) * self.page_size
            assert start <= max(0, lease.committed - self.window), "the window of the next token is there"
            assert start > lease.committed - self.window - 2 * self.page_size, "what slid out is given back"
            held = self.window_kv[lease.window_slots].ravel()[: computed - start]
            assert held.tolist() == request.expected[start:computed]
        if self.kind.recurrent and computed:
            starts_afresh = lease.source_state is not None and computed == lease.committed
            assert self.states[lease.source_state if starts_afresh else lease.state] == request.expected[computed - 1]

    def end_all_transfers(self):
        self.take_transfers()
        self.transfers, self.abandoned = self.transfers + self.abandoned, []
        while self.transfers:
            self.end_transfer()

    def drain(self):
        manager, cache = self.manager, self.manager.cache
        while self.requests:
            self.release()
        self.end_session("a")
        self.end_session("b")
        self.end_all_transfers()
        manager.check()
        assert manager.free_size + cache.total_size == manager.available_size == self.pages * self.page_size
        if self.kind.window:
            assert manager.window_free_size + cache.window_size == self.window_pages * self.page_size
            assert manager.window_available_size == self.window_pages * self.page_size
        if self.kind.recurrent:
            assert manager.state_free_count + cache.state_count == manager.state_available_count == self.state_slots

    def insist(self, method, *args, **options):
        """With no lease open, only a write-back can be in the way, and waiting for it must help."""
        for _ in range(self.pages):
            with contextlib.suppress(CapacityError):
                return self.call(method, *args, **options)
            self.end_all_transfers()
        return self.call(method, *args, **options)

    def audit(self):
        """Read back what recent prompts left in either tier, and then take all the room there is."""
        for tokens in self.prompts[-20:]:
            self.insist(self.manager.load_back, [*tokens, 0])
            self.end_all_transfers()
            with self.insist(self.manager.acquire, [*tokens, 0], allocate=0) as lease:
                request = Request(lease, None, None, [], lease.cached_len)
                request.spell(tokens)
                self.verify_reads(request)
                assert not self.spoilt[lease.slots].any()
            self.end_all_transfers()
        room = min(self.pages, self.window_pages) * self.page_size
        self.insist(self.manager.acquire, [9] * room).release()
