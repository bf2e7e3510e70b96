"""Charts of results. matplotlib is imported only when one is asked for."""

import importlib.util
import io
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from radixlib._units import decimals_for
from radixlib.replay._common.runs import is_optimal
from radixlib.replay._labels import count_workers, plan_labels, printable, varying_settings
from radixlib.replay._output import check_output_path, write_whole
from radixlib.replay.measures import SimulationResult
from radixlib.replay.planner import Plan
from radixlib.replay.sizing import CurvePoint

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_STYLE: dict[Any, Any] = {
    "axes.axisbelow": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "figure.constrained_layout.use": True,
    "grid.color": "0.9",
    "legend.frameon": False,
    "savefig.dpi": 130,
    "svg.fonttype": "none",
    "svg.hashsalt": "radixlib",  # the same results give the same file
    "text.parse_math": False,  # a dollar sign in a file's name is not mathematics
    "text.usetex": False,
}
# matplotlib falls back on these, where they are installed, for a title in a script that its own font lacks.
_WIDE_FONTS = {"Noto Sans CJK JP", "WenQuanYi Micro Hei", "Droid Sans Fallback", "Microsoft YaHei", "Arial Unicode MS"}
_MARKERS = "os^DvP"


def check_plot_path(path: str | os.PathLike[str]) -> None:
    """Raises now what `plot` would raise only after the replay."""
    if Path(path).suffix.lower() not in (".png", ".svg"):
        raise ValueError(f"a plot's file must end in .png or .svg, not {os.fspath(path)!r}")
    check_output_path(path, "the plot")
    if importlib.util.find_spec("matplotlib") is None:
        raise ImportError("plots need matplotlib; in the radixlib checkout, run: pip install '.[plot]'")


def plot(
    results: Sequence[CurvePoint] | Sequence[SimulationResult] | Sequence[Plan],
    path: str | os.PathLike[str],
    *,
    title: str = "",
) -> None:
    """Draw the results of `curve`, `simulate` or `plan` into a PNG or SVG file. Needs the `plot` extra."""
    check_plot_path(path)
    points = [result for result in results if isinstance(result, CurvePoint)]
    simulations = [result for result in results if isinstance(result, SimulationResult)]
    plans = [result for result in results if isinstance(result, Plan)]
    if not results:
        raise ValueError("results is empty, so there is nothing to plot")
    if len(results) not in (len(points), len(simulations), len(plans)):
        raise TypeError("results must all come from curve(), all from simulate(), or all from plan()")

    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.font_manager import get_font_names

    picture, kind = io.BytesIO(), Path(path).suffix[1:].lower()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        if kind == "svg":  # its text is drawn with its viewer's fonts
            warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure = Figure()
        if points:
            _draw_curves(figure, points)
        elif plans:
            _draw_plans(figure, plans)
        else:
            _draw_simulations(figure, simulations)
        names = dict.fromkeys(result.hardware for result in [*simulations, *(plan.best for plan in plans)])
        if lines := list(filter(None, [title, " and ".join(names)])):
            fonts = [*matplotlib.rcParams["font.family"], *sorted(_WIDE_FONTS.intersection(get_font_names()))]
            figure.suptitle("\n".join(map(printable, lines)), family=fonts)
        figure.savefig(picture, format=kind, metadata={"Date": None})
    write_whole(path, picture.getvalue())


def _draw_curves(figure: "Figure", points: list[CurvePoint]) -> None:
    from matplotlib.ticker import EngFormatter, LogLocator

    figure.set_size_inches(8, 4.5)
    axes = figure.subplots()
    curves: dict[str, list[tuple[int, float]]] = {}
    for point in points:
        if point.capacity is not None:
            curves.setdefault(point.eviction, []).append((point.capacity, 100 * point.hit_rate))
    for number, (eviction, pairs) in enumerate(curves.items()):
        style: dict[str, Any] = {"color": "0.25", "linestyle": "--"} if is_optimal(eviction) else {}
        marker = _MARKERS[number % len(_MARKERS)]
        axes.plot(*zip(*sorted(pairs), strict=True), marker=marker, markersize=5, label=printable(eviction), **style)
    for ceiling in {100 * point.hit_rate for point in points if point.capacity is None}:
        axes.axhline(ceiling, color="0.5", linestyle=":", label=f"unlimited: {ceiling:.1f}%")
    axes.set(xscale="log", xlabel="Capacity of one pooled cache (tokens)", ylabel="Hit rate (% of all prompt tokens)")
    axes.set_ylim(0, max(1, 108 * max(point.hit_rate for point in points)))
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.minorticks_off()
    axes.grid()
    figure.legend(loc="outside right center")


