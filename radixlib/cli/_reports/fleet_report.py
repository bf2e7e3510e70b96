"""Simulations and plans as text for a person."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from radixlib._units import decimals_for, format_count, format_share
from radixlib.cli._reports.report import about_trace, table
from radixlib.replay._labels import (
    WORKERS,
    Setting,
    count_workers,
    plan_labels,
    printable,
    show_workers,
    varying_settings,
)
from radixlib.replay._reading.request_logs import DEFAULT_OUTPUT_LENGTH
from radixlib.replay._simulation.fleet import Config, listed_hardware
from radixlib.replay.hardware import Hardware
from radixlib.replay.measures import SimulationResult
from radixlib.replay.planner import Plan
from radixlib.replay.target import Target
from radixlib.replay.trace import Trace

_SHORT_OF_MEMORY = 0.01


class Conditions(NamedTuple):
    """The arguments of `simulate` that all results of a report have in common, and do not tell themselves."""

    hardware: Hardware
    config: Config | None
    target: Target | None
    closed_loop: bool
    events: bool
    queue: bool
    streamed: float
    assumes_hardware: bool

    @classmethod
    def of(cls, arguments: Mapping[str, Any], *, assumes_hardware: bool) -> Self:
        given = {**arguments, "assumes_hardware": assumes_hardware}
        return cls(*(given[name] for name in cls._fields))


def simulation_text(trace: Trace, results: Sequence[SimulationResult], conditions: Conditions) -> str:
    settings = varying_settings(results)
    columns = [
        *settings,
        *_target_columns(conditions),
        *_time_columns(results, median=True),
        *[Setting("mean\nsession", lambda result: f"{result.session_mean:,.1f} s")] * conditions.closed_loop,
        Setting("output\ntokens/s", lambda result: f"{result.output_tokens_per_second:,.0f}"),
        Setting("prefill\nload", lambda result: f"{result.prefill_load:.0%}"),
        Setting("busiest\nworker", lambda result: f"{result.imbalance:.2f}x"),
        *[Setting("rejected\nrequests", lambda result: f"{result.rejected:,}")] * any(r.rejected for r in results),
    ]
    return "\n".join(
        [
            *_preamble(trace, results, settings, conditions),
            "",
            *_result_table(results, columns),
            "",
            "cache hit rate   prompt tokens found in a worker's cache, over all prompt tokens (higher is better)",
            "TTFT             time to first token: how long a user waits for the answer to start (lower is better)",
            *["mean session     from a conversation's first request to the end of its last answer"]
            * conditions.closed_loop,
            "prefill load     share of the fleet's time that computing uncached prompt tokens needs",
            "busiest worker   how much of that work the busiest worker did, against the average (1.00x is even)",
            *_remarks(results, varied=bool(settings)),
        ]
    )


def trial_line(result: SimulationResult) -> str:
    """Progress of a plan."""
    share, behind = format_share(result.within_target or 0), "" if result.keeps_up else ", but it falls behind"
    return f"{printable(result.policy)}, {count_workers(result)}: {share} within the target{behind}"


def plan_text(trace: Trace, plans: Sequence[Plan], conditions: Conditions, *, limited: bool) -> str:
    """`limited` says that the plans could choose only from given sizes."""
    results = [plan.best for plan in plans]
    settings = [setting for setting in varying_settings(results) if setting is not WORKERS]
    lines = _preamble(trace, results, [WORKERS, *settings], conditions)
    lines[-1] += f", for {100 * plans[0].share:g}% of the requests"
    labelled = list(zip(plan_labels(plans), plans, strict=True))
    met = [(label, plan) for label, plan in labelled if plan.reason is None]
    if met:
        results = [plan.best for _, plan in met]
        gpus = {plan.best: plan.gpus for _, plan in met}
        columns = [
            *settings,
            Setting("prefill+\ndecode", show_workers) if any(r.decode_workers for r in results) else WORKERS,
            *[Setting("GPUs", lambda result: str(gpus[result]))] * all(gpus.values()),
            *_target_columns(conditions),
            *_time_columns(results, median=False),
        ]
        lines += ["", *_result_table(results, columns)]
    lines.append("")
    for reason in dict.fromkeys(plan.reason for plan in plans if plan.reason):
        labels = [label for label, plan in labelled if plan.reason == reason]
        under = "" if len(labels) == len(plans) else f" under {printable(' or '.join(labels))}"
        lines.append(f"No fleet meets the target{under}: {reason}.")
    if met:
        label, plan = min(met, key=lambda pair: (pair[1].gpus or 0, pair[1].size, -(pair[1].best.within_target or 0)))
        gpu_count = f" ({plan.gpus:,} GPU{'s' * (plan.gpus != 1)})" if plan.gpus else ""
        lines.append(
            f"{'Of the sizes given, you' if limited else 'You'} need "
            f"{count_workers(plan.best)}{gpu_count} under {printable(label)}: "
            f"{format_share(plan.best.within_target or 0)} of the requests then meet the target."
        )
        if plan.spare and plan.without_spares is not None:
            share = format_share(plan.without_spares.within_target or 0)
            lines.append(
                f"With {plan.spare:,} down{' in each pool' * bool(plan.best.decode_workers)}, {share} still do."
            )
    return "\n".join(lines)


def _target_columns(conditions: Conditions) -> list[Setting]:
    return [Setting("within\ntarget", lambda result: format_share(result.within_target or 0))] * bool(conditions.target)


def _time_columns(results: Sequence[SimulationResult], *, median: bool) -> list[Setting]:
    seconds = f"{{:,.{decimals_for(result.ttft_mean for result in results)}f}} s".format
    return [
        Setting("cache\nhit rate", lambda result: f"{result.hit_rate:.1%}"),
        Setting("TTFT\nmean", lambda result: seconds(result.ttft_mean)),
        *[Setting("TTFT\nmedian", lambda result: seconds(result.ttft_p50))] * median,
        Setting("TTFT\np99", lambda result: seconds(result.ttft_p99)),
        Setting("time per\nout token", lambda result: f"{result.tpot_mean * 1000:,.1f} ms"),
    ]


def _result_table(results: Sequence[SimulationResult], columns: Sequence[Setting]) -> list[str]:
    rows = [[result.policy, *(column.show(result) for column in columns)] for result in results]
    return table(["policy", *(column.heading for column in columns)], rows)


def _preamble(
    trace: Trace, results: Sequence[SimulationResult], varying: Sequence[Setting], conditions: Conditions
) -> list[str]:
    first = results[0]
    fleet = {
        "workers": count_workers(first),
        "capacity": f"{format_count(first.capacity)} tokens of KV cache per worker",
        "host tier": f"{format_count(first.host_capacity)} in its host tier" if first.host_capacity else "",
        "eviction": f"{printable(first.eviction)} eviction",
        "order": "least work first" if first.order == "least_work" else "",
        "routers": f"{first.routers} routers" if first.routers > 1 else "",
        "speedup": f"arrivals {first.speedup:g} times as fast as in the trace" if first.speedup != 1 else "",
        "events": "KV events" if conditions.events else "",
        "queue": "a router queue" if conditions.queue else "",
    }
    fixed = [text for name, text in fleet.items() if text and name not in dict(varying)]
    return [
        *about_trace(trace, first.requests),
        *_about_answers(trace),
        *["         each turn waits for the answer before it"] * conditions.closed_loop,
        *[f"         {format_share(conditions.streamed)} of the answers are streamed"] * (conditions.streamed < 1),
        f"Fleet    {', '.join(fixed) or 'as in each row'}",
        *_about_speeds(conditions, split=any(result.decode_workers for result in results)),
        *[f"Target   {conditions.target}"] * bool(conditions.target),
    ]


def _about_answers(trace: Trace) -> list[str]:
    """A generous `max_tokens` can fill a simulated fleet with answers that were never that long."""
    if not trace._guessed_answers:
        return []
    return [
        f"         mean answer {trace.output_lengths.mean():,.0f} tokens: where the log has no usage, "
        f"an answer counts as its text, its max_tokens, or else {DEFAULT_OUTPUT_LENGTH}"
    ]


def _about_speeds(conditions: Conditions, *, split: bool) -> list[str]:
    """A line for each kind of worker."""
    listed = listed_hardware(conditions.config, conditions.hardware) or [conditions.hardware]
    kinds = dict.fromkeys(_speeds_of(hardware, split=split) for hardware in listed)
    assumed = [f"{conditions.hardware.name} is assumed; --hardware names yours"] * conditions.assumes_hardware
    return [f"{'' if number else 'Speeds':9}{line}" for number, line in enumerate([*kinds, *assumed])]


def _speeds_of(hardware: Hardware, *, split: bool) -> str:
    speeds = [f"prefill {hardware.prefill_rate:,.10g} tokens/s per worker"]
    if hardware.attention_length < math.inf:
        speeds[0] += f", half that at {format_count(hardware.attention_length)}"
    if hardware.decode_rate == math.inf:
        speeds.append("no decoding")
    else:
        speeds.append(f"decode {hardware.decode_rate:,.10g} tokens/s per request, slower in a batch")
    if hardware.window is not None:
        speeds.append(f"windows of {hardware.window:,} tokens")
    if hardware.state_capacity is not None:
        speeds.append("recurrent state")
    if hardware.fit_error is not None:
        speeds.append(f"fitted to within {hardware.fit_error:.0%}")
    if split:
        speeds.append(f"KV transfer {hardware.transfer_rate:,.10g} tokens/s")
    return f"{printable(hardware.name or 'as given, and otherwise round figures')}: {'; '.join(speeds)}"


def _remarks(results: Sequence[SimulationResult], *, varied: bool) -> list[str]:
    remarks = []
    best = min(results, key=lambda result: result.ttft_mean)
    worst = max(results, key=lambda result: result.ttft_mean)
    if not varied and best.ttft_mean > 0 and (ratio := worst.ttft_mean / best.ttft_mean) >= 1.05:
        remarks.append(
            f"On average, users wait {ratio:.1f} times as long under {printable(worst.policy)} "
            f"as under {printable(best.policy)}."
        )
    if behind := sum(not result.keeps_up for result in results):
        where = "" if behind == len(results) else f" in {behind} of these {len(results)} runs"
        remarks.append(f"The fleet falls behind{where}: queues keep growing, so TTFT depends on the trace's length.")
    if (waited := max(result.waited_for_memory / result.requests for result in results)) >= _SHORT_OF_MEMORY:
        remarks.append(f"Up to {waited:.0%} of requests waited for memory, because running requests filled a worker.")
    if rejected := max(result.rejected for result in results):
        remarks.append(
            f"Up to {rejected:,} {'request was' if rejected == 1 else 'requests were'} too long for a worker's "
            "capacity, or found every worker at its max_load. "
            "A rejected request counts as a miss, and is left out of the times."
        )
    return ["", *remarks] if remarks else []
