"""Results as text for a person, or as JSON for a program."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import PurePath
from typing import Any, NamedTuple

from radixlib.replay.hardware import Hardware
from radixlib.replay.measures import SimulationResult
from radixlib.replay.request_logs import CHARS_PER_TOKEN, DEFAULT_OUTPUT_LENGTH
from radixlib.replay.runs import is_optimal
from radixlib.replay.sizing import CurvePoint
from radixlib.replay.trace import Trace
from radixlib.replay.units import decimals_for, format_bytes, format_count, format_duration

_OVERLOADED = 1.0
_SHORT_OF_MEMORY = 0.01


class Setting(NamedTuple):
    """Something that can differ between the simulations of one report."""

    heading: str
    show: Callable[[SimulationResult], str]


def _show_workers(result: SimulationResult) -> str:
    return f"{result.workers}+{result.decode_workers}" if result.decode_workers else str(result.workers)


_SETTINGS = (
    Setting("workers", _show_workers),
    Setting("capacity", lambda result: f"{result.capacity:,}"),
    Setting("eviction", lambda result: result.eviction),
    Setting("speedup", lambda result: f"{result.speedup:g}"),
)


def varying_settings(results: Sequence[SimulationResult]) -> list[Setting]:
    return [setting for setting in _SETTINGS if len(set(map(setting.show, results))) > 1]


def printable(text: str) -> str:
    """Users' text on one line, with control characters and undecodable bytes spelt out."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def title_of(trace: Trace) -> str:
    if trace.format == "generated":
        return f"generated {trace.name} workload"
    return printable(PurePath(trace.name).name or trace.name)


def as_json(trace: Trace, rows: Sequence[dict[str, Any]], **more: Any) -> str:
    about = {"name": trace.name, "format": trace.format, "requests": len(trace), "block_size": trace.block_size}
    return json.dumps({"results": rows, "trace": about, **more}, indent=2, allow_nan=False)


def hardware_fields(hardware: Hardware) -> dict[str, float | None]:
    """JSON has no infinity."""
    return {name: None if value == math.inf else value for name, value in asdict(hardware).items()}


def curve_text(
    trace: Trace,
    curves: Sequence[Sequence[CurvePoint]],
    unlimited: CurvePoint,
    needs: Sequence[tuple[float, CurvePoint]],
    bytes_per_token: float | None,
) -> str:
    """`curves` has the same capacities for each eviction policy, and `needs` each target with the cache it takes."""

    def size(capacity: int | None) -> str:
        if capacity is None:
            return "unlimited"
        return f"{capacity:,}" + (f" ({format_bytes(capacity * bytes_per_token)})" if bytes_per_token else "")

    lines = _about_trace(trace, unlimited.requests)
    lines.append("Cache    one pooled cache that sees every request; for a fleet of caches, use `radixlib simulate`")
    if curves[0]:
        rows = [
            [size(points[0].capacity), *(f"{point.hit_rate:.2%}" for point in points)]
            for points in zip(*curves, strict=True)
        ]
        lines += ["", *_table(["capacity\nin tokens", *(f"hit rate\n{points[0].eviction}" for points in curves)], rows)]
    if needs:
        rows = [
            [f"{100 * goal:g}%", point.eviction, size(point.capacity), f"{point.hit_rate:.2%}"] for goal, point in needs
        ]
        lines += ["", *_table(["target", "eviction", "tokens needed", "hit rate"], rows, text_columns=2)]
    lines += [
        "",
        f"An unlimited cache hits {unlimited.hit_rate:.2%}. A hit rate is cached tokens over all prompt tokens.",
    ]
    shown = [points[0] for points in curves if points] + [point for _, point in needs]
    if any(is_optimal(point.eviction) for point in shown):
        lines.append("`optimal` knows the future, so it is a ceiling and not a policy that you can run.")
    return "\n".join(lines)


def simulation_text(trace: Trace, results: Sequence[SimulationResult], hardware: Hardware) -> str:
    settings = varying_settings(results)
    rejects = any(result.rejected for result in results)
    decimals = decimals_for(result.ttft_mean for result in results)
    headings = [
        "policy",
        *(setting.heading for setting in settings),
        "cache\nhit rate",
        "TTFT\nmean",
        "TTFT\nmedian",
        "TTFT\np99",
        "time per\nout token",
        "output\ntokens/s",
        "prefill\nload",
        "busiest\nworker",
        *["rejected\nrequests"] * rejects,
    ]
    rows = [
        [
            result.policy,
            *(setting.show(result) for setting in settings),
            f"{result.hit_rate:.1%}",
            *(f"{seconds:,.{decimals}f} s" for seconds in (result.ttft_mean, result.ttft_p50, result.ttft_p99)),
            f"{result.tpot_mean * 1000:,.1f} ms",
            f"{result.output_tokens_per_second:,.0f}",
            f"{result.prefill_load:.0%}",
            f"{result.imbalance:.2f}x",
            *[f"{result.rejected:,}"] * rejects,
        ]
        for result in results
    ]
    return "\n".join(
        [
            *_about_trace(trace, results[0].requests),
            *_about_answers(trace),
            *_about_fleet(results, {setting.heading for setting in settings}, hardware),
            "",
            *_table(headings, rows),
            "",
            "cache hit rate   prompt tokens found in a worker's cache, over all prompt tokens (higher is better)",
            "TTFT             time to first token: how long a user waits for the answer to start (lower is better)",
            "prefill load     share of the fleet's time that computing uncached prompt tokens needs",
            "busiest worker   how much of that work the busiest worker did, against the average (1.00x is even)",
            *_remarks(results, varied=bool(settings)),
        ]
    )


