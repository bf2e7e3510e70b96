"""Markdown tables, printed and kept in a folder from which `benchmarks.publish` fills docs/performance.md."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

RESULTS = Path(os.environ.get("RADIXLIB_BENCH_RESULTS") or Path(__file__).resolve().parents[1] / "build" / "bench")


def figure(value: float) -> str:
    """Three significant digits, and never an exponent."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.1f}" if abs(value) >= 10 else f"{value:.2f}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))


def save(file_name: str, text: str) -> None:
    RESULTS.mkdir(parents=True, exist_ok=True)
    (RESULTS / file_name).write_text(text + "\n", encoding="utf-8")
