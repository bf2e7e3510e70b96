"""What is refused at start-up, and where radixlib's own cache may take the place of SGLang's.

That backend owns pages, and a wrong one would show one user another's context. So it is used only where it was tested.
"""

import logging
from importlib import import_module
from importlib.metadata import version
from typing import Any

from radixlib import ConfigError, RadixCache

logger = logging.getLogger("sglang.radixlib")

BACKEND_VERSION = "1.0.1"
_WAY_OUT = "--radix-cache-backend radixlib"
# These bring a cache of their own, or SGLang refuses them beside any named backend.
_OTHER_CACHES = ("enable_lmcache", "enable_flexkv", "enable_unified_cache_external_linker", "enable_kv_cache_sharding")
# What the advisor calls or wraps, by its module under `sglang.srt`.
_TOUCH_POINTS = {
    "mem_cache.unified_radix_cache:UnifiedRadixCache": (
        "maybe_hand_to_session",
        "checkpoint",
        "evict",
        "full_evictable_size",
        "full_protected_size",
    ),
    "mem_cache.unified_cache.unified_tree_core:UnifiedTreeCore": ("node_by_id", "_split_node", "evict_device_start"),
    "mem_cache.unified_cache.unified_tree_core:UnifiedLRUList": ("reset_node_mru",),
    "mem_cache.cache_init_params:CacheInitParams": ("tree_core_backend",),
    "runtime_context:RuntimeContext": ("override",),
}
# Each of SGLang's settings that must stay as it is here, for the backend.
_REQUIRED_SETTINGS = {
    "enable_hierarchical_cache": False,
    "enable_hisparse": False,
    "enable_unified_memory": False,
    "enable_session_radix_cache": False,
    "enable_streaming_session": False,
    "disaggregation_mode": "null",
    "pp_size": 1,
    "dcp_size": 1,
    "attn_cp_size": 1,
    "dllm_algorithm": None,
    "kv_canary": "none",
}
_MISSING_POLICIES = ("tlru", "joint_lru", "state_cost")


def check_launch(arguments: Any) -> None:
    """Raises `ConfigError` for all that can be told from the flags and the release."""
    if arguments.disable_radix_cache:
        return
    for place, names in _TOUCH_POINTS.items():
        module, _, owner = place.partition(":")
        try:
            for name in names:
                getattr(getattr(import_module(f"sglang.srt.{module}"), owner), name)
        except (ImportError, AttributeError) as error:
            raise misfit(str(error)) from None
    for name in _OTHER_CACHES:
        if getattr(arguments, name, False):
            raise ConfigError(f"radixlib does not work with {_flag(name, True)}: drop that, or drop {_WAY_OUT}")
    if policy_of(arguments) == "adaptive":
        RadixCache(eviction={**(arguments.radix_eviction_policy_config or {}), "name": "adaptive"})


def misfit(problem: str) -> ConfigError:
    return ConfigError(f"radixlib does not fit SGLang {version('sglang')} ({problem}): upgrade it, or drop {_WAY_OUT}")


def unadvisable(cache: Any) -> ConfigError:
    return ConfigError(
        f"radixlib cannot advise SGLang's {type(cache).__name__}, which this model needs: drop {_WAY_OUT}"
    )


def policy_of(arguments: Any) -> str:
    """SGLang's default is `lru`, and ours `adaptive`."""
    named: str = arguments.radix_eviction_policy.lower()
    return "adaptive" if named == "lru" and not arguments._radix_eviction_policy_explicitly_set else named


def untested_for_backend(context: Any) -> str | None:
    """The first thing about the release, the settings or the model that the backend was not tested with."""
    # SGLang's cache interface changes from release to release, so this comes before any import of it.
    if (release := version("sglang")).partition("+")[0] != BACKEND_VERSION:
        return f"SGLang {release}"

    from sglang.srt.arg_groups.model_override_base import resolving_view
    from sglang.srt.mem_cache.allocator import PagedTokenToKVPoolAllocator, TokenToKVPoolAllocator
    from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool, ReqToTokenPool

    settings, params = resolving_view(context.server_args), context.params
    flags = [name for name, required in _REQUIRED_SETTINGS.items() if getattr(settings, name) != required]
    if settings.speculative_algorithm not in (None, "EAGLE", "EAGLE3"):
        flags.append("speculative_algorithm")
    if params.eviction_policy in _MISSING_POLICIES:
        flags.append("radix_eviction_policy")
    if flags:
        return _flag(flags[0], getattr(settings, flags[0]))

    kinds = {
        "models with sliding-window layers": context.is_hybrid_swa,
        "models with recurrent layers": context.is_hybrid_ssm,
        "models with sparse attention": context.is_dsa,
        "encoder-decoder models": context.model_config.is_encoder_decoder,
    }
    if kind := next(filter(kinds.get, kinds), None):
        return kind
    # Any other kind of attention, such as MiniMax M3's sparse one, shows in a pool of its own class.
    allocator = params.token_to_kv_pool_allocator
    for pool, tested in [
        (allocator, (TokenToKVPoolAllocator, PagedTokenToKVPoolAllocator)),
        (allocator.get_kvcache(), (MHATokenToKVPool, MLATokenToKVPool)),
        (params.req_to_token_pool, (ReqToTokenPool,)),
    ]:
        if type(pool) not in tested:
            return f"SGLang's {type(pool).__name__}"
    return None


def _flag(setting: str, value: object) -> str:
    return f"--{setting.replace('_', '-')}{'' if value is True else f' {value}'}"