def _about_trace(trace: Trace, counted: int) -> list[str]:
    if trace.format == "generated":
        source = f"none given, so this is a {title_of(trace)}"
    else:
        source = f"{printable(trace.name)} ({trace.format})"
    span = f" over {format_duration(trace.times[-1])}" if trace.times[-1] else ", all at once"
    span = span if trace.timed else ", without timestamps, so one a second"
    requests = f"{len(trace):,} requests{span}" if len(trace) > 1 else "1 request"
    lines = [
        f"Trace    {source}",
        f"         {requests}; mean prompt {trace.input_lengths.mean():,.0f} tokens, in blocks of {trace.block_size}",
    ]
    if trace._guessed_prompts:
        lines.append(f"         text counts as {CHARS_PER_TOKEN} characters a token")
    if counted < len(trace):
        lines.append(f"         a warm-up of the first {len(trace) - counted:,} is not counted")
    return lines


def _about_answers(trace: Trace) -> list[str]:
    """A generous `max_tokens` can fill a simulated fleet with answers that were never that long."""
    if not trace._guessed_answers:
        return []
    return [
        f"         mean answer {trace.output_lengths.mean():,.0f} tokens: where the log has no usage, "
        f"an answer counts as its max_tokens, or else {DEFAULT_OUTPUT_LENGTH}"
    ]


def _about_fleet(results: Sequence[SimulationResult], varying: set[str], hardware: Hardware) -> list[str]:
    first = results[0]
    workers = f"{first.workers} prefill and {first.decode_workers} decode" if first.decode_workers else first.workers
    fleet = {
        "workers": f"{workers} worker{'s' * (workers != 1)}",
        "capacity": f"{format_count(first.capacity)} tokens of KV cache per worker",
        "eviction": f"{printable(first.eviction)} eviction",
        "speedup": f"arrivals {first.speedup:g} times as fast as in the trace" if first.speedup != 1 else "",
    }
    fixed = [text for name, text in fleet.items() if text and name not in varying]
    speeds = [f"prefill {hardware.prefill_rate:,.10g} tokens/s per worker"]
    if hardware.decode_rate == math.inf:
        speeds.append("no decoding")
    else:
        speeds.append(f"decode {hardware.decode_rate:,.10g} tokens/s per request, slower in a batch")
    if any(result.decode_workers for result in results):
        speeds.append(f"KV transfer {hardware.transfer_rate:,.10g} tokens/s")
    return [f"Fleet    {', '.join(fixed) or 'as in each row'}", f"Speeds   {'; '.join(speeds)}"]


def _remarks(results: Sequence[SimulationResult], *, varied: bool) -> list[str]:
    remarks = []
    best = min(results, key=lambda result: result.ttft_mean)
    worst = max(results, key=lambda result: result.ttft_mean)
    if not varied and best.ttft_mean > 0 and (ratio := worst.ttft_mean / best.ttft_mean) >= 1.05:
        remarks.append(
            f"On average, users wait {ratio:.1f} times as long under {printable(worst.policy)} "
            f"as under {printable(best.policy)}."
        )
    if any(result.prefill_load >= _OVERLOADED for result in results):
        remarks.append("At a prefill load of 100% or more, queues keep growing, so TTFT depends on the trace's length.")
    if (waited := max(result.waited_for_memory / result.requests for result in results)) >= _SHORT_OF_MEMORY:
        remarks.append(f"Up to {waited:.0%} of requests waited for memory, because running requests filled a worker.")
    if rejected := max(result.rejected for result in results):
        remarks.append(
            f"Up to {rejected:,} {'request was' if rejected == 1 else 'requests were'} too long for a worker's "
            "capacity. A rejected request counts as a miss, and is left out of the times."
        )
    return ["", *remarks] if remarks else []


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]], *, text_columns: int = 1) -> list[str]:
    """A heading may have two lines. The first columns are set to the left, and the others to the right."""
    split = [heading.rpartition("\n") for heading in headings]
    head = [[top for top, _, _ in split], [bottom for _, _, bottom in split]]
    cells = [[printable(cell) for cell in row] for row in (*head, *rows) if any(row)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(len(cells) - len(rows), ["-" * width for width in widths])
    return [
        "  ".join(
            cell.ljust(width) if column < text_columns else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in cells
    ]
