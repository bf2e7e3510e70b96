"""The advisor: SGLang keeps its cache, with its pages, locks, events and tiers, and is told what to evict first.

Each rank of a server has an advisor of its own, and all must name the same victims. So nothing here that decides may
read a clock, or depend on the order of a set.
"""

from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from sglang.srt.mem_cache.base_prefix_cache import EvictParams
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

from radixlib import ReturnModel, Visit
from radixlib.integrations._advice import Advice
from radixlib.integrations._gain_log import GainLog
from radixlib.integrations.sglang._endings import Endings
from radixlib.integrations.sglang._ranks import STAMP, WORDS, Ranks, Stamp, stamp_of
from radixlib.integrations.sglang._support import logger, misfit, unadvisable

# SGLang ranks every leaf for each eviction. Beyond this many, one eviction makes room for several requests.
_MANY_LEAVES = 256
_AHEAD = 1 / 64  # of what is cached


class Advisor:
    """Follows requests through a `UnifiedRadixCache`, and stamps each node with the last one that used it."""

    def __init__(self, cache: Any, params: Any, tokenizer: Any) -> None:
        if not isinstance(cache, UnifiedRadixCache):
            raise unadvisable(cache)
        self._cache, self._core = cache, cache.tree_core
        self.advice = Advice("the order of eviction", logger)
        self.model = ReturnModel(WORDS * cache.page_size)
        self._endings = Endings(tokenizer)
        self._gain_log = GainLog(logger, lambda: self.model.gain_tokens // WORDS)
        self._visits: WeakKeyDictionary[Any, Visit] = WeakKeyDictionary()
        try:
            self._ranks = Ranks(cache, self.model, self.advice, getattr(params, "swa_gates_prefix_match", True))
            allocator = cache.token_to_kv_pool_allocator
            self._free_tokens = getattr(allocator, "full_available_size", allocator.available_size)
            self._held_tokens()
        except AttributeError as error:
            raise misfit(str(error)) from None
        self.advice.before(cache, "maybe_hand_to_session", self._admit)  # SGLang's only call on admission
        self.advice.after(cache, "checkpoint", self._stamp_new_nodes)
        self._stock_split_node, self._core._split_node = self._core._split_node, self._split_node

    def _admit(self, req: Any) -> None:
        if req in self._visits:  # a later chunk, or back from a retraction
            return
        path = self._path_to(req.last_node)
        hit = path[-1][1] if path else 0
        # Where only a window or a state is missing, LRU would have done no better.
        cached = max(hit, req.swa_branching_seqlen or 0, req.mamba_branching_seqlen or 0)
        words = np.asarray(req.origin_input_ids, np.int64).view(np.uint32)
        self._visits[req] = visit = self.model.observe(
            words,
            (req.extra_key, req.cache_salt),
            cached=min(WORDS * cached, len(words)),
            held=WORDS * self._held_tokens(),
            prefixes=len(self._core._node_arena),
        )
        self._stamp(path, visit)
        self._gain_log.count(len(req.origin_input_ids))
        self._ranks.advance(visit)
        has_many_leaves = len(self._core.evictable_device_leaves) > _MANY_LEAVES
        if has_many_leaves and self._free_tokens() < 2 * (len(req.origin_input_ids) - hit):  # for the next one like it
            self._cache.evict(EvictParams(num_tokens=int(self._cache.full_evictable_size() * _AHEAD)))

    def _stamp_new_nodes(self, req: Any) -> None:
        if (visit := self._visits.get(req)) is None:
            return
        self._stamp(self._path_to(req.last_node, since=visit), visit)
        outcome, answer_len = self._endings.of(req)
        if answer_len is not None:
            self.model.end(visit, outcome, answer_len=answer_len)

    def _split_node(self, key: Any, child: Any, *args: Any, **kwargs: Any) -> Any:
        result = self._stock_split_node(key, child, *args, **kwargs)
        self.advice.attempt(_stamp_upper_half, child)
        return result

    def _stamp(self, path: list[tuple[Any, int]], visit: Visit) -> None:
        for node, end in path:
            setattr(node, STAMP, Stamp(visit, WORDS * end))

    def _path_to(self, node_id: int, since: Visit | None = None) -> list[tuple[Any, int]]:
        """Each node with the tokens up to its end, below the last one that `since` or a later request has used."""
        nodes, node, end = [], self._core.node_by_id(node_id), 0
        while node.parent is not None:
            if since is not None and (stamp := stamp_of(node)) is not None and stamp.visit.number >= since.number:
                end = stamp.length // WORDS
                break
            nodes.append(node)
            node = node.parent
        return [(node, end := end + len(node.key)) for node in reversed(nodes)]

    def _held_tokens(self) -> int:
        """The room in which LRU is the rival: the device's or the host's, whichever holds more."""
        cache = self._cache
        tokens: int = cache.full_evictable_size() + cache.full_protected_size()
        if cache.cache_controller is not None:
            host = cache.cache_controller.mem_pool_host
            tokens = max(tokens, host.size - host.available_size())
        return tokens


def _stamp_upper_half(lower: Any) -> None:
    if (stamp := stamp_of(lower)) is not None:
        setattr(lower.parent, STAMP, Stamp(stamp.visit, stamp.length - WORDS * len(lower.key)))
