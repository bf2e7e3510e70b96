"""The command line: `radixlib simulate` and `radixlib curve`."""

import argparse
import io
import itertools
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, fields
from functools import partial
from typing import Any, NoReturn, TypeVar

from tqdm import tqdm

from radixlib import RadixError, __version__
from radixlib.replay import (
    Hardware,
    Trace,
    capacity_for,
    curve,
    generate_trace,
    plot,
    read_trace,
    report,
    simulate,
    units,
)
from radixlib.replay.plots import check_plot_path
from radixlib.replay.reader import TIME_UNITS
from radixlib.replay.runs import Progress
from radixlib.replay.sizing import check_reachable, default_capacities
from radixlib.replay.workloads import WORKLOADS

Item = TypeVar("Item")

_BAD_INPUT = 2
_INTERRUPTED = 130
_CLOSED_PIPE = 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run the program, and return its exit status."""
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:  # closed by the caller
            setattr(sys, name, open(os.devnull, "r+"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        options = _parser().parse_args(argv)
        if options.plot is not None:
            check_plot_path(options.plot)
        options.run(options)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails again
        return _CLOSED_PIPE
    except MemoryError:
        print("radixlib: out of memory; try a shorter trace or a smaller fleet", file=sys.stderr)
        return 1
    except (RadixError, ValueError, OSError, ImportError) as error:
        print(f"radixlib: {report.printable(str(error))}", file=sys.stderr)
        return _BAD_INPUT
    return 0


def _run_simulate(options: argparse.Namespace) -> None:
    hardware = Hardware(**{field.name: getattr(options, field.name) for field in fields(Hardware)})
    capacities = _capacities(options) if options.capacity else [None]
    if options.capacity and None in capacities:
        raise ValueError("--capacity: a worker's capacity cannot be unlimited; give a size, or use `radixlib curve`")
    axes = {
        "workers": options.workers,
        "decode_workers": options.decode_workers,
        "capacity": capacities,
        "speedup": options.speedup,
        "eviction": options.eviction,
        "policy": options.policy,
    }
    runs = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    trace = _load_trace(options)
    common = {"config": options.config, "hardware": hardware, "seed": options.seed}
    warmup = _warmup(options, trace)
    # A mistake in the last run must not cost the time of all the others, so each is first tried on one request.
    shortest = int((trace.input_lengths + trace.output_lengths).argmin())
    for run in runs:
        simulate(trace[shortest : shortest + 1], **run, **common)
    with _progress_bar(len(runs) * len(trace)) as progress:
        results = [simulate(trace, **run, **common, warmup=warmup, progress=progress) for run in runs]

    if options.json:
        print(report.as_json(trace, list(map(asdict, results)), hardware=report.hardware_fields(hardware)))
    else:
        print(report.simulation_text(trace, results, hardware))
    if options.plot:
        plot(results, options.plot, title=report.title_of(trace))


def _run_curve(options: argparse.Namespace) -> None:
    capacities = _capacities(options)
    trace = _load_trace(options)
    targets = options.target_hit_rate
    if not capacities and (options.plot or not targets):
        capacities = list(default_capacities(trace))
    warmup = _warmup(options, trace)
    for eviction in options.eviction:
        curve(trace, [], eviction=eviction)  # refuses a wrong policy before the others have run
    (unlimited,) = curve(trace, [None], warmup=warmup)
    check_reachable(max(targets, default=0), unlimited.hit_rate)
    # How many replays a search takes is not known beforehand.
    with _progress_bar(None if targets else len(options.eviction) * len(capacities) * len(trace)) as progress:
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


def _load_trace(options: argparse.Namespace) -> Trace:
    for_files = {"block_size": options.block_size, "time_unit": options.time_unit}
    for_workloads = {"workload": options.workload, "requests": options.requests}
    if options.trace:
        if options.workload is not None:
            raise ValueError("--workload generates requests, so it cannot go with a trace file")
        trace = read_trace(options.trace, **for_files)
        if options.requests == 0:
            raise ValueError("--requests must be at least 1, not 0")
        return trace if options.requests is None else trace[: options.requests]
    if any(value is not None for value in for_files.values()):
        raise ValueError("--block-size and --time-unit describe a trace file, and none was given")
    given = {name: value for name, value in for_workloads.items() if value is not None}
    return generate_trace(**given, seed=options.seed)


def _capacities(options: argparse.Namespace) -> list[int | None]:
    try:
        return [
            None if text.lower() in ("unlimited", "inf") else units.parse_size(text, options.kv_bytes_per_token)
            for text in options.capacity
        ]
    except ValueError as error:
        raise ValueError(f"--capacity: {error}") from error


def _warmup(options: argparse.Namespace, trace: Trace) -> int | float:
    text = options.warmup
    if (seconds := units.parse_seconds(text)) is not None:
        return int(trace.times.searchsorted(seconds))
    for parse in (units.parse_count, units.parse_share):
        try:
            return parse(text)
        except ValueError:
            continue
    raise ValueError(f"--warmup: {text!r} is not a number of requests (1000), a share (10%) or a time (90s, 5min, 1h)")


@contextmanager
def _progress_bar(requests: int | None) -> Iterator[Progress]:
    with tqdm(total=requests, unit=" requests", unit_scale=True, leave=False, disable=not sys.stderr.isatty()) as bar:
        yield bar.update


def _one(parse: Callable[[str], Item]) -> Callable[[str], Item]:
    """Makes argparse show the message of `parse` instead of its own."""

    def parse_argument(text: str) -> Item:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(error) from error

    return parse_argument


def _list(parse: Callable[[str], Item]) -> Callable[[str], list[Item]]:
    def parse_items(text: str) -> list[Item]:
        items = [item.strip() for item in text.split(",") if item.strip()]
        if not items:
            raise ValueError("the list is empty")
        if any(re.match("0[0-9]", item) for item in items[1:]):
            raise ValueError(f"commas part the items of a list, so write {text!r} without thousands separators")
        return [parse(item) for item in dict.fromkeys(items)]

    return _one(parse_items)


class _Gather(argparse.Action):
    """`--policy a --policy b` is `--policy a,b`. Unlike argparse's own "extend", this replaces the default."""

    def __call__(self, parser: object, namespace: argparse.Namespace, values: Any, option: str | None = None) -> None:
        before = getattr(namespace, self.dest)
        before = [] if before is self.default else before
        setattr(namespace, self.dest, before + [value for value in values if value not in before])


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, **settings)  # a later option would break scripts that abbreviate

    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="radixlib", description="Replay a trace of LLM requests, to size a cache or choose a policy.")
    parser.add_argument("--version", action="version", version=f"radixlib {__version__}")
    commands = parser.add_subparsers(required=True, metavar="{simulate,curve}")
    lists = "An option marked ,... takes a list; every combination is run. A policy's options follow its name: %s."

    about = "compare routing policies on a simulated fleet"
    command = commands.add_parser(
        "simulate", help=about, description=about, epilog=lists % "cache_aware:cache_threshold=0.5"
    )
    command.set_defaults(run=_run_simulate)
    _add_fleet_options(command)
    _add_hardware_options(command)
    _add_common_options(command)

    about = "hit rate against the capacity of one pooled cache"
    command = commands.add_parser("curve", help=about, description=about, epilog=lists % "slru:protected_fraction=0.2")
    command.set_defaults(run=_run_curve)
    _add_cache_options(command)
    _add_common_options(command)
    return parser


