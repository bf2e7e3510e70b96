"""vLLM's API server with asynchronous scheduling, which is its default on a GPU but which the CPU platform turns off.

The engine's process imports this file again, and so gets the same change.
"""

import runpy

from vllm.platforms.cpu import CpuPlatform

stock_check = CpuPlatform.check_and_update_config


def check_and_keep_async(config):
    stock_check(config)
    config.scheduler_config.async_scheduling = True


CpuPlatform.check_and_update_config = staticmethod(check_and_keep_async)

if __name__ == "__main__":
    runpy.run_module("vllm.entrypoints.openai.api_server", run_name="__main__")
