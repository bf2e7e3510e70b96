"""The workers of a simulation and their router, from arguments and a configuration."""

import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from radixlib import ConfigError, Role, Router, RoutingPolicySpec, Worker
from radixlib._core.arguments import check_int, check_number
from radixlib.replay._common.runs import label_of
from radixlib.replay.hardware import Hardware, as_hardware, is_preset, scaled, with_capacity

Config: TypeAlias = str | os.PathLike[str] | Mapping[str, Any]

DEFAULT_WORKERS = 8
MAX_WORKERS = 4096


class Member(NamedTuple):
    url: str
    hardware: Hardware
    metadata: Mapping[str, Any] | None = None
    max_load: int | None = None


@dataclass(frozen=True, kw_only=True)
class Fleet:
    config: Config | None
    model: str | None
    policy: RoutingPolicySpec | None
    prefill: list[Member]  # regular workers are here too
    decode: list[Member]

    @property
    def role(self) -> Role:
        """Of the workers that prefill."""
        return "prefill" if self.decode else "regular"

    def new_routers(self, count: int, seed: int, clock: Callable[[], float], *, remembered: int) -> list[Router]:
        """Routers for these workers, which take each that prefills to hold at least `remembered` tokens."""
        new = partial(Router.from_config, {} if self.config is None else self.config, clock=clock)
        if count == 1:
            return [self._enrol(new(seed=seed), remembered)]
        return [self._enrol(new(seed=seed ^ number, replica=str(number)), remembered) for number in range(count)]

    def _enrol(self, router: Router, remembered: int) -> Router:
        for worker in router.workers:
            router.remove_worker(worker.url)
        if self.policy is not None:
            router.policies.set_policy(self.policy, model=self.model)
            router.policies.set_prefill_policy(self.policy, model=self.model)
        for url, hardware, metadata, max_load in self.prefill:
            capacity = max(hardware.capacity, remembered)
            router.add_worker(url, self.role, self.model, capacity, metadata=metadata, max_load=max_load)
        for url, hardware, metadata, max_load in self.decode:
            router.add_worker(url, "decode", self.model, hardware.capacity, metadata=metadata, max_load=max_load)
        return router

    def hardware_label(self) -> str:
        names = (member.hardware.name or "hardware as given" for member in self.prefill + self.decode)
        return " and ".join(dict.fromkeys(names))

    def policy_label(self, router: Router) -> str:
        """The policy of the workers that prefill, as results name it."""
        name = router.policies.get_policy(self.model, self.role).name
        return label_of({**self.policy, "name": name}) if isinstance(self.policy, Mapping) else name


def build_fleet(
    *,
    policy: RoutingPolicySpec | None = None,
    workers: int | None = None,
    decode_workers: int | None = None,
    capacity: int | None = None,
    config: Config | None = None,
    hardware: Hardware,
) -> Fleet:
    listed = _listed(config)
    models = {worker.model for worker in listed} or {None}
    if len(models) > 1:
        names = ", ".join(sorted(map(repr, models)))
        raise ConfigError(f"a simulation serves one model, and the configuration has workers for {names}")

    prefill = [_member(worker, hardware, config) for worker in listed if worker.role != "decode"]
    decode = [_member(worker, hardware, config) for worker in listed if worker.role == "decode"]
    if workers is not None or not listed:
        count = check_int(DEFAULT_WORKERS if workers is None else workers, "workers", 1, MAX_WORKERS)
        prefill = _pool("worker", count, like=prefill or decode or [Member("", hardware)])
    if not prefill:
        raise ConfigError("the configuration has decode workers only; list prefill workers too, or give --workers")
    if decode_workers is not None:
        decode = _pool("decode", check_int(decode_workers, "decode_workers", 0, MAX_WORKERS), like=decode or prefill)
    elif not decode and workers is None and any(worker.role == "prefill" for worker in listed):
        raise ConfigError(
            "the configuration has prefill workers only; list decode workers too, or give --decode-workers"
        )
    if capacity is not None:
        prefill, decode = (_with_capacity(pool, capacity) for pool in (prefill, decode))
    return Fleet(config=config, model=models.pop(), policy=policy, prefill=prefill, decode=decode)


def listed_hardware(config: Config | None, hardware: Hardware) -> list[Hardware]:
    return [_member(worker, hardware, config).hardware for worker in _listed(config)]


def lists_all_hardware(config: Config | None) -> bool:
    listed = _listed(config)
    return bool(listed) and all("simulated_hardware" in worker.metadata for worker in listed)


def lists_split_pools(config: Config | None) -> bool:
    return any(worker.role != "regular" for worker in _listed(config))


def _listed(config: Config | None) -> tuple[Worker, ...]:
    return () if config is None else Router.from_config(config).workers


def _member(worker: Worker, hardware: Hardware, config: Config | None) -> Member:
    own = worker.metadata.get("simulated_hardware", hardware)
    if isinstance(own, str) and not is_preset(own) and isinstance(config, str | os.PathLike):
        own = Path(config).parent / own
    try:
        hardware = as_hardware(own)
        hardware = scaled(
            hardware, check_number(worker.metadata.get("simulated_speed", 1), "simulated_speed", 1e-3, 1e3)
        )
    except (TypeError, ValueError, ConfigError) as error:
        raise ConfigError(f"worker {worker.url!r}: {error}") from error
    hardware = with_capacity(hardware, worker.capacity or hardware.capacity)
    return Member(worker.url, hardware, worker.metadata, worker.max_load)


def _pool(prefix: str, count: int, *, like: Sequence[Member]) -> list[Member]:
    """`count` workers that copy those of the pool `like` in turn, each kind of hardware with its mean capacity."""
    capacities = defaultdict(list)
    for member in like:
        capacities[member.hardware.name].append(member.hardware.capacity)
    means = {name: sum(sizes) // len(sizes) for name, sizes in capacities.items()}
    kinds = [
        Member("", with_capacity(hardware, means[hardware.name]), max_load=max_load)
        for _, hardware, _, max_load in like[:count]
    ]
    return [kinds[number % len(kinds)]._replace(url=f"simulated-{prefix}-{number}") for number in range(count)]


def _with_capacity(pool: Sequence[Member], capacity: int) -> list[Member]:
    resized = {hardware: with_capacity(hardware, capacity) for hardware in {member.hardware for member in pool}}
    return [member._replace(hardware=resized[member.hardware]) for member in pool]
