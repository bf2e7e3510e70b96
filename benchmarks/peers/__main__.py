import pkgutil
import sys

from benchmarks import peers, workloads
from benchmarks.peers.harness import main

if __name__ == "__main__":
    found = pkgutil.iter_modules(peers.__path__, f"{peers.__name__}.")
    modules = [module.name for module in found if not module.name.endswith("__main__")]
    sys.exit(main(modules, [f"Caches: {workloads.cache_workload()}.", f"Routers: {workloads.router_workload()}."]))
