"""How close several routers come to one, in simulated time. Run it as `python -m benchmarks.router.replicas`.

Eight workers of the preset llama-70b-h100x4 serve Mooncake's conversation trace, and each request reaches a router at
random. The times are simulated, so they are the same on every machine.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from statistics import fmean

from benchmarks.harness import report, traffic
from benchmarks.harness.workloads import CONVERSATION_TRACE
from radixlib.replay import SimulationResult, read_trace
from tests.support.routing.replicated_fleet import after_restart, run

FLEET = {"hardware": "llama-70b-h100x4", "workers": 8, "capacity": 3_000_000}
PACE, PACE_STEP = 1.8, 0.02  # a busy fleet is chaotic, so each figure is the mean of runs at slightly different paces

Case = Callable[..., SimulationResult]
Figures = tuple[float, float]  # the hit rate, and the mean seconds to the first token


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, help="use only the first of the trace's requests")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    if not CONVERSATION_TRACE.is_file():
        parser.error(f"there is no {CONVERSATION_TRACE}; set RADIXLIB_TRACES to the folder of the public traces")
    even, bursts = traffic.chat()[: options.requests], read_trace(CONVERSATION_TRACE)[: options.requests]
    header = "Case", "Hit rate", "Mean first token", "Against the first row of its group", "Goal"
    table = report.LiveTable(header, unpublished=1)
    missed = []

    def row(label: str, case: Case, base: Figures | None = None, slower: float = 0, lower: float = 0) -> Figures:
        """Its goals, where not 0: so many times `slower` than `base` at most, and a hit rate so much `lower`."""
        results = [case(seed=seed, speedup=PACE * (1 + PACE_STEP * seed), **FLEET) for seed in range(options.runs)]
        hits, wait = fmean(result.hit_rate for result in results), fmean(result.ttft_mean for result in results)
        against, verdict = "", ""
        if base:
            against = f"{100 * (hits - base[0]):+.1f} points, {wait / base[1] - 1:+.0%}"
            is_met = (not slower or wait <= slower * base[1]) and (not lower or hits >= base[0] - lower)
            verdict = "" if not (slower or lower) else "met" if is_met else "MISSED"
            missed.append(not is_met)
        table.add([label, f"{hits:.1%}", f"{wait:.2f} s", against, verdict])
        return hits, wait

    one = row("One router", partial(run, even))
    row("8 routers that share nothing", partial(run, even, routers=8, loss=1), one)
    row("8 routers, updates 10 ms late", partial(run, even, routers=8), one, 1.1, 0.01)
    row("8 routers, updates 100 ms late", partial(run, even, routers=8, delay=0.1), one)
    row("4 routers, 5% of the updates lost", partial(run, even, routers=4, loss=0.05), one, 1.4)
    one = row("One router, requests in bursts of ten", partial(run, bursts))
    row("4 routers that share nothing", partial(run, bursts, routers=4, loss=1), one)
    row("4 routers, updates 10 ms late", partial(run, bursts, routers=4), one)
    row("8 routers, updates 10 ms late", partial(run, bursts, routers=8), one)
    one = row("Two minutes of one router", partial(after_restart, even, None))
    row("The same after a cold restart", partial(after_restart, even, "cold"), one)
    row("The same after a restart from a snapshot", partial(after_restart, even, "snapshot"), one, lower=0.01)
    table.save("replicas", f"{len(even):,} requests. Runs for each figure: {options.runs}.")
    return any(missed)


if __name__ == "__main__":
    sys.exit(main())
