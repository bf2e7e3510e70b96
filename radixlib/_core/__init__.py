"""The compiled building blocks. Nothing in here is public."""

from importlib.util import find_spec

if find_spec("radixlib._core.kernels") is None:
    raise ImportError(
        "radixlib was imported from a checkout that is not compiled for this Python: run `make build` and use "
        ".venv/bin/python, or leave the checkout's folder to use a copy that `pip install .` has installed"
    )
