"""The cache as a trie of single pages, written to be obviously right. Everything is recomputed when it is asked for."""

import itertools
from dataclasses import dataclass, field

# The smallest goes first. A policy that is not here may choose any unlocked leaf.
RANKS = {
    "lru": lambda page: page.last_access,
    "mru": lambda page: -page.last_access,
    "fifo": lambda page: page.created,
    "filo": lambda page: -page.created,
    "lfu": lambda page: page.hit_count,
    "priority": lambda page: page.priority,
    "user": lambda page: (-page.hit_count, page.priority),
} | dict.fromkeys(
    ["slru", "slru-small", "slru-late"], lambda page: (page.protected, max(page.last_access, page.demoted_at))
)
SEGMENTS = {"slru": (2, 0.8), "slru-small": (2, 0.25), "slru-late": (3, 1.0)}


@dataclass(eq=False)
class Page:
    parent: "Page | None" = field(default=None, repr=False)
    namespace: object = None
    prefix: tuple = ()
    children: dict = field(default_factory=dict, repr=False)
    slot: int | None = None
    window_slot: int | None = None
    state: int | None = None
    host_slot: int | None = None
    copied: bool = False
    hit_count: int = 1
    priority: int = 0
    created: int = 0
    last_access: int = 0
    protected: bool = False
    demoted_at: int = 0
    locks: int = 0
    tickets: list = field(default_factory=list, repr=False)
    transfers: int = 0
    departures: int = 0
    invalid: bool = False
    removed: bool = False

    def __post_init__(self):
        self.path = [*self.parent.path, self] if self.parent else []


class Model:
    def __init__(self, page_size, policy, window, recurrent):
        self.page_size, self.recurrent = page_size, recurrent
        self.rank, self.segments = RANKS.get(policy), SEGMENTS.get(policy)
        self.window_pages = -(-window // page_size) if window else 0
        self.clock = itertools.count(1)
        self.root, self.pages = Page(), []
        # Window slots and states of removed pages, which the next EvictResult must report.
        self.owed_window, self.owed_states = [], []

    def keys(self, tokens, namespace):
        whole = range(0, len(tokens) - self.page_size + 1, self.page_size)
        return [(namespace, tuple(tokens[start : start + self.page_size])) for start in whole]

    def walk(self, tokens, namespace, start=None, slots=()):
        """The pages, in either tier, that spell the start of `tokens`. Only its slot leads to an invalid one."""
        page, found = start or self.root, []
        for key, slot in zip(
            self.keys(tokens, namespace), itertools.chain(slots, itertools.repeat(None)), strict=False
        ):
            key = (key, slot) if (key, slot) in page.children else key
            if key not in page.children:
                break
            page = page.children[key]
            found.append(page)
        return found

    def last_window(self, page):
        return page.path[-self.window_pages :] if self.window_pages else []

    def usable(self, page):
        has_window = all(each.window_slot is not None for each in self.last_window(page))
        return has_window and (page.state is not None or not self.recurrent)

    def ends(self, tokens, namespace):
        """The last page of the match on the device, of the match in either tier, and of the match of KV alone."""
        found = self.walk(tokens, namespace)
        usable = [page for page in found if self.usable(page)]
        on_device = [page for page in usable if page.slot is not None]
        return [[self.root, *pages][-1] for pages in (on_device, usable, found)]

    def use(self, pages, credited):
        now = next(self.clock)
        for page in pages:
            page.last_access = now
        for page in credited:
            page.hit_count += 1
            self.promote(page)
        return now

    def promote(self, page):
        if self.segments and page.slot is not None and page.hit_count >= self.segments[0]:
            page.protected = True

    def arrive(self, page, slot):
        page.slot = slot
        self.promote(page)

    def insert(self, start, tokens, namespace, slots, priority):
        """Returns the pages that spell `tokens`, and the duplicates among `slots`."""
        pages = self.walk(tokens, namespace, start, slots)
        differing = [i for i, page in enumerate(pages) if page.slot not in (None, slots[i])]
        now = self.use(pages, pages[differing[0] : differing[-1] + 1] if differing else [])
        for key in self.keys(tokens, namespace)[len(pages) :]:
            parent = pages[-1] if pages else start
            page = Page(parent, namespace, parent.prefix + key[1], priority=priority, created=now, last_access=now)
            parent.children[key], page.invalid = page, parent.invalid
            pages.append(page)
            self.pages.append(page)
        for page, slot in zip(pages, slots, strict=False):
            if page.slot is None:
                self.arrive(page, slot)
        for page in start.path + pages:
            page.priority = max(page.priority, priority)
        return pages, [slots[i] for i in differing]

    def on_device(self):
        return [page for page in self.pages if page.slot is not None]

    def pinned(self):
        return {above for page in self.pages if page.locks or page.transfers for above in page.path}

    def evictable(self):
        pinned = self.pinned()
        return [page for page in self.on_device() if page not in pinned]

    def leaves(self):
        return [page for page in self.evictable() if all(child.slot is None for child in page.children.values())]

    def unlocked_window(self):
        locked = {above for page in self.pages if page.locks for above in self.last_window(page)}
        return {page.window_slot: page for page in self.pages if page.window_slot is not None and page not in locked}

    def unlocked_states(self):
        with_state = [page for page in self.pages if page.state is not None]
        return {page.state: page for page in with_state if not any(ticket.holds_state for ticket in page.tickets)}

    def demote_excess(self):
        """What `slru` does at the start of an eviction."""
        if self.segments:
            protected = [page for page in self.pages if page.protected]
            protected.sort(key=lambda page: (page.last_access, -len(page.path)))
            for page in protected[: max(0, len(protected) - int(self.segments[1] * len(self.on_device())))]:
                page.protected, page.demoted_at = False, next(self.clock)

    def legal_victims(self):
        leaves = self.leaves()
        if unusable := [page for page in leaves if not self.usable(page)]:
            return unusable
        return [min(leaves, key=lambda page: (self.rank(page), page.last_access))] if self.rank else leaves

    def invalidate(self, slots):
        for page in self.pages:  # parents come first
            if not page.invalid and not page.parent.invalid and page.slot in slots:
                page.parent.children[self.detach(page), page.slot] = page
                page.invalid = True
            page.invalid |= page.parent.invalid

    def sweep(self):
        """Removes the invalid pages that nothing holds, and returns their device slots."""
        pinned = self.pinned()
        garbage = [page for page in self.pages if page.invalid and page not in pinned]
        for page in reversed(garbage):
            self.remove(page)
        return [page.slot for page in garbage if page.slot is not None]

    def detach(self, page):
        key = next(key for key, child in page.parent.children.items() if child is page)
        del page.parent.children[key]
        return key

    def leave_device(self, page):
        page.slot, page.protected = None, False
        page.departures += 1
        if not page.copied:
            self.remove(page)

    def remove(self, page):
        for child in list(page.children.values()):
            self.remove(child)
        self.detach(page)
        self.pages.remove(page)
        page.removed = True
        self.owed_window += [page.window_slot] * (page.window_slot is not None)
        self.owed_states += [page.state] * (page.state is not None)

    def clear(self):
        for page in list(self.root.children.values()):
            self.remove(page)
        self.root.removed, self.root = True, Page()
