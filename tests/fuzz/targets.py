"""The table of fuzz targets. A target takes any bytes, and raises only if it has found a fault."""

import importlib
import pkgutil
import random
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple


class Target(NamedTuple):
    run: Callable[[bytes], None]
    seeds: list[bytes]


def target(samples=()):
    """Makes a function a target, whose first corpus is `samples` and some lists of random choices."""
    rng = random.Random(0)
    return lambda run: Target(run, [*samples, *(rng.randbytes(16 << size % 6) for size in range(48))])


def all_targets():
    """By name, from every module of this folder. The import is late, so that the fuzzer can instrument it."""
    names = [found.name for found in pkgutil.iter_modules([str(Path(__file__).parent)])]
    modules = [importlib.import_module(f"tests.fuzz.{name}") for name in names if not name.startswith(("_", "test_"))]
    return {name: found for module in modules for name, found in vars(module).items() if type(found) is Target}
