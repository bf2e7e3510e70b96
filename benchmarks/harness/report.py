"""Markdown tables, printed and kept in a folder from which `benchmarks.harness.publish` fills the manual."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

RESULTS = Path(os.environ.get("RADIXLIB_BENCH_RESULTS") or Path(__file__).resolve().parents[2] / "build" / "bench")


def figure(value: float) -> str:
    """Three significant digits, and never an exponent."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.1f}" if abs(value) >= 10 else f"{value:.2f}"


def _line(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(map(_line, (header, ["---"] * len(header), *rows)))


def save(file_name: str, text: str) -> None:
    RESULTS.mkdir(parents=True, exist_ok=True)
    (RESULTS / file_name).write_text(text + "\n", encoding="utf-8")


class LiveTable:
    """A table that prints each row as it comes. Its last `unpublished` columns are printed, but not saved."""

    def __init__(self, header: Sequence[str], unpublished: int = 0) -> None:
        self._header = header[: len(header) - unpublished]
        self._rows: list[Sequence[str]] = []
        print(table(header, []), flush=True)

    def add(self, cells: Sequence[str], *, is_published: bool = True) -> None:
        if is_published:
            self._rows.append(cells[: len(self._header)])
        print(_line(cells), flush=True)

    def __str__(self) -> str:
        return table(self._header, self._rows)

    def save(self, name: str, conditions: str) -> None:
        save(f"{name}.md", f"{self}\n\n{conditions}")
