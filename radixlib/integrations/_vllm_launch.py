"""Has vLLM hear the plug-in's refusals before it loads a model. It builds its scheduler only afterwards."""

import functools
import sys
from typing import Any


def register() -> None:
    """vLLM calls this through an entry point, also when nobody asks for the plug-in. It then changes nothing."""
    # The process that reads the flags has loaded their module by now. The others have no use for this.
    arguments_class: Any = getattr(sys.modules.get("vllm.engine.arg_utils"), "EngineArgs", None)
    if (stock := getattr(arguments_class, "create_engine_config", None)) is None:
        return

    @functools.wraps(stock)
    def create_engine_config(arguments: Any, *args: Any, **kwargs: Any) -> Any:
        config = stock(arguments, *args, **kwargs)
        named = config.scheduler_config.scheduler_cls
        if str(getattr(named, "__module__", named)).startswith("radixlib."):
            from radixlib.integrations.vllm._support import check_configuration

            check_configuration(config)
        return config

    arguments_class.create_engine_config = create_engine_config
