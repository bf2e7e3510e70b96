"""An event-driven fleet of simulated engines behind the real `Router`."""

import math

import numpy as np
from numpy.typing import NDArray

from radixlib import ConfigError, EvictionSpec, RoutingPolicySpec
from radixlib.replay.checks import check_count, check_real
from radixlib.replay.engine import Engine, Job, Timeline
from radixlib.replay.fleet import Config, Fleet, build_fleet
from radixlib.replay.hardware import Hardware
from radixlib.replay.measures import Log, SimulationResult
from radixlib.replay.runs import (
    Progress,
    check_capacity,
    in_batches,
    is_optimal,
    label_of,
    warmup_requests,
)
from radixlib.replay.trace import Trace, check_trace

_LARGEST_ID = 2**31 - 1


def simulate(
    trace: Trace,
    *,
    policy: RoutingPolicySpec | None = None,
    workers: int | None = None,
    decode_workers: int | None = None,
    capacity: int | None = None,
    eviction: EvictionSpec = "lru",
    config: Config | None = None,
    hardware: Hardware | None = None,
    speedup: float = 1,
    warmup: int | float = 0,
    seed: int = 0,
    progress: Progress | None = None,
) -> SimulationResult:
    """Serve `trace` with `workers` (default 8) workers of `capacity` (default 1,000,000) tokens each.

    With `decode_workers`, the pools are split and `workers` only prefill. `config` is what `Router.from_config`
    takes; `policy`, `workers`, `decode_workers` and `capacity` each override just their own part of it. Requests
    arrive `speedup` times as fast as in the trace. `warmup` and `progress` are as for `curve`. The same arguments give
    the same result.
    """
    check_trace(trace)
    hardware = Hardware() if hardware is None else hardware
    if not isinstance(hardware, Hardware):
        raise TypeError(f"hardware must be a Hardware, not {hardware!r}")
    log = Log(trace, check_real("speedup", speedup, 1e-3, 1e9))
    warmup = warmup_requests(trace, warmup)
    if is_optimal(eviction):
        raise ConfigError("`optimal` eviction must know all of a cache's requests beforehand, so only `curve` has it")
    timeline = Timeline()
    fleet = build_fleet(
        policy=policy,
        workers=workers,
        decode_workers=decode_workers,
        capacity=None if capacity is None else check_capacity(trace, capacity),
        config=config,
        seed=check_count("seed", seed, 0, 2**63 - 1),
        clock=timeline.clock,
    )
    # More room than all requests together could take changes nothing, and could pass the limit on slots.
    most_blocks = len(trace._ids) + int((trace.output_lengths // trace.block_size + 1).sum())
    engines = {
        url: Engine(
            timeline,
            log,
            hardware,
            number=number,
            blocks=min(check_capacity(trace, tokens) // trace.block_size, most_blocks),
            block_size=trace.block_size,
            eviction=eviction,
        )
        for number, (url, tokens) in enumerate((fleet.prefill | fleet.decode).items())
    }

    try:
        for index in in_batches(len(trace), progress):
            timeline.run_until(log.arrivals[index])
            _dispatch(trace, index, fleet, engines)
        timeline.run_until(math.inf)
    finally:
        for engine in engines.values():
            engine.shut_down()

    return log.summarise(
        policy=fleet.policy,
        eviction=label_of(eviction),
        capacities=list(fleet.prefill.values()),
        decode_workers=len(fleet.decode),
        warmup=warmup,
        rate=hardware.prefill_rate,
    )


def _dispatch(trace: Trace, index: int, fleet: Fleet, engines: dict[str, Engine]) -> None:
    key, session = trace._key(index), trace._sessions.item(index)
    prompt = _spell_out(trace, index, key)
    route = fleet.router.route(prompt, model=fleet.model, routing_key=str(session) if session else None)
    prefiller, decoder = engines[route.worker.url], engines[route.decode_worker.url]
    job = Job(index, key, len(prompt), trace.output_lengths.item(index), route, prefiller, decoder)
    if prefiller.can_hold(job) and (decoder is prefiller or decoder.can_hold(job)):
        prefiller.submit(job)
    else:
        route.release()


def _spell_out(trace: Trace, index: int, key: NDArray[np.int32]) -> NDArray[np.int32]:
    """A request's prompt for the router, whose policies and options count real tokens.

    Each block's id is repeated for its whole length, which is a plain memory fill. The partial block gets an id that
    no other request has, so the router sees just the matches that a worker could give.
    """
    blocks = np.empty((len(key), trace.block_size), np.int32)
    blocks[:] = key[:, None]
    blocks[-1] = _LARGEST_ID - index
    return blocks.ravel()[: trace.input_lengths.item(index)]
