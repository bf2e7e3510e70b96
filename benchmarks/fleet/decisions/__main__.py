import argparse
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatch
from functools import partial

from benchmarks.fleet import decisions
from benchmarks.fleet.decisions import eviction, policies, queueing, stack
from benchmarks.fleet.decisions.runner import OURS, Goal, Runner
from benchmarks.harness import report
from benchmarks.harness.traffic import AGENTS, LONGER_AGENTS
from benchmarks.harness.workloads import TRACES

PARTS = {"policies": policies, "queue": queueing, "eviction": eviction, "stack": stack}
POLICIES = [OURS, *policies.BASELINES]


def parse_options(argv: Sequence[str] | None) -> argparse.Namespace:
    """`settings` comes back as those of each part that is to run."""
    names = dict.fromkeys(setting.name for part in PARTS.values() for setting in part.SETTINGS)
    known = f"The settings are {', '.join(names)}."
    parser = argparse.ArgumentParser(description=decisions.__doc__, epilog=known)
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, help="default: all, or with --policy only the policies")
    add("--settings", nargs="+", default=["*"], help="names with wildcards, such as 'rag-*' '*mixed*'")
    add("--policy", nargs="+", help=f"name, or name:option=value (default: {' '.join(POLICIES)})")
    add("--runs", type=int, default=3, help="in each setting, at paces 2%% apart (default: %(default)s)")
    add("--share", type=float, default=1, help="of each trace, from its start (default: all)")
    add("--reuse", action="store_true", help="keep the baselines' scores of earlier runs, while tuning least_delay")
    add("--jobs", type=int, help="simulations at a time (default: one for each core)")
    options = parser.parse_args(argv)

    options.is_whole = options.settings == ["*"] and options.policy is None and options.share == 1
    options.settings = {
        name: [row for row in PARTS[name].SETTINGS if any(fnmatch(row.name, pattern) for pattern in options.settings)]
        for name in options.parts or (["policies"] if options.policy else PARTS)
    }
    options.policy = options.policy or POLICIES
    if not any(options.settings.values()):
        parser.error(f"--settings matches none. {known}")
    if options.runs < 1 or not 0 < options.share <= 1 or (options.jobs is not None and options.jobs < 1):
        parser.error("--runs and --jobs must be at least 1, and --share above 0 and at most 1")
    if missing := [name for name in ("mooncake", AGENTS, LONGER_AGENTS) if not (TRACES / name).is_dir()]:
        parser.error(f"{TRACES} has no folder {' or '.join(missing)}; set RADIXLIB_TRACES to the traces' parent")
    return options


def verdict(goal: Goal) -> list[str]:
    bound = f"at {'least' if goal.at_least else 'most'} {goal.bound:g}"
    return [goal.name, f"{goal.measured:.3f}", bound, "yes" if goal.is_met else "MISSED"]


def main(argv: Sequence[str] | None = None) -> int:
    options = parse_options(argv)
    goals: list[Goal] = []
    with ProcessPoolExecutor(options.jobs) as pool:
        runner = Runner(pool, runs=options.runs, share=options.share, reuse=options.reuse)
        for name, settings in options.settings.items():
            if not settings:
                continue
            print(f"{PARTS[name].__doc__}\n")
            compare = partial(policies.compare, policies=options.policy) if name == "policies" else PARTS[name].compare
            tables, more = compare(settings, runner)
            print()
            goals += more
            if options.is_whole:
                report.save(f"decisions_{name}.md", tables)
    if goals:
        print(report.table(["Goal", "Measured", "Bound", "Met"], map(verdict, goals)))
    if not options.is_whole:
        print("\nThe goals are for whole tables; on a part of one they are only a guide.")
    return int(options.is_whole and not all(goal.is_met for goal in goals))


if __name__ == "__main__":
    sys.exit(main())
