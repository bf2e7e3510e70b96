"""Hit rates and CPU time inside vLLM's real scheduler, with no model: `make bench-vllm`.

`first_token`, `hits` and `speed` compare the plug-in with stock vLLM. `simulator` compares the scheduler with one
worker of `radixlib simulate`. The exit status is 1 if a figure misses its bound.
"""

import argparse
import sys

from benchmarks.engines.inside_vllm.engine import conditions
from benchmarks.engines.inside_vllm.first_token import first_token
from benchmarks.engines.inside_vllm.hits import hits
from benchmarks.engines.inside_vllm.simulator import simulator
from benchmarks.engines.inside_vllm.speed import quick_speed, speed
from benchmarks.harness.workloads import CONVERSATION_TRACE
from radixlib.replay import read_trace


def main() -> int:
    parts = {part.__name__: part for part in (first_token, hits, speed, simulator, quick_speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)}; the first four by default")
    chosen = parser.parse_args().parts or list(parts)[:4]
    if unknown := set(chosen) - set(parts):
        parser.error(f"unknown part {unknown.pop()!r}")
    if not CONVERSATION_TRACE.exists():
        parser.error(f"{CONVERSATION_TRACE} is missing; set RADIXLIB_TRACES to the folder that holds mooncake/")
    trace = read_trace(CONVERSATION_TRACE)
    print(conditions())
    passed = [parts[name](trace) for name in chosen]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
