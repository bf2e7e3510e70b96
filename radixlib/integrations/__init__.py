"""Optional links to what people run: KV events over ZeroMQ, and Ray Serve. Each module names the extra it needs."""

import importlib
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    """After a plain `import radixlib`, a module and its extra load when the module is first named."""
    if name in ("kv_events", "ray_serve", "subscriber"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
