"""radixlib inside SGLang: `--radix-cache-backend radixlib`.

SGLang finds this module through an entry point, so there is nothing to import or call.
"""

import contextlib
import functools
import sys
from typing import Any

__all__ = ["register"]


def register() -> None:
    """Offer SGLang the backend `radixlib` and the eviction policy `adaptive`.

    SGLang calls this in each of its processes, also when nobody asks for either. It then changes nothing.
    """
    # A release that keeps its choices elsewhere is refused later, and only if it is asked to use the backend.
    with contextlib.suppress(ImportError):
        from sglang.srt.arg_groups.choices import add_radix_eviction_policy_choices

        add_radix_eviction_policy_choices(["adaptive"])

    # A scheduler's process has loaded the registry by now. Any other would load much of SGLang before its flags.
    if registry := sys.modules.get("sglang.srt.mem_cache.registry"):
        registry.register_radix_cache_backend("radixlib", _build_cache)

    # SGLang builds its cache only when the weights have loaded, so what can be refused is refused with the flags.
    arguments_class: Any = getattr(sys.modules.get("sglang.srt.server_args"), "ServerArgs", None)
    if stock_check := getattr(arguments_class, "check_server_args", None):

        @functools.wraps(stock_check)
        def check_server_args(arguments: Any) -> None:
            stock_check(arguments)
            if getattr(arguments, "radix_cache_backend", None) == "radixlib":
                from radixlib.integrations.sglang._support import check_launch

                check_launch(arguments)

        arguments_class.check_server_args = check_server_args


def _build_cache(context: Any) -> Any:
    from radixlib.integrations.sglang._factory import build_cache

    return build_cache(context)
