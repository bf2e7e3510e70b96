"""The router: everything but the request path, which is compiled."""

import random
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

from radixlib._core.arguments import check_int
from radixlib._core.event_types import KVEvent
from radixlib._types import Namespace, Role, Tokens
from radixlib.routing._fleet import census, membership
from radixlib.routing._fleet.dispatch import Dispatcher
from radixlib.routing._fleet.fleet import Fleet
from radixlib.routing._fleet.worker import Worker
from radixlib.routing._launch.flags import config_of_flags
from radixlib.routing._replicas.replica import SNAPSHOT_BYTES, Replica
from radixlib.routing.breaker import CircuitBreaker
from radixlib.routing.config import ConfigSource, located, read_config
from radixlib.routing.policy import RoutingPolicySpec
from radixlib.routing.registry import PolicyRegistry
from radixlib.routing.results import Candidate, RouterStats, WorkerStats

DEFAULT_BREAKER = CircuitBreaker()


class Router(Dispatcher):
    """Chooses a worker for each request, and keeps count of what each worker has been sent.

    `policy` defaults to `least_delay`, and `prefill_policy` and `decode_policy` to `policy`. With the same `seed`
    and the same times from `clock` (in seconds), the same calls give the same choices. Text counts as one token for
    every `chars_per_token` characters, until the engines' counts show better. A load report
    is used for `report_ttl` seconds. A `circuit_breaker` of None
    never takes a failing worker out. A block of which a vLLM worker announces a second copy takes two removals;
    `count_event_copies=True` takes every repeat for a copy, and False none. Loading an adapter is taken to cost
    `adapter_load_time` seconds. A `replica` name makes it record its routes for `take_updates`.
    """

    def __init__(
        self,
        policy: RoutingPolicySpec | None = None,
        prefill_policy: RoutingPolicySpec | None = None,
        decode_policy: RoutingPolicySpec | None = None,
        seed: int | None = None,
        clock: Callable[[], float] = time.monotonic,
        *,
        chars_per_token: float = 4,
        report_ttl: float = 30,
        circuit_breaker: CircuitBreaker | None = DEFAULT_BREAKER,
        count_event_copies: bool | None = None,
        adapter_load_time: float = 0.5,
        replica: str | None = None,
    ) -> None:
        if not callable(clock):
            raise TypeError(f"clock must be a function that returns seconds, not {clock!r}")
        if circuit_breaker is not None and not isinstance(circuit_breaker, CircuitBreaker):
            raise TypeError(f"circuit_breaker must be a CircuitBreaker or None, not {circuit_breaker!r}")
        policies = PolicyRegistry(policy, prefill=prefill_policy, decode=decode_policy)
        super().__init__(
            Fleet(
                policies,
                clock,
                random.Random(None if seed is None else check_int(seed, "seed", -(2**63))).getrandbits(64),
                is_seeded=seed is not None,
                chars_per_token=chars_per_token,
                report_ttl=report_ttl,
                breaker=circuit_breaker,
                count_event_copies=count_event_copies,
                adapter_load_time=adapter_load_time,
            )
        )
        self._replica = Replica(self._fleet, replica)
        self._policies = policies

    def __repr__(self) -> str:
        if not hasattr(self, "_policies"):
            return f"<{type(self).__name__}, not initialised>"
        counts = self._fleet.summary()
        return f"<{type(self).__name__} policy={self._policies.default_policy.name!r} {counts}>"

    @classmethod
    def from_config(
        cls,
        source: ConfigSource,
        *,
        seed: int | None = None,
        clock: Callable[[], float] = time.monotonic,
        replica: str | None = None,
    ) -> Self:
        """A router with the policies and workers of a TOML or JSON file, or a mapping. `seed` overrides the file's."""
        config = read_config(source)
        with located(config.origin):
            given = {name: value for name, value in (("seed", seed), ("replica", replica)) if value is not None}
            router = cls(clock=clock, **{**config.options, **given})
        for (model, role), policy in config.policies.items():
            router.policies._set(model, role, policy)
        for position, worker in enumerate(config.workers):
            with located(config.origin, f"workers[{position}]"):
                router.add_worker(**worker)
        return router

    @classmethod
    def from_args(
        cls,
        args: Sequence[str] | str,
        *,
        seed: int | None = None,
        clock: Callable[[], float] = time.monotonic,
        replica: str | None = None,
    ) -> Self:
        """A router from the launch flags of SGLang's gateway. Those that do not apply give one warning."""
        return cls.from_config(config_of_flags(args), seed=seed, clock=clock, replica=replica)

    @property
    def policies(self) -> PolicyRegistry:
        """The policy templates. A policy that is replaced there serves the next request."""
        return self._policies

    @property
    def chars_per_token(self) -> float:
        """How many characters of a text prompt count as one token at first, and always in a block."""
        return self._fleet.chars_per_token

    @property
    def workers(self) -> tuple[Worker, ...]:
        """All workers, in the order in which their URLs were first added."""
        return self._fleet.list_workers()

    def worker(self, url: str | Worker) -> Worker:
        """The worker at `url`. Wherever a URL is taken, so is a `Worker`, and an unknown one is a `ValueError`."""
        return self._fleet.worker(url)

    def add_worker(
        self,
        url: str | Worker,
        role: Role = "regular",
        model: str | None = None,
        capacity: int | None = None,
        bootstrap_port: int | None = None,
        metadata: Mapping[str, Any] | None = None,
        max_load: int | None = None,
    ) -> Worker:
        """Add a worker, in place of any that has the same `url`. `capacity` is its KV cache in tokens.

        Workers without a `model` serve every model that has none of its own. At `max_load` open routes, a worker
        is not eligible.
        """
        return membership.add_worker(self._fleet, url, role, model, capacity, bootstrap_port, metadata, max_load)

    def remove_worker(self, url: str | Worker) -> Worker:
        """Send it nothing more, and forget what it holds. It is returned, and has drained when its `load` is 0."""
        return membership.remove_worker(self._fleet, url)

    def set_healthy(self, url: str | Worker, healthy: bool) -> None:
        """Take a worker out of the choice, or put it back. What it holds is remembered."""
        self._fleet.set_healthy(url, healthy)

    def set_capacity(self, url: str | Worker, capacity: int | None) -> None:
        """Change a worker's `capacity`. What it holds is remembered, as far as it fits."""
        self._fleet.set_capacity(url, capacity)

    def set_max_load(self, url: str | Worker, max_load: int | None) -> None:
        """Change a worker's `max_load`. Its open routes go on."""
        self._fleet.set_max_load(url, max_load)

    def set_adapters(self, url: str | Worker, names: Iterable[str]) -> None:
        """Say which adapters a worker has loaded. Until the next call, it is also taken to have those it is sent."""
        self._fleet.set_adapters(url, names)

    def reset_worker(self, url: str | Worker) -> None:
        """Say that a worker's engine has restarted.

        Its prefixes, adapters, reports and speed are forgotten, its circuit closes, and it is no longer passed over.
        Its health, limits, totals and open routes stay.
        """
        self._fleet.reset_worker(url)

    def report_load(self, url: str | Worker, tokens: float | None = None, kv_usage: float | None = None) -> None:
        """Pass on a worker's own figures: the `tokens` that wait for prefill, and the used share of its KV cache."""
        self._fleet.report_load(url, tokens, kv_usage)

    def apply_events(self, url: str | Worker, events: Iterable[KVEvent]) -> None:
        """Pass on a worker's KV events. From then on, its matches for tokens and tagged texts follow what it holds."""
        self._fleet.apply_events(url, events)

    @property
    def replica(self) -> str | None:
        """Its name as a replica, or None if it records nothing."""
        return self._replica.name

    def take_updates(self) -> bytes:
        """What its own routes have done since the last call, for the other replicas. Empty if there is nothing to tell.

        Call it every few milliseconds, or at least every second: peers drop the load of a replica that goes silent.
        """
        return self._replica.take_updates()

    def apply_updates(self, updates: bytes) -> None:
        """Take in other replicas' updates or snapshots, alone or joined. Damaged ones raise `UpdateError`.

        They may be lost, repeated, late or out of order. Its own updates and unknown workers are ignored.
        """
        self._replica.apply_updates(updates)

    def snapshot(self, max_bytes: int = SNAPSHOT_BYTES) -> bytes:
        """For `apply_updates`: the prompts, sticky keys and remembered names that it knows of, without any load.

        The least recently used are left out to stay within `max_bytes`.
        """
        return self._replica.snapshot(max_bytes)

    def remember(self, name: str, url: str | Worker) -> None:
        """Note that one worker alone has `name`, such as a stored response's id. Replicas share the latest 250,000.

        A worker that has been removed meanwhile is no error, and nothing is noted.
        """
        self._replica.remember(name, url)

    def recall(self, name: str) -> str | None:
        """The URL that `remember` noted for `name`. None if there is none, or that worker has been removed."""
        return self._replica.recall(name)

    def explain(
        self,
        prompt: str | Tokens,
        model: str | None = None,
        namespace: Namespace = None,
        routing_key: str | None = None,
        exclude: Iterable[str | Worker] = (),
        adapter: str | None = None,
    ) -> list[Candidate]:
        """The workers that `route` would choose among, best first, prefill before decode. Changes nothing."""
        return [Candidate(*row) for row in self._explain(prompt, model, namespace, routing_key, exclude, adapter)]

    def stats(self) -> RouterStats:
        """Counts of workers, load and traffic."""
        return RouterStats(**census.stats(self._fleet))

    def worker_stats(self) -> list[WorkerStats]:
        """The state and totals of each worker at one instant: those in `workers`, then those that are draining."""
        return [WorkerStats(**row) for row in census.worker_stats(self._fleet)]

    def now(self) -> float:
        """The router's time in seconds: that of its `clock`, except that it never steps back."""
        return self._fleet.time()

    def check(self) -> None:
        """Recompute every counter and invariant, and raise `RadixError` on a mismatch."""
        census.check(self._fleet)
