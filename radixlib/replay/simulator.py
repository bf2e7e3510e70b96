"""An event-driven fleet of simulated engines behind the real `Router`."""

import os
from functools import partial

import numpy as np

from radixlib import ConfigError, EvictionSpec, Route, RoutingPolicySpec
from radixlib import events as kv_events
from radixlib._core.arguments import check_flag, check_int, check_number
from radixlib.replay._common.runs import Progress, check_capacity, is_optimal, label_of, warmup_requests
from radixlib.replay._simulation.arrivals import Arrivals
from radixlib.replay._simulation.engine import ENGINES, Engine, RoutedJob
from radixlib.replay._simulation.fleet import Config, Fleet, build_fleet
from radixlib.replay._simulation.hybrid_memory import memory_for
from radixlib.replay._simulation.memory import Memory
from radixlib.replay._simulation.proxies import MAX_ROUTERS, Proxies, Proxy
from radixlib.replay._simulation.timeline import Timeline
from radixlib.replay.hardware import Hardware, as_hardware
from radixlib.replay.measures import Log, SimulationResult
from radixlib.replay.target import Target
from radixlib.replay.trace import Trace, check_trace


def simulate(
    trace: Trace,
    *,
    policy: RoutingPolicySpec | None = None,
    workers: int | None = None,
    decode_workers: int | None = None,
    capacity: int | None = None,
    eviction: EvictionSpec = "lru",
    config: Config | None = None,
    hardware: Hardware | str | os.PathLike[str] | None = None,
    speedup: float = 1,
    warmup: int | float = 0,
    seed: int = 0,
    progress: Progress | None = None,
    closed_loop: bool = False,
    host_capacity: int = 0,
    events: bool = False,
    queue: bool = False,
    routers: int = 1,
    target: Target | None = None,
    order: str = "fcfs",
    streamed: float = 1,
) -> SimulationResult:
    """Serve `trace` with `workers` (default 8) workers of `capacity` (default: the hardware's) tokens each.

    With `decode_workers`, the pools are split and `workers` only prefill. `config` is what `Router.from_config`
    takes; `policy`, `workers`, `decode_workers` and `capacity` each override just their own part of it. `hardware` may
    be what `Hardware.load` takes, and defaults to the preset `llama-70b-h100x4`.

    Requests arrive `speedup` times as fast as in the trace; with `closed_loop`, a turn
    arrives its think time after the answer before it. Each worker that prefills has a host tier of `host_capacity`
    tokens. With `events`, the router gets text and follows KV events; with `queue`, requests wait in a `RouteQueue`.
    `routers` replicas share the requests, and tell each other of them. `target` is for the result's `within_target`.
    `order` is the engines' order of work: `"fcfs"`, or `"least_work"` as in a `WorkQueue`. `streamed` is the share
    of the answers that are streamed; the router hears of the others only when they end.
    `warmup` and `progress` are as for `curve`. The same arguments give the same result.
    """
    check_trace(trace)
    speedup = check_number(speedup, "speedup", 1e-3, 1e9)
    warmup = warmup_requests(trace, warmup)
    if is_optimal(eviction):
        raise ConfigError("`optimal` eviction must know all of a cache's requests beforehand, so only `curve` has it")
    if not isinstance(target, Target | None):
        raise TypeError(f"target must be a Target, not {target!r}")
    if not isinstance(order, str) or order not in ENGINES:
        raise ConfigError(f"unknown order {order!r}; it must be {' or '.join(ENGINES)}")
    if host_capacity := check_int(host_capacity, "host_capacity", 0):
        check_capacity(trace, host_capacity, "host capacity")
    routers = check_int(routers, "routers", 1, MAX_ROUTERS)
    fleet = build_fleet(
        policy=policy,
        workers=workers,
        decode_workers=decode_workers,
        capacity=None if capacity is None else check_capacity(trace, capacity),
        config=config,
        hardware=as_hardware(hardware),
    )
    simulation = _Simulation(
        trace,
        fleet,
        eviction=eviction,
        order=order,
        streamed=check_number(streamed, "streamed", 0, 1),
        host_capacity=host_capacity,
        events=check_flag(events, "events"),
        queue=check_flag(queue, "queue"),
        routers=routers,
        speedup=speedup,
        closed_loop=check_flag(closed_loop, "closed_loop"),
        seed=check_int(seed, "seed"),
        progress=progress,
    )
    log = simulation.run()
    prefillers = [member.hardware for member in fleet.prefill]
    return SimulationResult(
        policy=simulation.policy,
        eviction=label_of(eviction),
        workers=len(prefillers),
        decode_workers=len(fleet.decode),
        capacity=sum(worker.capacity for worker in prefillers) // len(prefillers),
        host_capacity=host_capacity,
        routers=routers,
        speedup=speedup,
        order=order,
        hardware=fleet.hardware_label(),
        **log.figures(prefillers, warmup, target),
    )


