"""Results as text for a person, or as JSON for a program."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import PurePath
from typing import Any

from radixlib._units import format_bytes, format_duration
from radixlib.replay._common.runs import is_optimal
from radixlib.replay._labels import printable
from radixlib.replay._reading.request_logs import CHARS_PER_TOKEN
from radixlib.replay.hardware import Hardware
from radixlib.replay.sizing import CurvePoint
from radixlib.replay.target import Target
from radixlib.replay.trace import Trace, describe_skipped


def title_of(trace: Trace) -> str:
    if trace.format == "generated":
        return f"generated {trace.name} workload"
    return printable(PurePath(trace.name).name or trace.name)


def as_json(trace: Trace, rows: Sequence[dict[str, Any]], **more: Any) -> str:
    about = {"name": trace.name, "format": trace.format, "requests": len(trace), "block_size": trace.block_size}
    about |= {"skipped": trace.skipped} if trace.skipped else {}
    return json.dumps({"results": rows, "trace": about, **more}, indent=2, allow_nan=False)


def finite_fields(settings: Hardware | Target) -> dict[str, Any]:
    """JSON has no infinity."""
    return {name: None if value == math.inf else value for name, value in asdict(settings).items()}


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

    lines = about_trace(trace, unlimited.requests)
    lines.append("Cache    one pooled cache that sees every request; for a fleet of caches, use `radixlib simulate`")
    if curves[0]:
        rows = [
            [size(points[0].capacity), *(f"{point.hit_rate:.2%}" for point in points)]
            for points in zip(*curves, strict=True)
        ]
        lines += ["", *table(["capacity\nin tokens", *(f"hit rate\n{points[0].eviction}" for points in curves)], rows)]
    if needs:
        rows = [
            [f"{100 * goal:g}%", point.eviction, size(point.capacity), f"{point.hit_rate:.2%}"] for goal, point in needs
        ]
        lines += ["", *table(["target", "eviction", "tokens needed", "hit rate"], rows, text_columns=2)]
    lines += [
        "",
        f"An unlimited cache hits {unlimited.hit_rate:.2%}. A hit rate is cached tokens over all prompt tokens.",
    ]
    shown = [points[0] for points in curves if points] + [point for _, point in needs]
    if any(is_optimal(point.eviction) for point in shown):
        lines.append("`optimal` knows the future, so it is a ceiling and not a policy that you can run.")
    return "\n".join(lines)


def about_trace(trace: Trace, counted: int) -> list[str]:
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
    if trace.skipped:
        lines.append(f"         {describe_skipped(trace.skipped)}")
    if counted < len(trace):
        lines.append(f"         a warm-up of the first {len(trace) - counted:,} is not counted")
    return lines


def table(headings: Sequence[str], rows: Sequence[Sequence[str]], *, text_columns: int = 1) -> list[str]:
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
