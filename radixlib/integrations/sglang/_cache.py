"""SGLang's prefix-cache interface over a `RadixCache`. SGLang keeps the allocator, and its node handles are `Node`s."""

import time
from collections import Counter
from collections.abc import Sequence
from typing import Any
from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray
from sglang.srt.mem_cache.base_prefix_cache import BasePrefixCache, EvictResult, MatchResult
from sglang.srt.mem_cache.radix_cache import RadixKey

from radixlib import DecLockRefParams, DecLockRefResult, IncLockRefResult, Namespace, Node, RadixCache, RadixError
from radixlib.integrations._gain_log import GainLog
from radixlib.integrations.sglang._endings import Endings
from radixlib.integrations.sglang._events import EventWriter
from radixlib.integrations.sglang._pages import PageTable
from radixlib.integrations.sglang._support import logger

# SGLang's media ids have 63 bits. The tree takes each id as two 32-bit words, so its lengths are twice SGLang's.
_WORDS = 2
# SGLang asks for one step's shortfall. Freeing only that would mean an eviction on nearly every step.
_SPARE_TOKENS = 1024
_SPARE_SHARE = 1 / 128  # of the pool, at most
_PRIORITY_LIMIT = 2**63 - 2
# The options with which a policy does what SGLang's policy of that name does.
_POLICY_DEFAULTS = {"slru": {"protected_fraction": 1.0}}


