"""radixlib inside vLLM: `vllm serve MODEL --scheduler-cls radixlib.integrations.vllm.RadixScheduler`."""

import importlib.util

if importlib.util.find_spec("vllm") is None:
    raise ModuleNotFoundError("vllm is not installed; install radixlib into vLLM's own environment", name="vllm")

from radixlib.integrations.vllm._scheduler import RadixScheduler

__all__ = ["RadixScheduler"]
