"""Imports a few modules of an unpacked wheel as they were shipped, with inert stand-ins for the rest of its package.

An engine's package pulls in GPU kernels, servers and hundreds of dependencies. Its prefix cache needs none of them.
"""

import sys
from collections.abc import Collection, Mapping
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

WHEELS = Path(sys.prefix) / "wheels"

_served: dict[str, str] = {}


class StandIn(ModuleType):
    """A module in which every name is a class that takes any arguments and does nothing."""

    def __getattr__(self, name: str) -> type:
        if name.startswith("__"):
            raise AttributeError(name)
        return vars(self).setdefault(name, type(name, (), {"__init__": lambda self, *args, **kwargs: None}))


class PartialPackages(MetaPathFinder, Loader):
    def __init__(
        self, folder: Path, packages: Collection[str], shipped: Collection[str], supplied: Mapping[str, Mapping]
    ) -> None:
        self._folder = folder
        self._packages = packages
        self._shipped = shipped
        self._supplied = supplied

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        parts = name.split(".")
        if name in self._shipped:
            return PathFinder.find_spec(name, [str(self._folder.joinpath(*parts[:-1]))])
        return ModuleSpec(name, self, is_package=True) if parts[0] in self._packages else None

    def create_module(self, spec: ModuleSpec) -> StandIn:
        return StandIn(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(self._supplied.get(module.__name__, {}))


def is_unpacked(wheel: str) -> bool:
    return (WHEELS / wheel).is_dir()


def serve(wheel: str, *, packages: Collection[str], shipped: Collection[str], supplied: Mapping[str, Mapping]) -> None:
    """Make `packages` importable: the modules in `shipped` from the wheel, all others as stand-ins.

    `supplied` gives, by module, the few names that must do something.
    """
    if not is_unpacked(wheel):
        raise ModuleNotFoundError(f"{wheel} is not unpacked in {WHEELS}; `make bench-peers` sets the peers up")
    for package in packages:
        if _served.setdefault(package, wheel) != wheel:
            raise ImportError(f"this process already has {package} from {_served[package]}, so it cannot load {wheel}")
    sys.meta_path.insert(0, PartialPackages(WHEELS / wheel, packages, shipped, supplied))
