"""Our simulator beside Dynamo's, on the whole conversation trace with eight workers.

The rows hold time and memory to their goals. `make bench-beside-dynamo` compares what the two predict.
"""

import io
import json
import os
import resource
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import report
from benchmarks.harness.measure import CPU_CLOCK, now
from benchmarks.harness.rows import Faster, Row, Sample, Within
from benchmarks.harness.workloads import CONVERSATION_TRACE

WORKERS = 8
DYNAMO_SPEEDS = Path(__file__).with_name("dynamo_speeds.toml")

# Each side is a whole program, from the interpreter's start. Its last line of output is its peak memory.
OURS = """
import sys, radixlib.cli, benchmarks.harness.answers
benchmarks.harness.answers.make_answers_up()  # as Dynamo does
assert radixlib.cli.main(sys.argv[1:]) == 0
"""
DYNAMO = f"""
import json, sys
from dynamo._core import run_mocker_trace_replay
options = dict(num_workers={WORKERS}, router_mode=sys.argv[2], replay_mode="offline", trace_block_size=512)
print(json.dumps(run_mocker_trace_replay([sys.argv[1]], **options).summary))
"""
PEAK = "\nprint(*(line.split()[1] for line in open('/proc/self/status') if line.startswith('VmHWM')))"


class Run(NamedTuple):
    seconds: float
    megabytes: float
    hit_rate: float
    ttft_mean: float
    ttft_p50: float
    ttft_p99: float
    tpot_mean: float


def _clock() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return children.ru_utime + children.ru_stime if CPU_CLOCK else time.perf_counter()


def _run(program: str, *arguments: object) -> tuple[float, float, dict]:
    # By default Dynamo logs a line for every request, which is no part of simulating it.
    environment = os.environ | {"DYN_LOG": "error"}
    command = [sys.executable, "-c", program + PEAK, *map(str, arguments)]
    start = _clock()
    output = subprocess.run(
        command, cwd=Path(__file__).parents[2], env=environment, stdout=subprocess.PIPE, text=True, check=True
    ).stdout
    results, _, kibibytes = output.rstrip().rpartition("\n")
    return _clock() - start, int(kibibytes) * 1024 / 1e6, json.loads(results)


def ours(policy: str = "kv_cost") -> Run:
    fleet = ("--workers", WORKERS, "--hardware", DYNAMO_SPEEDS, "--policy", policy)
    seconds, megabytes, output = _run(OURS, "simulate", CONVERSATION_TRACE, *fleet, "--json")
    return Run(seconds, megabytes, *(output["results"][0][name] for name in Run._fields[2:]))


def dynamo(router_mode: str = "kv_router") -> Run:
    seconds, megabytes, summary = _run(DYNAMO, CONVERSATION_TRACE, router_mode)
    times = (summary[f"{name}_ms"] / 1000 for name in ("mean_ttft", "median_ttft", "p99_ttft", "mean_itl"))
    return Run(seconds, megabytes, summary["prefix_cache_reused_ratio"], *times)


def _side(simulator, cost: str) -> Sample:
    run = simulator()
    return Sample([getattr(run, cost)], 100 * run.hit_rate)


def _repeated(times: int) -> Sample:
    """Reads and simulates that many hours like the trace's own, which share no blocks."""
    from radixlib.replay import read_trace, simulate

    rows = [json.loads(line) for line in CONVERSATION_TRACE.read_text().splitlines()]
    span, ids = rows[-1]["timestamp"] + 1, max(max(row["hash_ids"]) for row in rows) + 1
    lines = (
        json.dumps(
            row | {"timestamp": row["timestamp"] + hour * span, "hash_ids": [n + hour * ids for n in row["hash_ids"]]}
        )
        for hour in range(times)
        for row in rows
    )
    file = io.BytesIO("\n".join(lines).encode())
    start = now()
    result = simulate(read_trace(file), workers=WORKERS, hardware=DYNAMO_SPEEDS)
    return Sample([(now() - start) / 1e9], 100 * result.hit_rate)


TITLE = "Simulator"
WORK = "Hit rates, %"
_AGAINST = "Dynamo 1.6.1's simulator"
ROWS = [
    *(
        Row(name, label, _AGAINST, partial(_side, ours, cost), partial(_side, dynamo, cost), Faster(3), unit, 3.0)
        for name, label, cost, unit in (
            ("simulator-time", "Simulate the conversation trace on 8 workers", "seconds", "s"),
            ("simulator-memory", "Peak memory of that", "megabytes", "MB"),
        )
    ),
    Row(
        "simulator-scaling",
        "Read and simulate a trace ten times as long",
        "Our own on the conversation trace",
        partial(_repeated, 10),
        partial(_repeated, 1),
        Within(12, 10),
        unit="s",
        tolerance=1.0,
    ),
]


def main() -> None:
    header = ["Policy", "Simulator", "Hit rate", "Mean first token (s)", "p50 (s)", "p99 (s)", "Per token (ms)"]
    table = report.LiveTable(header)
    for policy, router_mode in (("round_robin", "round_robin"), ("kv_cost", "kv_router")):
        for simulator, run in (("Dynamo", dynamo(router_mode)), ("radixlib", ours(policy))):
            waits = (f"{seconds:.3f}" for seconds in (run.ttft_mean, run.ttft_p50, run.ttft_p99))
            table.add([f"`{policy}`", simulator, f"{run.hit_rate:.1%}", *waits, f"{run.tpot_mean * 1000:.1f}"])
    report.save("beside_dynamo.md", str(table))


if __name__ == "__main__":
    main()
