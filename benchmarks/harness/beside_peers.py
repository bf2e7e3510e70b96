"""`make bench-peers`. Each module that is listed here is one table."""

import sys

from benchmarks.harness import workloads
from benchmarks.harness.rows import main

TABLES = [
    "cache.cache_options",
    "cache.caches",
    "cache.hybrid_matches",
    "router.events",
    "router.routers",
    "fleet.simulator",
]

if __name__ == "__main__":
    preamble = [f"Caches: {workloads.cache_workload()}.", f"Routers: {workloads.router_workload()}."]
    sys.exit(main([f"benchmarks.{table}" for table in TABLES], preamble))
