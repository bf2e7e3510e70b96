"""Compile every .pyx file in the package. The metadata is in pyproject.toml."""

import os
import sys
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup

JOBS = os.cpu_count() or 1
SOURCES = sorted(Path("radixlib").rglob("*.pyx"))
NEED_LINUX = [Path("radixlib/serve/_http/passage.pyx")]
DIRECTIVES = {
    "language_level": 3,
    "auto_pickle": False,
    "binding": False,
    "boundscheck": False,
    "cdivision": True,
    "embedsignature": True,
    "embedsignature.format": "clinic",
    "freethreading_compatible": True,
    "wraparound": False,
}


def compiler_flags(source: Path) -> list[str]:
    if sys.platform == "win32":
        return []
    # Only the kernels gain from -O3 (it vectorises their loops); elsewhere it just slows the build.
    level = "-O3" if source.stem == "kernels" else "-O2"
    # No fused multiply-add, so that learnt decisions are the same on every processor.
    # CFLAGS come last, so that a sanitizer or debug build has the final word.
    return [level, "-g0", "-Wno-unused-function", "-ffp-contract=off", *os.environ.get("CFLAGS", "").split()]


def extension(source: Path) -> Extension:
    return Extension(
        ".".join(source.with_suffix("").parts),
        [source.as_posix()],
        include_dirs=["radixlib/_core", numpy.get_include()],
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION")],
        extra_compile_args=compiler_flags(source),
    )


if __name__ == "__main__":
    setup(
        ext_modules=cythonize(
            [extension(source) for source in SOURCES if sys.platform == "linux" or source not in NEED_LINUX],
            # The generated C depends on NumPy's declarations, and one checkout can serve several environments.
            build_dir=f"build/cython-numpy-{numpy.__version__}",
            compiler_directives=DIRECTIVES,
            nthreads=JOBS,
        ),
        options={"build_ext": {"parallel": JOBS}},
    )
