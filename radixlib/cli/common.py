"""The options of every replay: which requests, and what output."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tqdm import tqdm

from radixlib import _units as units
from radixlib.cli.arguments import one
from radixlib.replay import Trace, generate_trace, read_trace
from radixlib.replay._common.runs import Progress
from radixlib.replay.reader import TIME_UNITS
from radixlib.replay.workloads import WORKLOADS


def add_common_options(command: argparse.ArgumentParser) -> None:
    count = one(units.parse_count)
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
        type=one(units.parse_bytes),
        metavar="BYTES",
        help="lets a SIZE be in bytes (80GB, 80GiB) as well as in tokens (500k, 3M)",
    )
    add("--json", action="store_true", help="print JSON instead of a table")
    add("--plot", metavar="FILE", help="also draw a chart, as .png or .svg")


def load_trace(options: argparse.Namespace) -> Trace:
    for_files = {"block_size": options.block_size, "time_unit": options.time_unit}
    for_workloads = {"workload": options.workload, "requests": options.requests}
    if options.trace:
        if options.workload is not None:
            raise ValueError("--workload generates requests, so it cannot go with a trace file")
        if options.requests == 0:
            raise ValueError("--requests must be at least 1, not 0")
        return read_trace(options.trace, **for_files, requests=options.requests)
    if any(value is not None for value in for_files.values()):
        raise ValueError("--block-size and --time-unit describe a trace file, and none was given")
    given = {name: value for name, value in for_workloads.items() if value is not None}
    return generate_trace(**given, seed=options.seed)


def sizes_of(option: str, texts: Sequence[str], bytes_per_token: float | None) -> list[int | None]:
    """In tokens; None is unlimited."""
    try:
        return [
            None if text.lower() in ("unlimited", "inf") else units.parse_size(text, bytes_per_token) for text in texts
        ]
    except ValueError as error:
        raise ValueError(f"{option}: {error}") from error


def warmup_of(options: argparse.Namespace, trace: Trace) -> int | float:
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
def progress_bar(requests: int | None) -> Iterator[Progress]:
    with tqdm(total=requests, unit=" requests", unit_scale=True, leave=False, disable=not sys.stderr.isatty()) as bar:
        yield bar.update
