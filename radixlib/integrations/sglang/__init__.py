"""radixlib as SGLang's prefix cache: `--radix-cache-backend radixlib --radix-eviction-policy adaptive`.

SGLang finds this module through an entry point, so there is nothing to import or call.
"""

import contextlib
import sys
from typing import Any

__all__ = ["register"]


def register() -> None:
    """Offer SGLang the backend `radixlib` and the eviction policy `adaptive`.

    SGLang calls this in each of its processes, also when nobody asks for either. So it adds two names and no more.
    """
    # A release that keeps its choices elsewhere is refused later, and only if it is asked to use the backend.
    with contextlib.suppress(ImportError):
        from sglang.srt.arg_groups.choices import add_radix_eviction_policy_choices

        add_radix_eviction_policy_choices(["adaptive"])

    # A scheduler's process has loaded the registry by now. Any other would load much of SGLang before its flags.
    if registry := sys.modules.get("sglang.srt.mem_cache.registry"):
        registry.register_radix_cache_backend("radixlib", _build_cache)


def _build_cache(context: Any) -> Any:
    from radixlib.integrations.sglang._support import check_configuration, check_version

    check_version()
    if context.disable_radix_cache:
        from sglang.srt.mem_cache.registry import default_radix_cache_factory

        return default_radix_cache_factory(context)
    check_configuration(context)

    from radixlib.integrations.sglang._cache import RadixlibCache

    return RadixlibCache(context.params, context.tp_worker.tokenizer)
