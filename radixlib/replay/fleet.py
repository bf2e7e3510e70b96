"""The router of a simulation and its workers, from arguments and a configuration."""

import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

from radixlib import ConfigError, Router, RoutingPolicy
from radixlib._types import Role
from radixlib.replay.checks import check_count
from radixlib.replay.runs import label_of

RoutingSpec: TypeAlias = str | Mapping[str, Any] | RoutingPolicy
Config: TypeAlias = str | os.PathLike[str] | Mapping[str, Any]

DEFAULT_WORKERS = 8
DEFAULT_CAPACITY = 1_000_000
MAX_WORKERS = 4096


class Fleet(NamedTuple):
    router: Router
    model: str | None
    policy: str  # of the workers that prefill, as results name it
    prefill: dict[str, int]  # capacities by URL; regular workers are here too
    decode: dict[str, int]


def build_fleet(
    *,
    policy: RoutingSpec | None,
    workers: int | None,
    decode_workers: int,
    capacity: int | None,
    config: Config | None,
    seed: int,
    clock: Callable[[], float],
) -> Fleet:
    router = Router.from_config({} if config is None else config, seed=seed, clock=clock)
    listed = router.workers
    models = {worker.model for worker in listed} or {None}
    if len(models) > 1:
        names = ", ".join(sorted(map(repr, models)))
        raise ConfigError(f"a simulation serves one model, and the configuration has workers for {names}")
    (model,) = models
    for worker in listed:
        router.remove_worker(worker.url)

    prefill = {worker.url: worker.capacity for worker in listed if worker.role != "decode"}
    decode = {worker.url: worker.capacity for worker in listed if worker.role == "decode"}
    if workers is not None or not listed:
        prefill, decode = _pool("worker", "workers", DEFAULT_WORKERS if workers is None else workers), {}
    if check_count("decode_workers", decode_workers, 0):
        decode = _pool("decode", "decode_workers", decode_workers)
    if not prefill or (not decode and workers is None and any(worker.role == "prefill" for worker in listed)):
        raise ConfigError("split pools need both prefill and decode workers, and the configuration has only one kind")

    role: Role = "prefill" if decode else "regular"
    if policy is not None:
        router.policies.set_policy(policy, model=model)
        router.policies.set_prefill_policy(policy, model=model)
    name = router.policies.get_policy(model, role).name
    metadata = {worker.url: worker.metadata for worker in listed}

    def add(pool: dict[str, int | None], role: Role) -> dict[str, int]:
        sizes = {url: (own or DEFAULT_CAPACITY) if capacity is None else capacity for url, own in pool.items()}
        for url, tokens in sizes.items():
            router.add_worker(url, role, model=model, capacity=tokens, metadata=metadata.get(url))
        return sizes

    label = label_of({**policy, "name": name}) if isinstance(policy, Mapping) else name
    return Fleet(router, model, label, add(prefill, role), add(decode, "decode"))


def _pool(prefix: str, argument: str, count: int) -> dict[str, int | None]:
    return {f"simulated-{prefix}-{number}": None for number in range(check_count(argument, count, 1, MAX_WORKERS))}
