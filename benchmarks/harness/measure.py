"""Clocks and memory readings."""

import ctypes
import gc
import os
import platform
import sysconfig
import time
from collections.abc import Callable
from pathlib import Path

# Reading CPU time costs a system call, which blurs short calls, but it ignores the other work of a busy machine.
CPU_CLOCK = os.environ.get("RADIXLIB_BENCH_CLOCK") == "cpu"
now: Callable[[], int] = time.process_time_ns if CPU_CLOCK else time.perf_counter_ns


def time_batches(call: Callable[[], object], *, batches: int, calls: int) -> list[float]:
    """Microseconds per call in each batch, for calls too short to time singly."""
    costs = []
    for _ in range(batches):
        start = now()
        for _ in range(calls):
            call()
        costs.append((now() - start) / calls / 1e3)
    return costs


def resident_bytes() -> int:
    """This process's resident memory, once the C library has given back what it holds unused. Needs Linux."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def machine() -> str:
    """The hardware and interpreter, for the head of a report."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    build = " free-threaded" if sysconfig.get_config_var("Py_GIL_DISABLED") else ""
    return (
        f"{next(models, platform.processor())}, {os.cpu_count()} cores, {platform.system()} {platform.machine()}, "
        f"{platform.python_implementation()} {platform.python_version()}{build}{', CPU time' if CPU_CLOCK else ''}"
    )
