"""Puts the tables of the last runs into the manual, and draws its chart from their JSON."""

import json
import re
import sys
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.harness.report import RESULTS, figure

DOCS = Path(__file__).resolve().parents[2] / "docs"
CHART = DOCS / "images" / "speed.svg"
CHART_ROWS = {
    "caches": (
        *(f"cycle-p{page}-both-{form}" for page in (1, 16) for form in ("arrays", "lists")),
        "lease-prehashed",
    ),
    "routers": ("route-list", "route-text"),
}
_SECTION = re.compile(r"(?P<start><!-- results: (?P<name>\w+) -->\n).*?(?P<end><!-- end -->)", re.DOTALL)
_OURS, _PEER, _INK = "#1f6fb2", "#d9822b", "#333333"


def fill_tables(page: str) -> str:
    """Replace each marked section of `page` for which there is a result."""

    def fill(section: re.Match) -> str:
        result = RESULTS / f"{section['name']}.md"
        print(f"{section['name']}: {'replaced' if result.exists() else 'kept, as there is no new run'}")
        return section["start"] + result.read_text("utf-8") + section["end"] if result.exists() else section[0]

    return _SECTION.sub(fill, page)


def draw_chart(records: list[dict]) -> Figure:
    """Each row's two costs as dots on a logarithmic axis, so that the gap between them is the ratio."""
    chart = Figure(figsize=(9, 0.5 * len(records) + 1.2), layout="constrained")
    axes = chart.subplots()
    places = range(len(records))
    ours, peers = ([record[side]["mean"] for record in records] for side in ("ours", "other"))
    axes.hlines(places, ours, peers, color="#bbbbbb", zorder=1)
    axes.scatter(ours, places, s=60, color=_OURS, label="radixlib")
    axes.scatter(peers, places, s=50, color=_PEER, label="peer", marker="s")
    for place, record, cost, peer_cost in zip(places, records, ours, peers, strict=True):
        middle = ((cost * peer_cost) ** 0.5, place)
        ratio = f"{figure(record['score'])}x"
        axes.annotate(ratio, middle, (0, 6), textcoords="offset points", ha="center", color=_INK, weight="bold")
    labels = [f"{record['label']}\nagainst {record['against']}".replace("`", "") for record in records]
    axes.set_yticks(places, labels, fontsize=9)
    axes.set(xscale="log", xlabel="Mean time per request or call, µs (log scale)", ylim=(len(records) - 0.5, -0.8))
    axes.xaxis.set_major_formatter("{x:,g}")
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.grid(axis="x", color="#eeeeee")
    axes.set_axisbelow(True)
    chart.legend(loc="outside upper right", ncols=2, frameon=False)
    return chart


def chart_records() -> list[dict]:
    records = []
    for table, names in CHART_ROWS.items():
        by_name = {record["name"]: record for record in json.loads((RESULTS / f"{table}.json").read_text("utf-8"))}
        records += [by_name[name] for name in names]
    return records


def main() -> None:
    if not RESULTS.is_dir():
        sys.exit(f"There are no results in {RESULTS}: run `make bench-peers` first.")
    for page in DOCS.glob("*.md"):
        page.write_text(fill_tables(page.read_text("utf-8")), "utf-8")
    if all((RESULTS / f"{table}.json").exists() for table in CHART_ROWS):
        # A fixed salt and no date, so that the file changes only when a figure does.
        with rc_context({"svg.hashsalt": "radixlib"}):
            draw_chart(chart_records()).savefig(CHART, metadata={"Date": None})


if __name__ == "__main__":
    main()
