"""The router of a simulation and its workers, from arguments and a configuration."""

import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

from radixlib import ConfigError, Role, Router, RoutingPolicySpec
from radixlib.replay.checks import check_count
from radixlib.replay.runs import label_of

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
    policy: RoutingPolicySpec | None,
    workers: int | None,
    decode_workers: int | None,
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

    prefill = {worker.url: worker.capacity or DEFAULT_CAPACITY for worker in listed if worker.role != "decode"}
    decode = {worker.url: worker.capacity or DEFAULT_CAPACITY for worker in listed if worker.role == "decode"}
    if workers is not None or not listed:
        count = check_count("workers", DEFAULT_WORKERS if workers is None else workers, 1, MAX_WORKERS)
        prefill = _pool("worker", count, like=prefill or decode)
    if not prefill:
        raise ConfigError("the configuration has decode workers only; list prefill workers too, or give --workers")
    if decode_workers is not None:
        decode = _pool("decode", check_count("decode_workers", decode_workers, 0, MAX_WORKERS), like=decode or prefill)
    elif not decode and workers is None and any(worker.role == "prefill" for worker in listed):
        raise ConfigError(
            "the configuration has prefill workers only; list decode workers too, or give --decode-workers"
        )

    role: Role = "prefill" if decode else "regular"
    if policy is not None:
        router.policies.set_policy(policy, model=model)
        router.policies.set_prefill_policy(policy, model=model)
    name = router.policies.get_policy(model, role).name
    metadata = {worker.url: worker.metadata for worker in listed}

    def add(pool: dict[str, int], role: Role) -> dict[str, int]:
        sizes = pool if capacity is None else dict.fromkeys(pool, capacity)
        for url, tokens in sizes.items():
            router.add_worker(url, role, model=model, capacity=tokens, metadata=metadata.get(url))
        return sizes

    label = label_of({**policy, "name": name}) if isinstance(policy, Mapping) else name
    return Fleet(router, model, label, add(prefill, role), add(decode, "decode"))


def _pool(prefix: str, count: int, *, like: dict[str, int]) -> dict[str, int]:
    """`count` workers with the mean capacity of the pool `like`."""
    capacity = sum(like.values()) // len(like) if like else DEFAULT_CAPACITY
    return {f"simulated-{prefix}-{number}": capacity for number in range(count)}
