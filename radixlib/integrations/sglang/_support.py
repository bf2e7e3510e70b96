"""What the backend refuses at start-up. A wrong page would show one user another's context, so nothing is guessed."""

from importlib.metadata import version
from typing import Any

from radixlib import ConfigError

TESTED_VERSION = "1.0.1"
_WAY_OUT = "--radix-cache-backend radixlib"
# Each of SGLang's settings that must stay as it is here.
_REQUIRED_SETTINGS = {
    "enable_hierarchical_cache": False,
    "enable_lmcache": False,
    "enable_flexkv": False,
    "enable_unified_cache_external_linker": False,
    "enable_hisparse": False,
    "enable_unified_memory": False,
    "enable_session_radix_cache": False,
    "enable_streaming_session": False,
    "enable_kv_cache_sharding": False,
    "disaggregation_mode": "null",
    "pp_size": 1,
    "dcp_size": 1,
    "attn_cp_size": 1,
    "dllm_algorithm": None,
    "kv_canary": "none",
}
_MISSING_POLICIES = ("tlru", "joint_lru", "state_cost")


def check_version() -> None:
    """SGLang's cache interface changes from release to release, so this comes before any import of it."""
    found = version("sglang")
    if found.partition("+")[0] != TESTED_VERSION:
        raise ConfigError(
            f"radixlib was not tested with SGLang {found}: install sglang=={TESTED_VERSION}, or drop {_WAY_OUT}"
        )


def check_configuration(context: Any) -> None:
    """Raise `ConfigError` unless the model and the settings are of a kind that the backend was tested with."""
    from sglang.srt.arg_groups.model_override_base import resolving_view
    from sglang.srt.configs.model_config import is_unlimited_ocr_v2
    from sglang.srt.mem_cache.allocator import PagedTokenToKVPoolAllocator, TokenToKVPoolAllocator
    from sglang.srt.mem_cache.memory_pool import ReqToTokenPool

    settings, model, params = resolving_view(context.server_args), context.model_config, context.params
    flags = [name for name, required in _REQUIRED_SETTINGS.items() if getattr(settings, name) != required]
    if settings.speculative_algorithm not in (None, "EAGLE", "EAGLE3"):
        flags.append("speculative_algorithm")
    if flags:
        value = getattr(settings, flags[0])
        flag = f"--{flags[0].replace('_', '-')}{'' if value is True else f' {value}'}"
        raise ConfigError(f"radixlib was not tested with {flag}: drop that, or drop {_WAY_OUT}")
    if params.eviction_policy in _MISSING_POLICIES:
        raise ConfigError(
            f"radixlib has no --radix-eviction-policy {params.eviction_policy}: choose adaptive, or drop {_WAY_OUT}"
        )

    allocator, rows = type(params.token_to_kv_pool_allocator), type(params.req_to_token_pool)
    untested = {
        "models with sliding-window layers": context.is_hybrid_swa,
        "models with recurrent layers": context.is_hybrid_ssm,
        "models with sparse attention": context.is_dsa or is_unlimited_ocr_v2(model.hf_config),
        "encoder-decoder models": model.is_encoder_decoder,
        f"SGLang's {allocator.__name__}": allocator not in (TokenToKVPoolAllocator, PagedTokenToKVPoolAllocator),
        f"SGLang's {rows.__name__}": rows is not ReqToTokenPool,
    }
    for kind, found in untested.items():
        if found:
            raise ConfigError(f"radixlib was not tested with {kind}: drop {_WAY_OUT}")