def _draw_plans(figure: "Figure", plans: list[Plan]) -> None:
    """A line for each plan, through the best fleet that it tried of each size. Its answer is ringed and named."""
    from matplotlib.ticker import MaxNLocator

    figure.set_size_inches(8, 4.5)
    axes = figure.subplots()
    for number, (label, plan) in enumerate(zip(plan_labels(plans), plans, strict=True)):
        shares: dict[int, float] = {}
        for result in plan.tried:
            size = result.workers + result.decode_workers
            shares[size] = max(shares.get(size, 0), 100 * (result.within_target or 0))
        answer = "no fleet" if plan.reason else count_workers(plan.best) + f", {plan.spare} spare" * bool(plan.spare)
        style: dict[str, Any] = {
            "color": f"C{number % 10}",
            "marker": _MARKERS[number % len(_MARKERS)],
            "markersize": 5,
        }
        axes.plot(*zip(*sorted(shares.items()), strict=True), label=f"{printable(label)}: {answer}", **style)
        if plan.reason is None:
            axes.plot(plan.size, shares[plan.size], "o", color=style["color"], markersize=12, fillstyle="none")
    for share in {100 * plan.share for plan in plans}:
        axes.axhline(share, color="0.5", linestyle=":", label=f"goal: {share:g}%")
    is_split = any(result.decode_workers for plan in plans for result in plan.tried)
    axes.set(xlabel="Workers, prefill and decode together" if is_split else "Workers", ylim=(0, 103))
    axes.set_ylabel("Requests within the target (%)")
    axes.set_title(f"Target: {plans[0].target}", fontsize="medium")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.grid()
    axes.legend(loc="best")


def _draw_simulations(figure: "Figure", results: list[SimulationResult]) -> None:
    """A bar for each result in each of three panels. Results that differ only in their policy stand together."""
    settings = varying_settings(results)
    groups: dict[str, list[SimulationResult]] = {}
    for result in results:
        groups.setdefault(", ".join(f"{name} {show(result)}" for name, show in settings), []).append(result)
    policies = list(dict.fromkeys(result.policy for result in results))
    labels: list[str] = []
    bars: dict[int, SimulationResult] = {}
    for group, members in groups.items():
        labels += [group] if group else []
        for result in members:
            bars[len(labels)] = result
            labels.append(result.policy + (f" ({result.rejected:,} rejected)" if result.rejected else ""))

    figure.set_size_inches(10 + bool(settings), min(1.3 + 0.33 * len(labels), 100))
    panels = figure.subplots(1, 3, sharey=True)
    colours = [f"C{policies.index(result.policy) % 10}" for result in bars.values()]
    seconds = f"{{:,.{decimals_for(result.ttft_mean for result in results)}f}}"
    measures = (
        ("Cache hit rate (%)", "{:.1f}", [100 * result.hit_rate for result in bars.values()]),
        ("Mean time to first token (s)", seconds, [result.ttft_mean for result in bars.values()]),
        ("p99 time to first token (s)", seconds, [result.ttft_p99 for result in bars.values()]),
    )
    for axes, (heading, form, values) in zip(panels, measures, strict=True):
        axes.bar_label(axes.barh(list(bars), values, color=colours), fmt=form, padding=3, fontsize="small")
        axes.set(xlabel=heading, xlim=(0, 1.2 * max(values) or 1))
        axes.grid(axis="x")
        axes.tick_params(axis="y", length=0)
    panels[0].set_yticks(range(len(labels)), map(printable, labels))
    panels[0].set_ylim(len(labels) - 0.4, -0.6)
    for row, label in enumerate(panels[0].get_yticklabels()):
        label.set_fontweight("normal" if row in bars else "bold")
