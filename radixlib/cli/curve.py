"""`radixlib curve`."""

import argparse
import itertools
from dataclasses import asdict
from functools import partial

from radixlib import _units as units
from radixlib.cli._reports import report
from radixlib.cli.arguments import Gather, list_of
from radixlib.cli.common import add_common_options, load_trace, progress_bar, sizes_of, warmup_of
from radixlib.replay import capacity_for, curve, plot
from radixlib.replay.sizing import check_reachable, default_capacities

ABOUT = "hit rate against the capacity of one pooled cache"


def add_options(command: argparse.ArgumentParser) -> None:
    add = partial(command.add_argument_group("cache").add_argument, action=Gather)
    add(
        "--capacity",
        type=list_of(str),
        default=[],
        metavar="SIZE,...",
        help="sizes (default: a range to suit the trace)",
    )
    add(
        "--eviction",
        type=list_of(units.parse_policy),
        default="lru,adaptive,optimal",
        metavar="NAME,...",
        help="eviction policy, or optimal for the ceiling (default: %(default)s)",
    )
    add(
        "--target-hit-rate",
        type=list_of(units.parse_share),
        default=[],
        metavar="RATE,...",
        help="find the capacity that reaches this, such as 30%% or 0.3",
    )
    add_common_options(command)


def run(options: argparse.Namespace) -> int:
    capacities = sizes_of("--capacity", options.capacity, options.kv_bytes_per_token)
    trace = load_trace(options)
    targets = options.target_hit_rate
    if not capacities and (options.plot or not targets):
        capacities = list(default_capacities(trace))
    warmup = warmup_of(options, trace)
    for eviction in options.eviction:
        curve(trace, [], eviction=eviction)  # refuses a wrong policy before the others have run
    (unlimited,) = curve(trace, [None], warmup=warmup)
    check_reachable(max(targets, default=0), unlimited.hit_rate)
    # How many replays a search takes is not known beforehand.
    with progress_bar(None if targets else len(options.eviction) * len(capacities) * len(trace)) as progress:
        needs = [
            (target, capacity_for(trace, target, eviction=eviction, warmup=warmup, progress=progress))
            for target, eviction in itertools.product(targets, options.eviction)
        ]
        curves = [
            curve(trace, capacities, eviction=eviction, warmup=warmup, progress=progress)
            for eviction in options.eviction
        ]

    points = list(itertools.chain.from_iterable(curves))
    if options.json:
        rows = [*map(asdict, points), *(asdict(point) | {"target_hit_rate": target} for target, point in needs)]
        print(report.as_json(trace, rows, cache="one pooled cache", unlimited_hit_rate=unlimited.hit_rate))
    else:
        print(report.curve_text(trace, curves, unlimited, needs, options.kv_bytes_per_token))
    if options.plot:
        plot([*points, *(point for _, point in needs), unlimited], options.plot, title=report.title_of(trace))
    return 0
