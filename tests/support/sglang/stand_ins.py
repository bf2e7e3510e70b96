"""Empty modules in place of the GPU packages that SGLang imports, and that a text model on a CPU never calls.

Every Python process of the test environment imports this at its start, SGLang's children included.
"""

import inspect
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

PACKAGES = ("torchvision", "sgl_kernel")
GPU_ONLY_MODULE = "sglang.srt.multimodal.exact_gpu_image_preprocess"


def placeholder(owner, name):
    if name.startswith("__"):
        raise AttributeError(name)
    return Placeholder(f"{owner.__name__}.{name}", (), {})


class Placeholder(type):
    """A class that has every attribute. As a kernel, it raises rather than compute nothing."""

    __getattr__ = placeholder

    def __call__(cls, *arguments, **options):
        if cls.__name__.startswith("sgl_kernel"):
            raise RuntimeError(f"{cls.__name__} is not installed")
        return super().__call__()


class EmptyModule(ModuleType):
    __getattr__ = placeholder


def importer():
    """The name of the module whose `import` statement is running."""
    frame = inspect.currentframe()
    while (name := frame.f_globals.get("__name__", "")).startswith((__name__, "importlib", "_frozen")):
        frame = frame.f_back
    return name


class Finder:
    def find_spec(self, name, path=None, target=None):
        # Transformers must not take the stand-in for the real torchvision.
        served = name.partition(".")[0] in PACKAGES and (path is not None or importer().startswith("sglang"))
        return ModuleSpec(name, self, is_package=True) if served or name == GPU_ONLY_MODULE else None

    def create_module(self, spec):
        if spec.name == "torchvision":
            from transformers.utils import is_torchvision_available

            is_torchvision_available()  # which remembers that there is none
        return EmptyModule(spec.name)

    def exec_module(self, module):
        pass


sys.meta_path.insert(0, Finder())
