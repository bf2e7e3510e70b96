"""What the package offers: its public modules, and their classes and functions. Run it to list the modules."""

import importlib
import inspect
import pkgutil

import radixlib.integrations

# These import their host, which `make test` does not install.
NEED_A_HOST = {"litellm", "ray_serve", "sglang", "vllm"}
INTEGRATIONS = [found.name for found in pkgutil.iter_modules(radixlib.integrations.__path__) if found.name[0] != "_"]
MODULES = [
    "radixlib",
    "radixlib.events",
    "radixlib.gateway",
    "radixlib.replay",
    "radixlib.routing.policies",
    "radixlib.serve",
    *(f"radixlib.integrations.{name}" for name in INTEGRATIONS if name not in NEED_A_HOST),
]


def definitions_in(module_name):
    """The module's public classes and functions, by name."""
    module = importlib.import_module(module_name)
    things = {name: getattr(module, name) for name in module.__all__}
    return {name: thing for name, thing in things.items() if inspect.isclass(thing) or inspect.isroutine(thing)}


if __name__ == "__main__":
    print(*MODULES)
