"""The plug-in's options, and what it refuses at start-up. Each refusal is one line that says what to do."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any

import vllm

from radixlib import ConfigError, RadixCache
from radixlib._specs import unknown_name

TESTED_VERSIONS = ("0.32", "0.35", "0.36")
MANAGERS = ("advisor", "leases")

_USE_STOCK = "remove --scheduler-cls"
_USE_ADVISOR = 'set "manager" to "advisor"'


@dataclass(frozen=True)
class Options:
    eviction: Any = "adaptive"
    manager: str = "advisor"

    @classmethod
    def read(cls, additional_config: object) -> "Options":
        given = additional_config.get("radixlib", {}) if isinstance(additional_config, Mapping) else {}
        if not isinstance(given, Mapping):
            raise ConfigError(f'"radixlib" in --additional-config must be like {{"eviction": "lru"}}, not {given!r}')
        known = [field.name for field in fields(cls)]
        for name in given:
            if name not in known:
                raise unknown_name("radixlib option", name, known)
        options = cls(**given)
        if options.manager not in MANAGERS:
            raise unknown_name("radixlib manager", options.manager, MANAGERS)
        try:
            RadixCache(eviction=options.eviction)
        except TypeError as error:
            raise ConfigError(str(error)) from None
        return options

    def __str__(self) -> str:
        return f"manager={self.manager}, eviction={self.eviction}"


def check_version() -> None:
    """Releases only: a development build carries the number of a release whose code it does not have."""
    release = re.fullmatch(r"(\d+\.\d+)\.\d+(\.post\d+)?(\+.+)?", vllm.__version__)
    if release is None or release[1] not in TESTED_VERSIONS:
        tested = f"{', '.join(TESTED_VERSIONS[:-1])} or {TESTED_VERSIONS[-1]}"
        raise ConfigError(f"radixlib was not tested with vLLM {vllm.__version__}; install {tested}, or {_USE_STOCK}")


def check_features(config: Any, manager: str) -> None:
    for feature, present in _needs_stock(config):
        if present:
            raise ConfigError(f"radixlib does not support {feature}; {_USE_STOCK}")
    for feature, present in _needs_advisor(config) if manager == "leases" else ():
        if present:
            raise ConfigError(f'radixlib\'s "leases" manager does not support {feature}; {_USE_ADVISOR}')


def check_model(stock_manager: Any) -> None:
    kinds = [type(group).__name__ for group in stock_manager.coordinator.single_type_managers]
    if kinds != ["FullAttentionManager"]:
        found = ", ".join(sorted({kind.removesuffix("Manager") for kind in kinds}))
        raise ConfigError(
            f"radixlib supports models whose KV cache is one group of full attention, and this one has "
            f"{len(kinds)} ({found or 'no KV cache'}); {_USE_STOCK}"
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
    yield "KV connectors or offloading", config.kv_transfer_config is not None
    yield "auxiliary outputs", config.aux_output_config.enabled
    yield "--kv-cache-metrics", config.observability_config.kv_cache_metrics
    yield "--enable-prefill-hold", getattr(config.scheduler_config, "enable_prefill_hold", False)
    yield "fault tolerance", getattr(parallel, "enable_fault_tolerance", False)
    yield "context parallelism", parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1
    if speculation is not None:
        yield f"speculative decoding by {speculation.method}", speculation.method not in ("ngram", "ngram_gpu")
