"""Makes random calls on a RadixCache and on the model, and holds each result to the model's.

Where the cache has a choice (which window page, state or host copy goes), this checks that it was legal and follows it.
"""

import itertools
from dataclasses import dataclass

import pytest

from radixlib import DecLockRefParams, LockError, StaleNodeError
from tests.support.cache.kinds import OUTCOMES, POLICIES, in_any_form, related_tokens
from tests.support.cache.model import Model, Page

NAMESPACES = [None, None, None, None, 1, "1"]
COPIED_FROM_HITS = {"write_through": 1, "write_through_selective": 2}


@dataclass(eq=False)
class Handle:
    node: object
    page: Page
    departures: int | None  # None for a handle on a host page, which does not mind the device
    namespace: object

    @property
    def stale(self):
        return self.page.removed or self.departures not in (None, self.page.departures)


@dataclass(eq=False)
class Ticket:
    handle: Handle
    lock: object
    holds_state: bool


@dataclass(eq=False)
class Flight:
    transfer: object
    pages: list
    slots: list  # the device slots that a load was given


class Comparison:
    STEPS = ("insert",) * 6 + ("match", "evict", "end_transfer") * 4 + ("lock", "unlock", "unlock", "load_back")
    STEPS += ("invalidate",)

    def __init__(self, rng, kind, policy):
        self.rng, self.kind = rng, kind
        self.page_size = rng.choice([1, 1, 2, 3])
        window, self.host_pages = rng.randint(1, rng.choice([3, 7]) * self.page_size), rng.choice([3, 8, 20, 200])
        self.cache = kind.cache(self.page_size, POLICIES[policy], window, self.host_pages * self.page_size)
        self.model = Model(self.page_size, policy, window if kind.window else None, kind.recurrent)
        self.fresh = itertools.count()
        self.prompts, self.handles, self.tickets, self.flights = [], [], [], []
        self.detached = []  # transfers that outlived a reset, each with the device and host slots that it keeps
        self.requests = self.input_tokens = self.hit_tokens = 0

    def run(self, steps):
        for _ in range(steps):
            getattr(self, "reset" if self.rng.random() < 0.005 else self.rng.choice(self.STEPS))()
            self.verify()

    def call(self, method, *args, **options):
        return method(*args, **options)

    def size(self, pages):
        return len(pages) * self.page_size

    def prompt(self):
        return related_tokens(self.rng, self.prompts[-8:], self.page_size, 4), self.rng.choice(NAMESPACES)

    def keep(self, node, page, namespace):
        departures = None if page.path and page.slot is None else page.departures
        self.handles.append(Handle(node, page, departures, namespace))
        del self.handles[:-12]
        assert node.depth == len(page.prefix)

    def match(self, prompt=None):
        tokens, namespace = prompt or self.prompt()
        count = self.rng.random() < 0.8
        device, host, kv = self.model.ends(tokens, namespace)
        key = in_any_form(self.rng, tokens)
        assert self.cache.peek(key, namespace) == len(device.prefix)
        found = self.call(self.cache.match_prefix, key, namespace, count)
        assert (found.length, found.branch_len) == (len(device.prefix), len(kv.prefix))
        assert found.host_length == len(host.prefix) - len(device.prefix)
        assert found.slots.tolist() == [page.slot for page in device.path]
        assert found.window_slots.tolist() == [page.window_slot for page in self.model.last_window(device)]
        assert found.state == device.state
        self.model.use(host.path, host.path if count else [])
        if not count and self.rng.random() < 0.5:
            count = True
            self.call(self.cache.count_request, found.host_node, key, self.rng.choice([None, namespace]))
            self.model.use(host.path, host.path)
        self.keep(found.node, device, namespace)
        self.keep(found.host_node, host, namespace)
        self.requests += count
        self.input_tokens += count * len(tokens)
        self.hit_tokens += count * found.length
        self.follow_early_writes(host.path if count and self.kind.host == "write_through_selective" else [])
        return found, host

    def offered(self, cached, count):
        """Slots as an engine has them: the cache's for what it matched, and its own for what it computed."""
        reuse = self.rng.choice([0, 0.7, 1, 1])
        cached = (cached + [None] * count)[:count]
        return [slot if slot is not None and self.rng.random() < reuse else next(self.fresh) for slot in cached]

    def insert(self):
        rng, model = self.rng, self.model
        (tokens, namespace), start, after = self.prompt(), model.root, None
        if self.handles and rng.random() < 0.25:
            handle = rng.choice(self.handles)
            start, after = handle.page, handle.node
            if handle.stale or (start.path and start.slot is None):
                with pytest.raises(StaleNodeError):
                    self.cache.insert([], [], after=after)
                return
            tokens = tokens[len(start.prefix) :] or tokens[: 2 * self.page_size]
            namespace = handle.namespace if start.path or namespace is None else namespace
        read, invalid = [], [page for page in model.on_device() if page.invalid]
        if after is None and invalid and rng.random() < 0.3:  # a reader of invalid pages goes on from them
            last = rng.choice(invalid)
            tokens, namespace = [*last.prefix, *tokens[: 2 * self.page_size]], last.namespace
            read = [page.slot for page in last.path]
        whole, with_state = len(tokens) // self.page_size, self.kind.recurrent and rng.random() < 0.8
        if with_state:
            tokens = tokens[: whole * self.page_size]
        known = model.walk(tokens, namespace, start, read)
        given = whole + (len(tokens) % self.page_size > 0 and rng.random() < 0.5)
        slots = read + self.offered([page.slot for page in known], given)[len(read) :]
        first_window = rng.choice([0, max(0, whole - model.window_pages), rng.randint(0, given)])
        window = self.offered([page.window_slot for page in known], given)[first_window:] if self.kind.window else None
        state = self.offered([page.state for page in known[whole - 1 :]], 1)[0] if with_state else None
        priority = rng.randint(-1, 2)

        named = None if after is not None and namespace == handle.namespace and rng.random() < 0.5 else namespace
        options = {"window_slots": window, "state": state, "outcome": rng.choice(OUTCOMES)}
        offer = in_any_form(rng, tokens), in_any_form(rng, slots)
        added = self.call(self.cache.insert, *offer, named, priority, after, **options)
        window = (window or [])[: max(0, whole - first_window)]
        cached = [page.slot for page in known if page.slot is not None]
        assert (added.prefix_len, added.slots.tolist()) == (self.size(cached), cached)
        if self.kind.sharing:
            pages, duplicates = model.insert(start, tokens, namespace, slots, priority)
            end = pages[-1] if pages else start
            for page, slot in zip(pages[first_window:], window, strict=False):
                page.window_slot = slot if page.window_slot is None else page.window_slot
            kept_window = [page.window_slot for page in pages[first_window:]][: len(window)]
            if end.path and end.state is None:
                end.state = state
        else:
            end, duplicates, kept_window = start, slots[:whole], []
        assert added.duplicates.tolist() == duplicates
        assert added.window_slots.tolist() == kept_window
        assert added.window_duplicates.tolist() == [slot for slot in window if slot not in kept_window]
        assert added.duplicate_state == (state if state != end.state else None)
        self.prompts.append(start.prefix + tuple(tokens))
        self.keep(added.node, end, namespace)
        self.follow_early_writes(end.path if after is None and not end.invalid else [])

    def lock(self):
        if not self.handles:
            return
        handle = self.rng.choice(self.handles)
        if handle.stale:
            with pytest.raises(StaleNodeError):
                self.cache.inc_lock_ref(handle.node)
            return
        before = self.size(self.model.evictable())
        ticket = Ticket(handle, self.call(self.cache.inc_lock_ref, handle.node), handle.page.state is not None)
        handle.page.locks += 1
        handle.page.tickets.append(ticket)
        self.tickets.append(ticket)
        assert ticket.lock.delta == self.size(self.model.evictable()) - before

    def unlock(self):
        held = [ticket for ticket in self.tickets if ticket in ticket.handle.page.tickets and not ticket.handle.stale]
        if not self.tickets:
            return
        ticket = self.rng.choice(held if held and self.rng.random() < 0.8 else self.tickets)
        node, page, own = ticket.handle.node, ticket.handle.page, ticket.lock.to_dec_params()
        params = self.rng.choice([own, own, None, DecLockRefParams(swa_uuid_for_lock=ticket.lock.swa_uuid_for_lock)])
        if ticket.handle.stale or not page.locks or (params is own and ticket not in page.tickets):
            with pytest.raises((LockError, StaleNodeError) if ticket.handle.stale else LockError):
                self.cache.dec_lock_ref(node, params)
            return
        before = self.size(self.model.evictable())
        released = self.call(self.cache.dec_lock_ref, node, params)
        page.locks -= 1
        # A release that names no lock could be anyone's, so every ticket stays good while a lock is left.
        page.tickets = [each for each in page.tickets if page.locks and not (each is ticket and params is own)]
        assert released.delta == self.size(self.model.evictable()) - before

    def evict(self):
        rng, model = self.rng, self.model
        tokens = rng.choice([0, 1, 1, rng.randint(1, 4 * self.page_size), rng.randint(1, 12 * self.page_size)])
        window_tokens, states = rng.choice([0, 0, 0, 1, 5]), rng.choice([0, 0, 0, 0, 1, 2])
        wanted = min(-(-tokens // self.page_size), len(model.evictable()))
        freed = self.cache.evict(tokens, window_tokens=window_tokens, states=states)
        transfers = self.cache.take_transfers()
        written = [slot for transfer in transfers for slot in transfer.source.tolist()]
        evicted = self.follow_sweep(freed)
        wanted = max(0, wanted - (len(freed.slots) - len(evicted)))
        if wanted:
            model.demote_excess()
        if transfers:
            assert self.kind.host == "write_back"
            assert set(written) <= {page.slot for page in model.evictable()}
            assert len(evicted) + len(written) <= wanted
        else:
            assert len(evicted) == wanted
        left = self.follow_departures(evicted, model.leaves if transfers else model.legal_victims)
        self.follow_writes(transfers, left)
        self.follow_layers(freed, -(-window_tokens // self.page_size), states)

    def invalidate(self):
        locked = [page.slot for page in self.model.on_device() if page.locks]
        slots = [next(self.fresh), *locked, *(page.slot for page in self.model.on_device()[-6:])]
        slots = [self.rng.choice(slots) for _ in range(self.rng.choice([0, 1, 1, 3]))]
        freed = self.cache.invalidate(in_any_form(self.rng, slots))
        self.model.invalidate(slots)
        assert self.follow_sweep(freed) == []
        self.follow_layers(freed)

    def follow_sweep(self, freed):
        """Every EvictResult has all the invalid pages that nothing holds. Returns its other slots."""
        assert freed.num_tokens == self.size(freed.slots)
        others = freed.slots.tolist()
        for slot in self.model.sweep():
            others.remove(slot)
        return others

    def follow_departures(self, slots, legal):
        remaining, left = list(slots), []
        while remaining:
            victims = [page for page in legal() if page.slot in remaining]
            assert victims, f"{remaining} were freed, but the next to go is one of {legal()}"
            victim = min(victims, key=lambda page: remaining.index(page.slot))
            remaining.remove(victim.slot)
            self.model.leave_device(victim)
            left.append(victim)
        return left

    def follow_layers(self, freed, window_pages=0, states=0):
        model = self.model
        assert freed.window_tokens == self.size(freed.window_slots)
        for slots, owed, unlocked, wanted, name in (
            (freed.window_slots.tolist(), model.owed_window, model.unlocked_window(), window_pages, "window_slot"),
            (freed.states.tolist(), model.owed_states, model.unlocked_states(), states, "state"),
        ):
            assert len(set(slots)) == len(slots) == max(len(owed), min(wanted, len(owed) + len(unlocked)))
            assert set(owed) <= set(slots) <= set(owed) | set(unlocked)
            for slot in set(slots) - set(owed):
                setattr(unlocked[slot], name, None)
            owed.clear()

    def host_room(self):
        kept = {slot for _, _, host_slots in self.detached for slot in host_slots}
        return self.host_pages - len(kept) - sum(page.host_slot is not None for page in self.model.pages)

    def follow_early_writes(self, path):
        hits = COPIED_FROM_HITS.get(self.kind.host, float("inf"))
        due = list(itertools.takewhile(lambda page: page.hit_count >= hits, [p for p in path if p.host_slot is None]))
        fits = len(due) <= self.host_room()
        for page in self.follow_writes(self.cache.take_transfers(), []):
            assert page.hit_count >= hits
            assert page.parent is self.model.root or page.parent.host_slot is not None
        self.expect_copies(due if fits else [])

    def expect_copies(self, pages):
        assert all(page.host_slot is not None for page in pages)

    def follow_writes(self, transfers, just_left):
        """A target that the model has in use tells which host page was evicted for it."""
        model = self.model
        targets = [slot for transfer in transfers for slot in transfer.target.tolist()]
        assert len(set(targets)) == len(targets) and all(0 <= slot < self.host_pages for slot in targets)
        assert not any(set(targets) & set(host_slots) for _, _, host_slots in self.detached)
        evicted, pinned = False, model.pinned()
        for page in sorted(model.pages, key=lambda page: -len(page.path)):
            if page.host_slot in targets:
                assert page.slot is None and not page.children and page not in pinned
                evicted |= page not in just_left
                model.remove(page)
            elif page in just_left and not page.children and not model.usable(page) and self.has_lost(page):
                model.remove(page)
        by_slot, written = {page.slot: page for page in model.on_device()}, []
        for transfer in transfers:
            assert transfer.to_host
            pages = [by_slot[slot] for slot in transfer.source.tolist()]
            for page, slot in zip(pages, transfer.target.tolist(), strict=True):
                assert page.host_slot is None
                page.host_slot = slot
                page.transfers += 1
            self.flights.append(Flight(transfer, pages, []))
            written += pages
        assert not evicted or self.host_room() == 0 or self.kind.host == "write_back"
        return written

    def has_lost(self, page):
        """A copy that no match can use may be kept or not, and only a match tells which."""
        found = self.cache.match_prefix(page.prefix, page.namespace, count=False)
        self.model.use(page.path[: (found.length + found.host_length) // self.page_size], [])
        return found.branch_len < len(page.prefix)

    def load_back(self):
        away = [page for page in self.model.pages if page.slot is None and self.model.usable(page) and not page.invalid]
        if not away:
            return
        end = self.rng.choice(away)
        found, _ = self.match((end.prefix, end.namespace))
        slots = [next(self.fresh) for _ in range(found.host_length // self.page_size)]
        self.call(self.cache.load_back, found.host_node, slots)
        (transfer,) = self.cache.take_transfers()
        pages = [page for page in end.path if page.slot is None]
        assert not transfer.to_host and transfer.source.tolist() == [page.host_slot for page in pages]
        assert len(set(transfer.target.tolist()) & set(slots)) == len(pages)
        for page in pages:
            page.transfers += 1
        self.flights.append(Flight(transfer, pages, slots))

    def end_transfer(self):
        if self.detached and self.rng.random() < 0.3:
            transfer, slots, _ = self.detached.pop(self.rng.randrange(len(self.detached)))
            freed = self.rng.choice([transfer.complete, transfer.fail])()
            assert sorted(self.follow_sweep(freed)) == sorted(slots)
            self.follow_layers(freed)
        elif self.flights:
            self.land(self.flights.pop(self.rng.randrange(len(self.flights))), self.rng.random() < 0.8)

    def land(self, flight, arrived):
        transfer, unused = flight.transfer, set(flight.slots)
        freed = transfer.complete() if arrived else transfer.fail()
        for page, target in zip(flight.pages, transfer.target.tolist(), strict=True):
            page.transfers -= 1
            if transfer.to_host:
                page.host_slot, page.copied = target if arrived else None, arrived
            elif arrived and page.slot is None:
                self.model.arrive(page, target)
                unused.remove(target)
        others = self.follow_sweep(freed)
        if transfer.to_host and arrived and self.kind.host == "write_back":
            assert all(page.copied for page in self.follow_departures(others, self.model.leaves))
        else:
            assert sorted(others) == sorted(unused)
        self.follow_layers(freed)
        with pytest.raises(LockError):
            self.rng.choice([transfer.complete, transfer.fail])()

    def reset(self):
        slots = {page.slot for page in self.model.on_device()}
        for flight in self.flights:
            kept = flight.slots or flight.transfer.source.tolist()
            self.detached.append((flight.transfer, kept, [page.host_slot for page in flight.pages]))
            slots -= set(kept)
        self.flights = []
        self.model.clear()
        freed = self.cache.reset()
        assert sorted(freed.slots.tolist()) == sorted(slots)
        self.follow_layers(freed)

    def verify(self):
        cache, model = self.cache, self.model
        cache.check()
        total, evictable = self.size(model.on_device()), self.size(model.evictable())
        assert (cache.total_size, cache.evictable_size, cache.protected_size) == (total, evictable, total - evictable)
        window = [page for page in model.pages if page.window_slot is not None]
        assert cache.window_size == self.size(window + model.owed_window)
        assert cache.state_count == sum(page.state is not None for page in model.pages) + len(model.owed_states)
        assert cache.host_size == self.size([page for page in model.pages if page.copied])
        stats = cache.stats()
        assert (stats.requests, stats.input_tokens) == (self.requests, self.input_tokens)
        assert stats.hit_tokens == self.hit_tokens
        self.verify_handles()

    def verify_handles(self):
        pinned, accesses, creations = self.model.pinned(), set(), set()
        for handle in self.handles:
            node, page = handle.node, handle.page
            if handle.stale:
                with pytest.raises(StaleNodeError):
                    _ = node.depth
            elif page.path:
                assert (node.depth, node.hit_count, node.priority) == (len(page.prefix), page.hit_count, page.priority)
                assert node.locked == (page in pinned)
                assert node.slots.tolist() == [each.slot for each in page.path if each.slot is not None]
                self.verify_path(node, page)
                accesses.add((page.last_access, node.last_access))
                creations.add((page.created, node.created))
        for times in accesses, creations:  # only the order of logical times is promised
            for earlier, later in itertools.pairwise(sorted(times)):
                assert earlier[0] < later[0] and earlier[1] < later[1]

    def verify_path(self, node, page):
        path = node.path
        depths = [each.depth for each in path]
        forks = {len(each.prefix) for each in page.path[:-1] if len(each.children) > 1}
        assert path[-1] == node and depths == sorted(set(depths)) and forks <= set(depths)
