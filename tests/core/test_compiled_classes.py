"""No compiled class, public or not, crashes when it is made by `__new__` alone, initialised again, or copied."""

import contextlib
import copy
import gc
import importlib
import importlib.machinery
import itertools
import pickle
from pathlib import Path

import pytest

import radixlib

ARGUMENTS = [(), *itertools.product([None, 1, "lru", [1]]), *itertools.product([None, 1, "lru", [1]], repeat=2)]
ARGUMENTS += [(None,) * 3, (1,) * 3]
# What Cython adds to a module that uses typed memoryviews. No call returns them.
CYTHONS_OWN = {"Enum", "_memoryviewslice", "array", "memoryview"}
SPECIAL = {"__init__", "__repr__", "__hash__", "__eq__", "__len__", "__enter__", "__exit__", "__del__", "__setstate__"}


def compiled_classes():
    modules = set()
    package = Path(radixlib.__file__).parent
    for path in package.rglob(f"*{importlib.machinery.EXTENSION_SUFFIXES[0]}"):
        name = ".".join(path.relative_to(package.parent).parts).removesuffix(importlib.machinery.EXTENSION_SUFFIXES[0])
        modules.add(importlib.import_module(name).__name__)
    # Through `object`, since a class marked internal is no attribute of its module.
    classes, unseen = {}, [object]
    while unseen:
        fresh = {id(cls): cls for cls in type.__subclasses__(unseen.pop()) if id(cls) not in classes}
        classes |= fresh
        unseen += fresh.values()
    ours = [cls for cls in classes.values() if str(cls.__module__) in modules and cls.__name__ not in CYTHONS_OWN]
    return sorted(ours, key=repr)


CLASSES = compiled_classes()


def bare_instances(cls):
    """What `__new__` makes of any of the arguments, for the class and for a subclass."""
    classes = [cls]
    with contextlib.suppress(TypeError):
        classes.append(type("Subclass", (cls,), {}))
    for each in classes:
        for arguments in ARGUMENTS:
            with contextlib.suppress(Exception):
                yield each.__new__(each, *arguments)
                break


def use_in_every_way(instance):
    for name in sorted((name for name in dir(instance) if name in SPECIAL or name[0] != "_"), reverse=True):
        for arguments in ARGUMENTS:
            with contextlib.suppress(Exception):
                getattr(instance, name)(*arguments)
    for duplicate in copy.copy, copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each)):
        with contextlib.suppress(Exception):
            repr(duplicate(instance))


def test_the_walk_finds_internal_classes():
    expected = {"RadixCache", "Lease", "Allocation", "SlotPool", "Space", "ScoredOrder", "Pool", "DoneScanner"}
    assert expected <= {cls.__name__ for cls in CLASSES}


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("cls", CLASSES, ids=lambda cls: cls.__name__)
def test_no_use_of_a_bare_instance_crashes(cls):
    """This fails by ending the process, or with an error that compiled code could not raise."""
    for instance in bare_instances(cls):
        use_in_every_way(instance)  # `__init__` comes last, so the second round has an initialised object
        use_in_every_way(instance)
    gc.collect(0)
