"""Runs each fuzz target for a while, in a process of its own. `make fuzz` builds the package for it, and calls it.

The corpus grows in `corpus/` from run to run. An input that fails is kept in `findings/`, and `--replay` runs it again.
"""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

import atheris

from tests.fuzz.targets import all_targets

# With the system's malloc, the sanitizer also sees a read past the end of a Python object.
SANITIZED = {
    "LD_PRELOAD": os.path.join(atheris.path(), "asan_with_fuzzer.so"),
    "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1:quarantine_size_mb=64",
    "PYTHONMALLOC": "malloc",
    "PYTHONHASHSEED": "0",
}
LIMITS = ["-max_len=4096", "-timeout=60", "-rss_limit_mb=4096"]


def fuzz(name, seconds, replay):
    with atheris.instrument_imports(include=["radixlib"]):
        target = all_targets()[name]
    corpus = Path("corpus", name)
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(target.seeds):
        (corpus / f"seed-{number}").write_bytes(seed)
    options = [f"-max_total_time={seconds}", f"-artifact_prefix=findings/{name}-", *LIMITS]
    atheris.Setup([sys.argv[0], *options, replay or str(corpus)], target.run)
    atheris.Fuzz()


def run_and_report(name, seconds):
    """Whether the target found nothing, with the compiled code in view."""
    log = Path("findings", f"{name}.log")
    with log.open("w") as file:
        command = [sys.executable, "-m", "tests.fuzz", name, f"--seconds={seconds}", "--child"]
        status = subprocess.run(command, stdout=file, stderr=file).returncode
    output = log.read_text(errors="replace")
    if status:
        fault = re.search(r"(?:Uncaught Python exception|ERROR:).*", output, re.DOTALL)
        shown = fault[0].splitlines()[:25] if fault else output.splitlines()[-25:]
        print(
            *shown, f"{name}: FAILED; the input and the whole log are in {log.resolve().parent}", sep="\n", flush=True
        )
        return False
    # Atheris adds the counters of Python code later, so those of the first line are all in compiled modules.
    counters = re.search(r"Loaded (\d+) modules +\((\d+) inline 8-bit counters\)", output)
    if counters is None:
        print(f"{name}: FAILED; the fuzzer sees no compiled code, so build with `make fuzz`", flush=True)
        return False
    runs, edges = re.findall(r"#(\d+)\s+DONE +cov: (\d+)", output)[-1]
    print(f"{name}: {runs} runs, {edges} edges covered; {counters[2]} counters in {counters[1]} modules", flush=True)
    return True


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", help="all of them by default")
    parser.add_argument("--seconds", type=int, default=60, help="for each target")
    parser.add_argument("--replay", metavar="FILE", help="run the first target on this input alone")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if os.environ.get("LD_PRELOAD") != SANITIZED["LD_PRELOAD"]:  # the extensions cannot be loaded without it
        os.execve(sys.executable, sys.orig_argv, os.environ | SANITIZED)
    if args.seconds < 1 or (args.replay and not args.targets):
        parser.error("--seconds must be at least 1, and --replay needs a target")
    Path("findings").mkdir(exist_ok=True)
    if args.child or args.replay:
        fuzz(args.targets[0], args.seconds, args.replay)
    known = all_targets()
    if not set(args.targets) <= set(known):
        parser.error(f"the targets are {', '.join(known)}")
    passed = [run_and_report(name, args.seconds) for name in args.targets or known]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
