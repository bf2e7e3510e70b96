"""The workers of the flags and the configuration file."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from yarl import URL

from radixlib import ConfigError, Role, Worker
from radixlib.routing.config import read_config
from radixlib.serve.options import Options


@dataclass(slots=True)
class Entry:
    """A configured worker. Two that are equal are the same worker, which keeps its index through a reload."""

    url: str
    base_url: str
    rank: int | None
    role: Role
    model: str | None
    bootstrap_port: int | None
    metadata: dict[str, Any]
    capacity: int | None = field(compare=False)
    max_load: int | None = field(compare=False)
    workers: list[Worker] = field(compare=False, default_factory=list)  # in the router: itself, or one for each rank
    pod: str | None = None  # its uid
    is_ready: bool = field(compare=False, default=True)


def entries_of(workers: Iterable[Worker], options: Options) -> list[Entry]:
    entries = [entry_of(worker, options) for worker in workers]
    # An empty fleet must be asked for, or a file that was cut short would stop all traffic.
    if not (entries or options.selectors or (options.config and "workers" in read_config(options.config).table)):
        ways = "--worker-urls, --prefill and --decode, --service-discovery, or `workers` in --config, which may be []"
        raise ConfigError(f"there are no workers; give {ways}")
    roles = {entry.role for entry in entries if entry.model is None} | options.selectors.keys()
    if "regular" in roles and len(roles) > 1:
        raise ConfigError("a model's workers are either all regular, or all split into prefill and decode")
    return entries


def entry_of(worker: Worker, options: Options) -> Entry:
    try:
        url = URL(worker.base_url)
    except ValueError:
        url = URL()
    if url.user is not None or url.password is not None:  # it would show in logs, metrics and /workers
        raise ConfigError(f"the URL of the worker at {url.host} holds a password; use --api-key")
    if url.scheme not in ("http", "https") or not url.host or url.query_string or url.fragment:
        raise ConfigError(f"a worker's URL must look like http://host:port, not {worker.url.partition('?')[0]!r}")
    endpoints = event_endpoints(url, worker.rank or 0, options)
    identity = worker.url, worker.base_url, worker.rank, worker.role, worker.model, worker.bootstrap_port
    return Entry(*identity, {**endpoints, **worker.metadata}, options.capacity or worker.capacity, worker.max_load)


def event_endpoints(url: URL, rank: int, options: Options) -> dict[str, Any]:
    ports = {"kv_events": options.kv_events_port, "kv_replay": options.kv_replay_port}
    return {key: f"tcp://{url.host_subcomponent}:{port + rank}" for key, port in ports.items() if port}
