"""SGLang's caches, driven through the same steps as ours."""

import os
from array import array
from functools import cache
from importlib import import_module
from types import ModuleType, SimpleNamespace

import numpy as np

from benchmarks.cache.cycles import Ours
from benchmarks.harness import wheels

CURRENT = "sglang-1.0.1"
# The last release with a class for each hybrid cache.
CLASSIC = "sglang-0.5.10.post1"

_CACHES = "sglang.srt.mem_cache"
_PACKAGES = ("sglang", "triton", "pydantic", "zmq")
_COMMON_MODULES = (
    "sglang.srt.environ",
    "sglang.srt.disaggregation.kv_events",
    f"{_CACHES}.base_prefix_cache",
    f"{_CACHES}.cache_init_params",
    f"{_CACHES}.evict_policy",
    f"{_CACHES}.hicache_storage",
    f"{_CACHES}.radix_cache",
    f"{_CACHES}.utils",
)
_CURRENT_MODULES = (
    "sglang.srt.distributed.communication_tags",
    "sglang.srt.multimodal.cache.prefix_identity",
    "sglang.srt.session.streaming_session",
    "sglang.srt.utils.rank_consensus_checker",
    *(f"sglang.srt.rust_extensions{part}" for part in ("", ".loader", ".torch_build")),
    *(f"{_CACHES}.{name}" for name in ("cpp_utils.native_hash", "events", "registry", "unified_radix_cache")),
    *(f"{_CACHES}.rust_tree_core.{name}" for name in ("adapter", "extension", "mem_cache")),
    *(f"{_CACHES}.unified_cache.{name}" for name in ("cache_action", "component_type", "session_ref_tracker")),
    *(f"{_CACHES}.unified_cache.unified_tree_core{part}" for part in ("", "_interface")),
    *(f"{_CACHES}.unified_cache.components{part}" for part in ("", ".base", ".full", ".mamba", ".swa")),
    f"{_CACHES}.unified_cache.tree_core_registry",
)


def module(name: str) -> ModuleType:
    """A module of SGLang's `mem_cache` package, once a release is loaded."""
    return import_module(f"{_CACHES}.{name}")


@cache
def load_current() -> ModuleType:
    """Make SGLang 1.0.1 importable, and return torch, against which its Rust core links."""
    import msgspec

    optional = [(name, object, None) for name in ("window", "checkpoint_interval", "host_pool")]
    plan = {f"TREE_{family.upper()}": family for family in ("token", "window", "state", "block")}
    plan["TreeSlot"] = msgspec.defstruct("TreeSlot", ["component", "family", *optional], frozen=True)
    supplied = {
        f"{_CACHES}.kv.plan": plan,
        f"{_CACHES}.static_kv_storage": {"kv_storage_of": lambda requests, allocator, **options: allocator},
        f"{_CACHES}.allocator.page_interleave": {"page_interleave_shard_size": lambda allocator: 1},
        "sglang.srt.layers.cp.base": {"is_cp_sharded_padded": lambda: False},
        "sglang.srt.utils": {"assert_int64_array": lambda value, name: None},
    }
    wheels.serve(CURRENT, packages=_PACKAGES, shipped=_COMMON_MODULES + _CURRENT_MODULES, supplied=supplied)
    os.environ["SGLANG_RUST_BUILD_MODE"] = "never"
    return _torch()


@cache
def load_classic() -> ModuleType:
    """Make SGLang 0.5.10.post1 importable, and return torch."""
    shipped = (*_COMMON_MODULES, f"{_CACHES}.swa_radix_cache", f"{_CACHES}.mamba_radix_cache")
    settings = SimpleNamespace(mamba_cache_chunk_size=64)
    supplied = {"sglang.srt.server_args": {"get_global_server_args": lambda: settings}}
    wheels.serve(CLASSIC, packages=_PACKAGES, shipped=shipped, supplied=supplied)
    return _torch()


def _torch() -> ModuleType:
    import torch

    torch.set_num_threads(1)
    return torch


class SglangDriver:
    """What both ways into SGLang 1.0.1 share: `array("q")` keys, and an int64 tensor with a slot for every token."""

    tokens_per_slot = 1

    def __init__(self, page_size: int) -> None:
        self._torch = load_current()
        self.page_size = page_size
        self.matched_slots = self._torch.empty(0, dtype=self._torch.int64)
        self.freed: list = []

    def make_key(self, tokens: np.ndarray) -> object:
        return array("q", tokens.astype(np.int64).tobytes())

    def make_slots(self, slots: np.ndarray) -> object:
        return self._torch.from_numpy(slots.astype(np.int64))


