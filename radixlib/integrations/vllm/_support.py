"""What the plug-in refuses at start-up. Each refusal is one line that says what to do."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import vllm

from radixlib import ConfigError
from radixlib.integrations.vllm._options import USE_ADVISOR, USE_STOCK, Options
from radixlib.integrations.vllm._self_check import check_release

LEASES_VERSIONS = ("0.32", "0.35", "0.36")


def check_configuration(config: Any) -> Options:
    """All that can be told before the model is loaded."""
    options = Options.read(config.additional_config)
    if options.manager == "leases":
        _check_version_for_leases()
    check_release()
    check_features(config, options.manager)
    return options


def check_features(config: Any, manager: str) -> None:
    for feature, present in _needs_stock(config):
        if present:
            raise ConfigError(f"radixlib does not support {feature}; {USE_STOCK}")
    for feature, present in _needs_advisor(config) if manager == "leases" else ():
        if present:
            raise ConfigError(f'radixlib\'s "leases" manager does not support {feature}; {USE_ADVISOR}')


def check_groups(stock_manager: Any, manager: str) -> None:
    groups = stock_manager.coordinator.single_type_managers
    if any(group.block_pool is not stock_manager.block_pool for group in groups):
        raise ConfigError(f"radixlib does not support KV caches with several pools, such as HiSparse's; {USE_STOCK}")
    kinds = [type(group).__name__ for group in groups]
    if manager == "leases" and kinds != ["FullAttentionManager"]:
        found = ", ".join(sorted({kind.removesuffix("Manager") for kind in kinds}))
        raise ConfigError(
            f'radixlib\'s "leases" manager needs a KV cache of one group of full attention, and this one has '
            f"{len(kinds)} ({found or 'no KV cache'}); {USE_ADVISOR}"
        )


def _check_version_for_leases() -> None:
    """Releases only: a development build carries the number of a release whose code it does not have."""
    release = re.fullmatch(r"(\d+\.\d+)\.\d+(\.post\d+)?(\+.+)?", vllm.__version__)
    if release is None or release[1] not in LEASES_VERSIONS:
        tested = f"{', '.join(LEASES_VERSIONS[:-1])} or {LEASES_VERSIONS[-1]}"
        raise ConfigError(
            f'radixlib\'s "leases" manager was not tested with vLLM {vllm.__version__}; install {tested}, '
            f"or {USE_ADVISOR}"
        )


def _needs_stock(config: Any) -> Iterator[tuple[str, bool]]:
    yield "diffusion models", config.diffusion_config is not None or config.model_config.is_diffusion
    yield "encoder-decoder models", config.model_config.is_encoder_decoder
    if (transfer := config.kv_transfer_config) is not None:
        foretells = _foretells_evictions(transfer.kv_connector, transfer.kv_connector_extra_config)
        yield "KV connectors that rely on vLLM's order of eviction (lazy_offload, UMBP)", foretells


def _foretells_evictions(name: str | None, extra: Mapping[str, Any]) -> bool:
    if extra.get("lazy_offload") or "umbp" in (name or "").lower():
        return True
    return any(
        _foretells_evictions(inner.get("kv_connector"), inner.get("kv_connector_extra_config") or {})
        for inner in extra.get("connectors", ())
    )


def _needs_advisor(config: Any) -> Iterator[tuple[str, bool]]:
    """What reaches through vLLM's manager to its blocks, or makes a block's KV depend on the tokens after it."""
    parallel, speculation = config.parallel_config, config.speculative_config
    yield "recurrent layers", config.model_config.is_hybrid or config.model_config.is_attention_free
    yield "KV connectors or offloading", config.kv_transfer_config is not None
    yield "auxiliary outputs", config.aux_output_config.enabled
    yield "--kv-cache-metrics", config.observability_config.kv_cache_metrics
    yield "--enable-prefill-hold", getattr(config.scheduler_config, "enable_prefill_hold", False)
    yield "fault tolerance", getattr(parallel, "enable_fault_tolerance", False)
    yield "context parallelism", parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1
    if speculation is not None:
        yield f"speculative decoding by {speculation.method}", speculation.method not in ("ngram", "ngram_gpu")
