"""Routing around workers that are hung, busy or slow. The times are simulated, so they are the same on every machine.

Run it as `python -m benchmarks.router.failing_workers`.
"""

import argparse
import math
import sys
from statistics import fmean

from benchmarks.harness import report
from benchmarks.harness.workloads import TRACES
from radixlib.replay import Hardware, Trace, read_trace, simulate
from tests.support.routing.sick_fleet import SickFleet

POLICIES = ["least_delay", "cache_aware", "kv_cost", "round_robin"]
MOST_SHARES = {"hung": 0.05, "busy": 0.1}
LEAST_SHARE_AFTER = 0.2  # an even one is 0.25
RUNS = 5  # one run's share afterwards is of 250 requests in 40 chats, and varies by several points
REQUESTS = 4000
PREFILL_ONLY = Hardware(prefill_rate=10_000, decode_rate=math.inf, transfer_rate=math.inf)
# Each fleet's speeds, as multiples of that, and the pace of the trace.
UNEQUAL_FLEETS = [
    ("Four at 15,000 and four at 5,000", (1.5, 0.5) * 4, 0.75),
    ("Four at 15,000 and four at 5,000", (1.5, 0.5) * 4, 1.5),
    ("Seven at 10,000 and one at 1,000", (1,) * 7 + (0.1,), 1.5),
]


def shares_of(policy: str, ailment: str, seed: int) -> tuple[float, float]:
    """The sick worker's share of the requests while it is sick, and towards the end of the minute after."""
    traffic = SickFleet(policy, seed=seed)
    traffic.run(20)
    meanwhile = traffic.run(120, ailment).share()
    traffic.run(35)
    return meanwhile, traffic.run(25).share()


def sick_workers() -> bool:
    columns = [f"{ailment.capitalize()}: {when}" for ailment in MOST_SHARES for when in ("meanwhile", "afterwards")]
    table, is_met = report.LiveTable(["Policy", *columns]), True
    for policy in POLICIES:
        shares = []
        for ailment, most in MOST_SHARES.items():
            runs = [shares_of(policy, ailment, seed) for seed in range(RUNS)]
            meanwhile, afterwards = map(fmean, zip(*runs, strict=True))
            shares += [meanwhile, afterwards]
            is_met &= policy != "least_delay" or (meanwhile <= most and afterwards >= LEAST_SHARE_AFTER)
        table.add([f"`{policy}`", *(f"{share:.1%}" for share in shares)])
    table.save(
        "sick_workers",
        "The share of requests sent to one worker of four while it is hung or refuses everything, for two minutes,\n"
        "and from 35 to 60 seconds after it recovers. Forty chats send ten requests a second, and give up after ten\n"
        f"seconds. Each figure is the mean of {RUNS} runs.",
    )
    return is_met


def mean_first_token(trace: Trace, speeds: tuple[float, ...], pace: float, policy: str) -> float:
    workers = [
        {"url": f"prefill-{number}", "role": "prefill", "metadata": {"simulated_speed": speed}}
        for number, speed in enumerate(speeds)
    ]
    config = {"decode_policy": "round_robin", "workers": [*workers, {"url": "decode", "role": "decode"}]}
    return simulate(
        trace, policy=policy, config=config, hardware=PREFILL_ONLY, capacity=3_000_000, speedup=pace
    ).ttft_mean


def unequal_workers() -> None:
    trace, policies = read_trace(TRACES / "mooncake" / "conversation_trace.jsonl")[:REQUESTS], POLICIES[:3]
    table = report.LiveTable(["Workers' tokens a second", "Pace", *(f"`{policy}`" for policy in policies)])
    for label, speeds, pace in UNEQUAL_FLEETS:
        table.add([label, f"{pace:g}", *(f"{mean_first_token(trace, speeds, pace, one):.2f}" for one in policies)])
    table.save(
        "unequal_workers",
        f"Mean seconds to the first token, on the first {REQUESTS:,} requests of Mooncake's conversation trace. Each\n"
        "worker caches 3M tokens and prefills one request at a time. The pace is a multiple of the trace's own.",
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.parse_args()
    if not (TRACES / "mooncake").is_dir():
        parser.error(f"mooncake/ is not in {TRACES}; set RADIXLIB_TRACES to its parent")
    is_met = sick_workers()
    print("\n" if is_met else "\nMISSED: least_delay gives a sick worker too much, or a recovered one too little.\n")
    unequal_workers()
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