def _add_fleet_options(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group("fleet")
    add = partial(group.add_argument, action=_Gather)
    specs, counts = _list(units.parse_policy), _list(units.parse_count)
    add("--policy", type=specs, default=[None], metavar="NAME,...", help="routing policy (default: least_delay)")
    add("--workers", type=counts, default=[None], metavar="N,...", help="number of workers (default: 8)")
    add("--decode-workers", type=counts, default=[None], metavar="N,...", help="a decode pool; --workers only prefill")
    add("--capacity", type=_list(str), default=[], metavar="SIZE,...", help="KV cache per worker (default: 1M tokens)")
    add("--eviction", type=specs, default="lru", metavar="NAME,...", help="eviction policy (default: %(default)s)")
    add("--speedup", type=_list(units.parse_number), default="1", metavar="X,...", help="make arrivals X times as fast")
    group.add_argument("--config", metavar="FILE", help="a router's TOML or JSON file; the options above override it")


def _add_hardware_options(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group("speed of a worker")
    for name, parse, meaning in (
        ("prefill_rate", units.parse_number, "uncached prompt tokens per second"),
        ("decode_rate", units.parse_number, "tokens per second of a request decoding alone; inf leaves decoding out"),
        ("batch_slowdown", units.parse_number, "fraction by which each further request lengthens a decode step"),
        ("prefill_chunk", units.parse_count, "prompt tokens computed between two decode steps"),
        ("transfer_rate", units.parse_number, "tokens of KV per second from a prefill to a decode worker"),
    ):
        group.add_argument(
            f"--{name.replace('_', '-')}",
            type=_one(parse),
            default=getattr(Hardware, name),
            metavar="N",
            help=f"{meaning} (default: %(default)s)",
        )


def _add_cache_options(command: argparse.ArgumentParser) -> None:
    add = partial(command.add_argument_group("cache").add_argument, action=_Gather)
    add(
        "--capacity", type=_list(str), default=[], metavar="SIZE,...", help="sizes (default: a range to suit the trace)"
    )
    add(
        "--eviction",
        type=_list(units.parse_policy),
        default="lru,adaptive,optimal",
        metavar="NAME,...",
        help="eviction policy, or optimal for the ceiling (default: %(default)s)",
    )
    add(
        "--target-hit-rate",
        type=_list(units.parse_share),
        default=[],
        metavar="RATE,...",
        help="find the capacity that reaches this, such as 30%% or 0.3",
    )


def _add_common_options(command: argparse.ArgumentParser) -> None:
    count = _one(units.parse_count)
    add = command.add_argument_group("requests").add_argument
    add("trace", nargs="*", metavar="TRACE", help="files or a folder, gzipped or not; - is standard input")
    add("--block-size", type=count, metavar="TOKENS", help="of the trace's blocks, if not its format's usual one")
    add("--time-unit", choices=TIME_UNITS, help="of the trace's timestamps, if not its format's usual one")
    add("--workload", metavar="NAME", help=f"what to generate without a trace: {', '.join(WORKLOADS)} (default: chat)")
    add("--requests", type=count, metavar="N", help="use the first N (default: all of a trace, 6000 of a workload)")
    add("--warmup", default="0", metavar="N", help="leave the start out of the figures: 1000 (requests), 10%% or 5min")
    add("--seed", type=count, default=0, metavar="N", help="of all that is random (default: %(default)s)")

    add = command.add_argument_group("sizes and output").add_argument
    add(
        "--kv-bytes-per-token",
        type=_one(units.parse_bytes),
        metavar="BYTES",
        help="lets a SIZE be in bytes (80GB, 80GiB) as well as in tokens (500k, 3M)",
    )
    add("--json", action="store_true", help="print JSON instead of a table")
    add("--plot", metavar="FILE", help="also draw a chart, as .png or .svg")
