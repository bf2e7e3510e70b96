import subprocess
import sys
import sysconfig

import pytest

IMPORT_EVERYTHING = """
import importlib, pkgutil, sys
import radixlib

names = [found.name for found in pkgutil.walk_packages(radixlib.__path__, "radixlib.")]
assert "radixlib.cache.eviction._orders.ranked" in names and "radixlib.integrations.kv_events._msgpack" in names
for name in names:
    if name not in ("radixlib.__main__", "radixlib.integrations.ray_serve"):
        importlib.import_module(name)
        assert not sys._is_gil_enabled(), f"{name} turned the GIL on"
"""


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="this Python is not free-threaded")
def test_no_import_turns_the_gil_on(child_environment):
    child_environment.pop("PYTHON_GIL", None)  # which would keep it off whatever a module declares
    subprocess.run([sys.executable, "-c", IMPORT_EVERYTHING], env=child_environment, check=True)