class RadixlibCache(BasePrefixCache):  # type: ignore[misc]
    """What `--radix-cache-backend radixlib` gives the scheduler. `tree` is the `RadixCache` inside."""

    disable = False
    # So SGLang tells media apart by a key's ids and salt alone, and never by its `media_identity`.
    supports_media_prefix = False

    def __init__(self, params: Any, tokenizer: Any) -> None:
        self.req_to_token_pool = params.req_to_token_pool
        self.token_to_kv_pool_allocator = allocator = params.token_to_kv_pool_allocator
        self.page_size = self.logical_page_size = params.page_size
        self._is_eagle: bool = params.is_eagle
        self._spare_tokens = min(_SPARE_TOKENS, int(allocator.size * _SPARE_SHARE))

        name = params.eviction_policy.lower()
        eviction = {**_POLICY_DEFAULTS.get(name, {}), **(params.eviction_policy_config or {}), "name": name}
        self.tree = RadixCache(self.page_size * _WORDS, eviction)
        self._endings = Endings(tokenizer if name == "adaptive" else None)
        self._gain_log = GainLog(logger, lambda: (gain := self.tree.stats().gain_tokens) and gain // _WORDS)
        self._pages = PageTable(allocator)
        self._counted: WeakSet[Any] = WeakSet()
        self._events = EventWriter(params, self._pages.capacity) if params.enable_kv_cache_events else None
        self.kv_events = self._events.recorder if self._events else None
        if params.enable_metrics:
            self.init_metrics_collector()
        self.reset()

    def reset(self) -> None:
        self.tree.reset()
        self._pages.clear()
        self.root_node = self.tree.match_prefix((), count=False).node
        if self.kv_events:
            self.kv_events.record_all_cleared()

    def match_prefix(self, params: Any) -> Any:
        # A waiting request is matched many times, so it is counted when it is admitted.
        match = self.tree.match_prefix(*self._read(params.key), count=False)
        return MatchResult(match.length // _WORDS, match.node, match.node, match.node)

    def touch_prefix(self, key: Any) -> None:
        self.tree.match_prefix(*self._read(key), count=False)

    def path_device_indices(self, node: Node) -> Any:
        return self._pages.indices(node.slots)

    def maybe_hand_to_session(self, req: Any) -> None:
        """SGLang's only call on admission. It comes again with each chunk, and after a retraction."""
        if req not in self._counted:
            self._counted.add(req)
            self.tree.count_request(req.last_node, *self._read(RadixKey.from_req(req, req.full_untruncated_fill_ids)))
            self._gain_log.count(len(req.origin_input_ids))

    def checkpoint(self, req: Any, *, up_to: int, **_: object) -> None:
        """Store the request's new whole pages before position `up_to`, and move its lock to their end."""
        if req.bidir_prefix_len >= 0:
            up_to = min(up_to, req.bidir_prefix_len)
        key = RadixKey.from_req(req, req.full_untruncated_fill_ids, limit=up_to)
        words, namespace = self._read(key)
        page_size, start = self.page_size, req.kv.cache_protected_len
        if req.last_node.depth != start * _WORDS:
            raise RadixError(f"request {req.rid} has {start} cached tokens, but its node ends elsewhere")
        end = max(start, len(words) // _WORDS // page_size * page_size)

        outcome, answer_len = self._endings.of(req)
        slots = self._pages.offer((end - start) // page_size)
        added = self.tree.insert(
            words[start * _WORDS : end * _WORDS],
            slots,
            namespace,
            _priority(req, end),
            req.last_node,
            outcome=outcome,
            answer_len=answer_len,
        )
        if end == start:
            return

        rows, row, cached_end = self.req_to_token_pool, req.kv.req_pool_idx, start + added.prefix_len // _WORDS
        if cached_end > start:  # the request computed pages that were cached meanwhile: it swaps its own for those
            self.token_to_kv_pool_allocator.free_segment(rows.req_to_token[row, start:cached_end], start_pos=start)
            rows.write((row, slice(start, cached_end)), self._pages.indices(added.slots))
        if end > cached_end:
            new_slots = slots[(cached_end - start) // page_size :]
            self._pages.assign(new_slots, rows.req_to_token[row, cached_end:end:page_size])
            if self._events:
                self._events.stored(key, added.node.slots, len(new_slots), req.session_id)

        req.kv.record_insert(end)
        req.kv.protect_prefix(end)
        old_lock, req.lock, req.last_node = req.lock, self.lock(added.node), added.node
        self.unlock(old_lock)

    def evict(self, params: Any) -> Any:
        if params.num_tokens <= 0:
            return EvictResult()
        started = time.perf_counter()
        slots = self.tree.evict((params.num_tokens + self._spare_tokens) * _WORDS).slots
        tokens = len(slots) * self.page_size
        if tokens:
            self._pages.release(slots)
            if self._events:
                self._events.removed(slots)
            self.update_eviction_metrics(tokens, started)
        return EvictResult(tokens)

    def inc_lock_ref(self, node: Node) -> IncLockRefResult:
        return self.tree.inc_lock_ref(node)

    def dec_lock_ref(self, node: Node, params: DecLockRefParams | None = None) -> DecLockRefResult:
        return self.tree.dec_lock_ref(node, params)

    def path_token_lens(self, nodes: Sequence[Node | None]) -> list[tuple[tuple[Node, int], ...]]:
        return [() if node is None else _steps_to(node) for node in nodes]

    def dfs_weight_order(self, node_handles: Sequence[Node]) -> list[int]:
        """Depth first, into the branch with the most waiting requests, and on a tie the one that has waited longest."""
        paths = [node.path for node in node_handles]
        weights = Counter(node for path in paths for node in path)
        ranks = {node: rank for rank, (node, _) in enumerate(weights.most_common())}
        # A request comes after those that continue its prefix.
        keys = [[*(ranks[node] for node in path), len(ranks)] for path in paths]
        return sorted(range(len(keys)), key=keys.__getitem__)

    def evictable_size(self) -> int:
        return self.tree.evictable_size // _WORDS

    def protected_size(self) -> int:
        return self.tree.protected_size // _WORDS

    full_evictable_size = evictable_size
    full_protected_size = protected_size

    def total_size(self) -> int:
        return self.tree.total_size // _WORDS

    def pretty_print(self) -> None:
        print(f"radixlib holds {self.total_size():,} tokens, of which {self.protected_size():,} are locked")

    def _read(self, key: Any) -> tuple[NDArray[np.uint32], Namespace]:
        """The key's words and namespace. SGLang cannot extend the array while this view of it lives."""
        ids, limit = key.token_ids, key.limit
        words = np.frombuffer(ids, np.uint32, -1 if limit is None else min(limit, len(ids)) * _WORDS)
        if self._is_eagle and len(words):
            # A position's KV also depends on the token after it, so the first token only chooses the tree.
            return words[_WORDS:], (key.extra_key, key.cache_salt, ids[0])
        return words, (key.extra_key, key.cache_salt)


def _priority(req: Any, end: int) -> int:
    """As in SGLang, a prompt ranks one above its answer."""
    priority: int = max(-_PRIORITY_LIMIT, min(req.priority or 0, _PRIORITY_LIMIT))
    return priority + (end <= len(req.origin_input_ids))


def _steps_to(node: Node) -> tuple[tuple[Node, int], ...]:
    path = node.path
    depths = [0, *(step.depth // _WORDS for step in path)]
    return tuple((step, depths[index + 1] - depths[index]) for index, step in enumerate(path))