class _Simulation:
    """Connects the arrivals to the proxies, and those to the engines."""

    def __init__(
        self,
        trace: Trace,
        fleet: Fleet,
        *,
        eviction: EvictionSpec,
        order: str,
        streamed: float,
        host_capacity: int,
        events: bool,
        queue: bool,
        routers: int,
        speedup: float,
        closed_loop: bool,
        seed: int,
        progress: Progress | None,
    ) -> None:
        self._trace = trace
        self._log = Log(trace)
        self._timeline = timeline = Timeline()
        self._arrivals = Arrivals(
            trace, timeline, self._arrive, speedup=speedup, closed_loop=closed_loop, progress=progress
        )
        replicas = fleet.new_routers(routers, seed, timeline.clock, remembered=host_capacity)
        self.policy = fleet.policy_label(replicas[0])
        is_streamed = (np.random.default_rng(seed).random(len(trace)) < streamed).tolist()
        new_proxy = partial(
            Proxy,
            model=fleet.model,
            queue=queue,
            follows_events=events,
            is_streamed=is_streamed,
            send=self._send,
            refuse=self._arrivals.answered,
        )
        self._proxies = Proxies([new_proxy(trace, timeline, router) for router in replicas], seed)

        # More room than all requests together could take changes nothing, and could pass the limit on slots.
        most_blocks = len(trace._ids) + int((trace.output_lengths // trace.block_size + 1).sum())
        self._memories: list[Memory] = []
        self._engines: dict[str, Engine] = {}
        for number, (url, hardware, *_) in enumerate(fleet.prefill + fleet.decode):
            prefills = number < len(fleet.prefill)
            memory = memory_for(hardware)(
                trace,
                hardware,
                host_capacity=host_capacity if prefills else 0,
                most_blocks=most_blocks,
                eviction=eviction,
                events=events and prefills,
            )
            publish = partial(self._proxies.apply_events, url) if events and prefills else None
            if publish is not None:
                publish([kv_events.EventsMissed()])  # as a subscription begins
            self._memories.append(memory)
            self._engines[url] = ENGINES[order](
                timeline, self._log, hardware, memory, number=number, on_answer=self._arrivals.answered, publish=publish
            )

    def run(self) -> Log:
        try:
            self._arrivals.run()
        finally:
            for memory in self._memories:
                memory.release_all()
        return self._log

    def _arrive(self, index: int) -> None:
        self._log.arrivals[index] = self._timeline.now
        self._proxies.receive(index)

    def _send(self, index: int, route: Route, proxy: Proxy) -> None:
        trace = self._trace
        prefiller, decoder = self._engines[route.worker.url], self._engines[route.decode_worker.url]
        lengths = trace.input_lengths.item(index), trace.output_lengths.item(index)
        job = RoutedJob(index, trace._key(index), *lengths, route, proxy, prefiller, decoder)
        job.tag = route.session_id
        if prefiller.can_hold(job) and (decoder is prefiller or decoder.can_hold(job)):
            prefiller.receive(job)
        else:
            proxy.release(index, route, None)
            self._arrivals.answered(index)
