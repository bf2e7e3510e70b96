"""The options that `simulate` and `plan` share: the fleet, its hardware and its traffic."""

import argparse
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from radixlib import _units as units
from radixlib.cli._reports.fleet_report import Conditions
from radixlib.cli.arguments import Gather, list_of, one
from radixlib.cli.common import add_common_options, load_trace, sizes_of
from radixlib.replay import Hardware, Trace, draw_sessions, simulate
from radixlib.replay._simulation.fleet import lists_all_hardware
from radixlib.replay.hardware import DEFAULT_PRESET, as_hardware, preset_names
from radixlib.replay.target import parse_target

_SPEEDS = (
    ("prefill_rate", units.parse_number, "uncached prompt tokens per second"),
    ("decode_rate", units.parse_number, "tokens per second of a request decoding alone; inf leaves decoding out"),
    ("batch_slowdown", units.parse_number, "fraction by which each further request lengthens a decode step"),
    ("prefill_chunk", units.parse_count, "prompt tokens computed in one step"),
    ("transfer_rate", units.parse_number, "tokens of KV per second from a prefill to a decode worker"),
    ("host_rate", units.parse_number, "tokens of KV per second from the host tier"),
)


def add_fleet_options(command: argparse.ArgumentParser, *, workers: str, decode_workers: str) -> None:
    """`workers` and `decode_workers` are the help for those options."""
    group = command.add_argument_group("fleet")
    add = partial(group.add_argument, action=Gather)
    specs, counts, sizes = list_of(units.parse_policy), list_of(units.parse_count), list_of(str)
    add("--policy", type=specs, default=[None], metavar="NAME,...", help="routing policy (default: least_delay)")
    add("--workers", type=counts, default=[None], metavar="N,...", help=workers)
    add("--decode-workers", type=counts, default=[None], metavar="N,...", help=decode_workers)
    add("--capacity", type=sizes, default=[], metavar="SIZE,...", help="KV cache per worker (default: the hardware's)")
    add("--host-capacity", type=sizes, default="0", metavar="SIZE,...", help="host tier per worker (default: none)")
    add("--eviction", type=specs, default="lru", metavar="NAME,...", help="eviction policy (default: %(default)s)")
    orders = "the engines' order of work, fcfs or least_work (default: %(default)s)"
    add("--order", type=list_of(str), default="fcfs", metavar="NAME,...", help=orders)
    add("--routers", type=counts, default="1", metavar="N,...", help="replicas of the router (default: %(default)s)")
    group.add_argument("--config", metavar="FILE", help="a router's TOML or JSON file; the options above override it")
    group.add_argument("--events", action="store_true", help="the router follows the workers' KV events")
    group.add_argument("--queue", action="store_true", help="requests wait in the router's queue, not on a worker")

    group = command.add_argument_group("a worker")
    presets = ", ".join(preset_names())
    group.add_argument(
        "--hardware",
        type=one(Hardware.load),
        metavar="NAME|FILE",
        help=f"{presets}, or a TOML file; the options below override it, or else describe a worker themselves",
    )
    for name, parse, meaning in _SPEEDS:
        flag = f"--{name.replace('_', '-')}"
        group.add_argument(flag, type=one(parse), metavar="N", help=f"{meaning} (default: {getattr(Hardware, name)})")

    group = command.add_argument_group("traffic")
    speedups, count = list_of(units.parse_number), one(units.parse_count)
    group.add_argument(
        "--speedup", action=Gather, type=speedups, default="1", metavar="X,...", help="make arrivals X times as fast"
    )
    share = one(units.parse_share)
    group.add_argument("--streamed", type=share, default=1, metavar="SHARE", help="of the answers (default: 100%%)")
    group.add_argument("--closed-loop", action="store_true", help="a turn arrives its think time after the last answer")
    group.add_argument("--sessions", type=count, metavar="N", help="draw this many conversations from the trace")
    group.add_argument("--session-rate", type=one(units.parse_number), metavar="PER_SECOND", help="at which they start")
    add_common_options(command)


def add_target_option(command: argparse.ArgumentParser, *, required: bool) -> None:
    command.add_argument(
        "--target",
        type=one(parse_target),
        required=required,
        metavar="LIMITS",
        help="on the time to first token and per output token, such as ttft=5s,tpot=100ms",
    )


def load_traffic(options: argparse.Namespace) -> Trace:
    if (options.sessions is None) != (options.session_rate is None):
        raise ValueError(
            "--sessions and --session-rate go together: how many conversations, and how many start a second"
        )
    trace = load_trace(options)
    if options.sessions is None:
        return trace
    return draw_sessions(trace, options.sessions, options.session_rate, seed=options.seed)


def fixed_arguments(options: argparse.Namespace) -> dict[str, Any]:
    """Those arguments of `simulate` that are the same in every run."""
    plain = ("config", "seed", "closed_loop", "events", "queue", "streamed", "target")
    return {name: getattr(options, name) for name in plain} | {"hardware": hardware_of(options)}


def hardware_of(options: argparse.Namespace) -> Hardware:
    if speeds := _speeds_of(options):
        return replace(options.hardware or Hardware(), **speeds)
    return as_hardware(options.hardware)


def conditions_of(options: argparse.Namespace) -> Conditions:
    is_told = options.hardware or _speeds_of(options) or lists_all_hardware(options.config)
    return Conditions.of(fixed_arguments(options), assumes_hardware=not is_told)


def require_hardware(options: argparse.Namespace) -> None:
    is_described = options.prefill_rate and options.decode_rate and options.capacity
    if not (options.hardware or is_described or lists_all_hardware(options.config)):
        raise ValueError(
            f"a plan is only as good as its hardware, so give that, as in --hardware {DEFAULT_PRESET}; "
            f"the presets are {', '.join(preset_names())}, and a TOML file describes any other"
        )


def combinations(options: argparse.Namespace, **more: Sequence[Any]) -> list[dict[str, Any]]:
    """The other arguments of `simulate`, for each run. The lists in `more` vary slowest."""
    axes: Mapping[str, Sequence[Any]] = {
        **more,
        "capacity": _worker_sizes("--capacity", options.capacity, options) or [None],
        "host_capacity": _worker_sizes("--host-capacity", options.host_capacity, options),
        "routers": options.routers,
        "speedup": options.speedup,
        "eviction": options.eviction,
        "order": options.order,
        "policy": options.policy,
    }
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def check_runs(trace: Trace, runs: Sequence[Mapping[str, Any]], fixed: Mapping[str, Any]) -> None:
    """A mistake in the last run must not cost the time of all the others, so each is first tried on one request."""
    shortest = int((trace.input_lengths + trace.output_lengths).argmin())
    for run in runs:
        simulate(trace[shortest : shortest + 1], **run, **fixed)


def _worker_sizes(option: str, texts: Sequence[str], options: argparse.Namespace) -> list[int | None]:
    bytes_per_token = options.kv_bytes_per_token or hardware_of(options).kv_bytes_per_token
    sizes = sizes_of(option, texts, bytes_per_token)
    if None in sizes:
        raise ValueError(f"{option}: a worker's capacity cannot be unlimited; give a size, or use `radixlib curve`")
    return sizes


def _speeds_of(options: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name, _, _ in _SPEEDS if (value := getattr(options, name)) is not None}
