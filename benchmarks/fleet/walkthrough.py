"""Runs the commands that docs/sizing.md walks through, keeps their output for the page, and draws its pictures.

The first is a plan for the conversation trace, which must take under a minute.
"""

import io
import shutil
import sys
import tempfile
from contextlib import chdir, redirect_stdout
from pathlib import Path

from benchmarks.harness import report
from benchmarks.harness.measure import now
from benchmarks.harness.workloads import CONVERSATION_TRACE
from radixlib import cli

IMAGES = Path(__file__).resolve().parents[2] / "docs" / "images"
PLAN_SECONDS = 60
QUESTION = "--hardware llama-70b-h100x4 --target ttft=5s,tpot=100ms"
# Each command's subcommand, and its options line by line.
COMMANDS = {
    "plan": ("plan", QUESTION, "--policy round_robin,cache_aware,least_delay --plot plan.png"),
    "host": ("plan", QUESTION, "--host-capacity 1TB"),
    "peak": ("simulate", QUESTION, "--workers 8 --policy cache_aware,least_delay --speedup 1,1.5 --plot simulate.png"),
    "curve": ("curve", "--capacity 300k,1M,3M,10M,30M,100M --plot curve.png"),
}


def run(name: str) -> float:
    """Returns the seconds that the command took."""
    subcommand, *lines = COMMANDS[name]
    start = now()
    with redirect_stdout(io.StringIO()) as output:
        status = cli.main([subcommand, CONVERSATION_TRACE.name, *" ".join(lines).split()])
    seconds = (now() - start) / 1e9
    if status:
        sys.exit(f"The page does not fit the answer to '{name}' any more:\n{output.getvalue()}")
    # Only the first shows what was read and assumed, which is nearly the same for all.
    shown = output.getvalue() if name == "plan" else output.getvalue().partition("\n\n")[2]
    command = " \\\n    ".join([f"$ radixlib {subcommand} {CONVERSATION_TRACE.name} {lines[0]}", *lines[1:]])
    report.save(f"replay_{name}.md", f"```console\n{command}\n{shown}```")
    print(f"{command}\n{shown}\nThat took {seconds:.1f} s.\n", flush=True)
    return seconds


def main(names: list[str]) -> int:
    if unknown := set(names) - set(COMMANDS):
        sys.exit(f"There is no command '{unknown.pop()}'. The names are {', '.join(COMMANDS)}.")
    if not CONVERSATION_TRACE.exists():
        sys.exit(f"{CONVERSATION_TRACE} is missing; set RADIXLIB_TRACES to the folder that holds mooncake/")
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(CONVERSATION_TRACE, folder)
        with chdir(folder):
            seconds = {name: run(name) for name in names or COMMANDS}
        for picture in Path(folder).glob("*.png"):
            shutil.copy(picture, IMAGES)
    if seconds.get("plan", 0) > PLAN_SECONDS:
        sys.exit(f"MISSED: the plan took more than {PLAN_SECONDS} s.")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
