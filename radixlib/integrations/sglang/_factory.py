"""Chooses what a launch line gets: radixlib's own cache, or SGLang's with an advisor."""

from typing import Any

from sglang.srt.mem_cache.registry import default_radix_cache_factory

from radixlib.integrations.sglang._support import check_launch, logger, policy_of, untested_for_backend


def build_cache(context: Any) -> Any:
    if context.disable_radix_cache:
        return default_radix_cache_factory(context)
    check_launch(context.server_args)
    params = context.params
    params.eviction_policy = policy = policy_of(context.server_args)
    if policy == "adaptive":
        from sglang.srt.runtime_context import get_context

        # SGLang refreshes the prefixes of waiting requests only under its policies that go by recency, as ours does.
        get_context().override("radixlib", radix_eviction_policy="lru")

    if (untested := untested_for_backend(context)) is None:
        from radixlib.integrations.sglang._cache import RadixlibCache

        logger.info("radixlib's backend is the prefix cache, with %s eviction", policy)
        return RadixlibCache(params, context.tp_worker.tokenizer)
    if policy != "adaptive":
        logger.warning("radixlib leaves the cache and its %s to SGLang: its backend is not for %s", policy, untested)
        return default_radix_cache_factory(context)

    from radixlib.integrations.sglang._advisor import Advisor

    # SGLang's Rust tree takes no policy but its own.
    params.tree_core_backend, params.eviction_policy = "python", "lru"
    cache = default_radix_cache_factory(context)
    cache.advisor = Advisor(cache, params, context.tp_worker.tokenizer)
    logger.info("radixlib's advisor orders the evictions of SGLang's cache: its backend is not for %s", untested)
    return cache
