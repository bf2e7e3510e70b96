"""SGLang's server, with a host tier that works on a CPU. Its scheduler's process imports this file again."""

import runpy

import tests.support.sglang.cpu_kernels  # noqa: F401

if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
