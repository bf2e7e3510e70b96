"""`radixlib simulate`."""

import argparse
from dataclasses import asdict

from radixlib.cli._reports import fleet_report, report
from radixlib.cli.common import progress_bar, warmup_of
from radixlib.cli.fleet import (
    add_fleet_options,
    add_target_option,
    check_runs,
    combinations,
    conditions_of,
    fixed_arguments,
    load_traffic,
)
from radixlib.replay import plot, simulate

ABOUT = "compare routing policies and fleets in a simulation; every combination of the lists is run"

# With none of these given, one row would say little.
_FLEET = ("policy", "workers", "decode_workers", "capacity", "config", "events", "queue", "json")
_COMPARED = ["round_robin", "cache_aware", "least_delay"]


def add_options(command: argparse.ArgumentParser) -> None:
    add_target_option(command, required=False)
    add_fleet_options(
        command, workers="number of workers (default: 8)", decode_workers="a decode pool; --workers only prefill"
    )


def run(options: argparse.Namespace) -> int:
    fixed = fixed_arguments(options)
    runs = combinations(options, workers=options.workers, decode_workers=options.decode_workers)
    if len(runs) == 1 and all(getattr(options, name) in (None, False, [], [None]) for name in _FLEET):
        runs = [runs[0] | {"policy": policy} for policy in _COMPARED]
    trace = load_traffic(options)
    warmup = warmup_of(options, trace)
    check_runs(trace, runs, fixed)
    with progress_bar(len(runs) * len(trace)) as progress:
        results = [simulate(trace, **run, **fixed, warmup=warmup, progress=progress) for run in runs]

    if options.json:
        print(report.as_json(trace, list(map(asdict, results)), hardware=report.finite_fields(fixed["hardware"])))
    else:
        print(fleet_report.simulation_text(trace, results, conditions_of(options)))
    if options.plot:
        plot(results, options.plot, title=report.title_of(trace))
    return 0