class OursOnTensors(Ours):
    """Our cache on SGLang's types of input. It still takes one slot for a page, where SGLang takes one for a token."""

    make_key, make_slots = SglangDriver.make_key, SglangDriver.make_slots

    def __init__(self, page_size: int) -> None:
        super().__init__(page_size)
        self._torch = load_current()


class RustCore(SglangDriver):
    """The Rust tree, called directly."""

    _FULL = 0

    def __init__(self, page_size: int) -> None:
        super().__init__(page_size)
        self._rust = module("rust_tree_core.mem_cache")
        settings = self._rust.TreeCoreInitParamsBinding(self.matched_slots, page_size=page_size, eviction_policy="lru")
        self._tree = self._rust.RustUnifiedTreeCoreBinding(settings, [(self._FULL, "token")])
        self._root = self._tree.empty_match_result().last_device_node_id

    @property
    def size(self) -> int:
        return self._tree.evictable_size() + self._tree.protected_size()

    def match(self, key: object) -> int:
        match = self._tree.match_prefix(self._rust.MatchParamsBinding(key))
        self._node = match.last_device_node_id
        self.matched_slots = self._tree.collect_full_device_indices(self._node, self._root)
        return match.device_prefix_len

    def lock(self) -> None:
        self._tree.inc_lock_ref(self._node, [])

    def evict(self, tokens: int) -> None:
        tree, full = self._tree, self._FULL
        self.freed, progress = [], {full: 0}
        tree.evict_device_start(full, tokens)
        while (leaf := tree.evict_device_next_node(full, progress).node_id) is not None:
            step = tree.evict_device_leaf(leaf)
            progress[full] += step.tracker[full]
            self.freed += step.new_device_frees[full]
        tree.evict_device_end(full)

    def insert(self, key: object, slots: object, matched: int) -> None:
        self._tree.insert(self._rust.InsertParamsBinding(key, slots, prev_prefix_len=matched))

    def unlock(self) -> None:
        self._tree.dec_lock_ref(self._node, self._rust.DecLockRefParamsBinding(self._node), False)


class RustCoreOnLists(RustCore):
    """The Rust tree takes no lists, so it is timed with one conversion of the tokens and one of the slots."""

    def make_key(self, tokens: np.ndarray) -> object:
        return tokens.tolist()

    make_slots = make_key

    def match(self, key: object) -> int:
        self._key = array("q", key)
        return super().match(self._key)

    def insert(self, key: object, slots: object, matched: int) -> None:
        super().insert(self._key, self._torch.frombuffer(array("q", slots), dtype=self._torch.int64), matched)


class DefaultCache(SglangDriver):
    """`UnifiedRadixCache` over the Rust tree, as the server runs it. This object is also its slot allocator."""

    device = "cpu"

    def __init__(self, page_size: int) -> None:
        super().__init__(page_size)
        self._calls = module("base_prefix_cache")
        settings = module("cache_init_params").CacheInitParams(
            disable=False,
            req_to_token_pool=None,
            token_to_kv_pool_allocator=self,
            page_size=page_size,
            tree_slots=(module("kv.plan").TreeSlot("FULL", "token"),),
            tree_core_backend="rust",
        )
        self._cache = module("unified_radix_cache").UnifiedRadixCache(settings)
        if not isinstance(self._cache.tree_core, module("rust_tree_core.adapter").RustUnifiedTreeCore):
            raise RuntimeError(f"SGLang fell back on {type(self._cache.tree_core).__name__}")

    def tree_sub_pool(self, *args: object, **options: object) -> str:
        return "full"

    def free_units(self, pool: str, slots: object, rotation_base: object = None) -> None:
        self.freed.append(slots)

    @property
    def size(self) -> int:
        return self._cache.evictable_size() + self._cache.protected_size()

    def make_key(self, tokens: np.ndarray) -> object:
        return module("radix_cache").RadixKey(super().make_key(tokens))

    def match(self, key: object) -> int:
        match = self._cache.match_prefix(self._calls.MatchPrefixParams(key=key))
        self._node = match.last_device_node
        self.matched_slots = self._cache.path_device_indices(self._node)
        return match.device_prefix_len

    def lock(self) -> None:
        self._receipt = self._cache.lock(self._node)

    def evict(self, tokens: int) -> None:
        self.freed = []
        self._cache.evict(self._calls.EvictParams(num_tokens=tokens))

    def insert(self, key: object, slots: object, matched: int) -> None:
        self._cache.insert(self._calls.InsertParams(key=key, value=slots, prev_prefix_len=matched))

    def unlock(self) -> None:
        self._cache.unlock(self._receipt)
