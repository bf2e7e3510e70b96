"""The order in which SGLang's unified cache evicts full KV, windows and states, from the stamps on its nodes."""

from operator import attrgetter
from typing import Any

from radixlib import RadixError, ReturnModel, Visit
from radixlib.integrations._advice import Advice

# SGLang's media ids have 63 bits. The model takes each id as two 32-bit words, so its lengths are twice SGLang's.
WORDS = 2
STAMP = "radixlib_stamp"  # a node's attribute
_DEAD, _AS_LRU = -1.0, 1.0
# A list of windows or states is sorted again after this many requests, or a sixteenth of its length if that is more.
_SORT_INTERVAL = 4
_RECENCY = attrgetter("last_access_time", "id")


class Stamp:
    """On a node: the last request that used it, and its rank as it was last worked out."""

    __slots__ = ("length", "rank", "ranked_until", "visit")

    def __init__(self, visit: Visit, length: int) -> None:
        self.visit = visit
        self.length = length  # to the node's end, in the model's words
        self.rank, self.ranked_until = _AS_LRU, -1


def stamp_of(node: Any) -> Stamp | None:
    """None for a node that no request has used, such as one that was fetched from storage."""
    stamp: Stamp | None = node.__dict__.get(STAMP)
    return stamp


class Ranks:
    """The tree's eviction strategy. Windows and states ignore that, so their LRU lists are sorted as well."""

    def __init__(self, cache: Any, model: ReturnModel, advice: Advice, needs_window: bool) -> None:
        self._core, self._model, self._advice = cache.tree_core, model, advice
        self._full, *others = cache.tree_components
        # How far back from its end each kind of checkpoint reaches, in tokens.
        self._reaches = {kind: getattr(cache.components[kind], "sliding_window_size", 0) for kind in others}
        self._reaches = {kind: reach for kind, reach in self._reaches.items() if reach or kind.is_mamba}
        # A decode server may match without a window.
        self._needed = [kind for kind, reach in self._reaches.items() if needs_window or not reach]
        self._now = 0  # in requests
        self._sorted_at = dict.fromkeys(self._reaches, -_SORT_INTERVAL)
        self._stalest_worth: dict[bool, float] = {}  # on the device, and on the host
        self._was_asked = False
        if not hasattr(self._core.eviction_strategy, "get_priority"):
            raise AttributeError("its eviction strategy has no get_priority")
        self._core.eviction_strategy = self
        advice.before(self._core, "evict_device_start", self._sort_checkpoints)
        advice.after(self._core, "evict_device_start", self._check_asked)

    def advance(self, visit: Visit) -> None:
        """A request has been observed."""
        self._now = max(self._now, visit.number)
        self._stalest_worth.clear()

    def get_priority(self, node: Any) -> tuple[float, float, int]:
        """Leaves that cannot be resumed go first, then those that are clearly worth less than the stalest, then LRU.

        SGLang asks this of every leaf for each eviction, so it calls as little as it can.
        """
        self._was_asked, rank = True, _AS_LRU
        try:
            if not self._advice.has_failed and (stamp := node.__dict__.get(STAMP)) is not None:
                rank = stamp.rank if self._now < stamp.ranked_until else self._rank(node, stamp)
            for kind in self._needed:
                checkpoint = node.component_data[kind]
                if checkpoint.value is None and checkpoint.host_value is None:
                    rank = _DEAD
        except Exception:
            self._advice.fail()
        return rank, node.last_access_time, node.id

    def _rank(self, node: Any, stamp: Stamp) -> float:
        on_host = node.evicted
        if (stalest_worth := self._stalest_worth.get(on_host)) is None:
            leaves = self._core.evictable_host_leaves if on_host else self._core.evictable_device_leaves
            stalest_worth = self._stalest_worth[on_host] = self._worth(min(leaves, key=_RECENCY, default=node))
        stamp.rank = self._model.rank(stamp.visit, stamp.length, stalest_worth)
        # The model tells ages apart only by the half octave, so a rank lasts while the age grows by a quarter.
        stamp.ranked_until = self._now + 1 + (self._now - stamp.visit.number) // 4
        return stamp.rank

    def _worth(self, node: Any) -> float:
        stamp = stamp_of(node)
        return 0.0 if stamp is None else self._model.worth(stamp.visit, stamp.length)

    def _check_asked(self, kind: Any) -> None:
        if kind == self._full and self._core.evictable_device_leaves and not self._was_asked:
            raise RadixError("SGLang evicts without asking its eviction strategy")

    def _sort_checkpoints(self, kind: Any) -> None:
        if kind not in self._reaches:
            return
        lists = self._core.lru_lists[kind], self._core.host_lru_lists[kind]  # a flush replaces them
        interval = max(_SORT_INTERVAL, sum(len(entries.cache) for entries in lists) // 16)
        if self._now < self._sorted_at[kind] + interval:
            return
        self._sorted_at[kind], reach = self._now, self._reaches[kind]
        for entries in lists:
            for node in sorted(entries.cache.values(), key=lambda node: (self._saving(node, reach), _RECENCY(node))):
                entries.reset_node_mru(node)

    def _saving(self, node: Any, reach: int) -> float:
        """The tokens that the checkpoint is likely to save: its worth, times the way back to the nearest fork."""
        end, beyond = node, 0
        while len(end.children) == 1:
            (child,) = end.children.values()
            if _is_answer(child):  # the next turn need not repeat it
                break
            end, beyond = child, beyond + len(child.key)
            if beyond >= reach:
                return 0.0  # the conversation has moved on
        tokens, above = len(end.key), end.parent
        while above.parent is not None and len(above.children) == 1:
            tokens, above = tokens + len(above.key), above.parent
        return self._worth(end) * tokens


def _is_answer(node: Any) -> bool:
    stamp = stamp_of(node)
    return stamp is not None and stamp.length > stamp.visit.prompt_len
