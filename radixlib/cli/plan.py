"""`radixlib plan`."""

import argparse
import sys
from dataclasses import asdict

from tqdm import tqdm

from radixlib import _units as units
from radixlib.cli._reports import fleet_report, report
from radixlib.cli.arguments import one
from radixlib.cli.common import progress_bar, warmup_of
from radixlib.cli.fleet import (
    add_fleet_options,
    add_target_option,
    check_runs,
    combinations,
    conditions_of,
    fixed_arguments,
    load_traffic,
    require_hardware,
)
from radixlib.replay import SimulationResult, plan, plot

ABOUT = "find the smallest fleet that meets a latency target"

_NO_FLEET = 1


def add_options(command: argparse.ArgumentParser) -> None:
    add_target_option(command, required=True)
    command.add_argument(
        "--share", type=one(units.parse_share), default="90%", help="of the requests that must meet it (default: 90%%)"
    )
    command.add_argument("--split", action="store_true", help="separate prefill and decode pools, in the best ratio")
    spare = "workers of each pool that may be down while the target is still met"
    command.add_argument("--spare", type=one(units.parse_count), default=0, metavar="N", help=spare)
    add_fleet_options(
        command,
        workers="the sizes to choose from (default: any)",
        decode_workers="the sizes of a decode pool to choose from; --workers only prefill",
    )


def run(options: argparse.Namespace) -> int:
    require_hardware(options)
    fixed, runs = fixed_arguments(options), combinations(options)
    sizes = {
        name: None if (given := getattr(options, name)) == [None] else given for name in ("workers", "decode_workers")
    }
    is_limited = any(options.workers + options.decode_workers)
    trace = load_traffic(options)
    search = {**sizes, "share": options.share, "split": options.split, "spare": options.spare}
    search["warmup"] = warmup_of(options, trace)
    check_runs(trace, runs, fixed | {"workers": 1, "decode_workers": 0})
    with progress_bar(None) as progress:  # how many simulations a search takes is not known beforehand
        plans = [plan(trace, **run, **fixed, **search, progress=progress, on_result=_show_trial) for run in runs]

    if options.json:
        print(
            report.as_json(
                trace,
                [asdict(found.best) for found in plans if found.reason is None],
                unmet=[asdict(found.best) | {"reason": found.reason} for found in plans if found.reason],
                target=report.finite_fields(options.target)
                | {"share": options.share}
                | ({"spare": options.spare} if options.spare else {}),
                hardware=report.finite_fields(fixed["hardware"]),
            )
        )
    else:
        print(fleet_report.plan_text(trace, plans, conditions_of(options), limited=is_limited))
    if options.plot:
        plot(plans, options.plot, title=report.title_of(trace))
    return _NO_FLEET if all(found.reason for found in plans) else 0


def _show_trial(result: SimulationResult) -> None:
    if sys.stderr.isatty():
        tqdm.write(fleet_report.trial_line(result), sys.stderr)
