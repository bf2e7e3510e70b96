"""Optional links to what people run: engines, servers and other routers. Each module names what it needs."""

import importlib.util
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    """After a plain `import radixlib`, a module and its extra load when the module is first named."""
    if name.isidentifier() and not name.startswith("_") and importlib.util.find_spec(f"{__name__}.{name}"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
