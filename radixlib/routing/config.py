"""A router's configuration, from a TOML or JSON file or a mapping."""

import json
import os
import tomllib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from typing import Any, TypeAlias

from radixlib._core.arguments import brief
from radixlib._specs import unknown_name
from radixlib._types import Role
from radixlib.errors import ConfigError
from radixlib.routing._fleet.worker import check_name
from radixlib.routing.breaker import CircuitBreaker
from radixlib.routing.policy import RoutingPolicy, build_policy

ConfigSource: TypeAlias = str | os.PathLike[str] | Mapping[str, Any]

MAX_FILE_BYTES = 16 * 2**20
POLICY_KEYS: dict[str, Role] = {"policy": "regular", "prefill_policy": "prefill", "decode_policy": "decode"}
OPTION_KEYS = ("seed", "chars_per_token", "report_ttl", "count_event_copies", "adapter_load_time")
WORKER_KEYS = ("url", "role", "model", "capacity", "max_load", "bootstrap_port", "metadata")


@dataclass
class Config:
    """A configuration whose shape and policies have been checked. The router checks the other values."""

    origin: str | None
    table: dict[str, Any] = field(default_factory=dict)  # as it was written
    policies: dict[tuple[str | None, Role], RoutingPolicy] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    workers: list[Mapping[str, Any]] = field(default_factory=list)


@contextmanager
def located(*places: str | None) -> Iterator[None]:
    """Turns any complaint about a value into a `ConfigError` that says where the value stands."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ConfigError(": ".join([*filter(None, places), str(error)])) from error
    except RecursionError:
        raise ConfigError(": ".join([*filter(None, places), "it is nested too deeply"])) from None


def read_config(source: ConfigSource) -> Config:
    if not isinstance(source, (str, os.PathLike, Mapping)):
        raise TypeError(f"source must be a path or a mapping, not {brief(source)}")
    config = Config(None if isinstance(source, Mapping) else os.fspath(source))
    with located(config.origin):
        table = source if isinstance(source, Mapping) else _read_file(os.fspath(source))
        table = _table(table, "a configuration", [*POLICY_KEYS, *OPTION_KEYS, "circuit_breaker", "models", "workers"])
        config.table = table
        _add_policies(config, None, table)
        config.options = {key: table[key] for key in OPTION_KEYS if key in table}
        if "circuit_breaker" in table:
            with located("circuit_breaker"):
                config.options["circuit_breaker"] = _breaker(table["circuit_breaker"])
        for model, policies in _table(table.get("models", {}), "models").items():
            with located(f"models.{model}"):
                _add_policies(config, check_name(model, "a model's name"), _table(policies, "a model", POLICY_KEYS))
        config.workers = _workers(table.get("workers", []))
    return config


def parse_config(content: bytes) -> object:
    """JSON and TOML are told apart by content: no TOML document starts with a brace or a slash."""
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise ConfigError(f"it is not UTF-8 or UTF-16 text: {error}") from None
    is_json = text.lstrip().startswith(("{", "/"))
    with located(f"not valid {'JSON' if is_json else 'TOML'}"):
        return json.loads(text, object_pairs_hook=_without_repeats) if is_json else tomllib.loads(text)


def _read_file(path: str) -> object:
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"it cannot be read: {error.strerror}") from error
    if len(content) > MAX_FILE_BYTES:
        raise ConfigError(f"it is larger than the limit of {MAX_FILE_BYTES:,} bytes")
    return parse_config(content)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise ConfigError(f"key {key!r} is given twice")
        table[key] = value
    return table


def _table(value: object, what: str, keys: Collection[str] | None = None) -> dict[str, Any]:
    """The entries of a mapping whose keys are all known. JSON's null is the same as leaving a key out."""
    if not isinstance(value, Mapping):
        raise ConfigError(f"{what} must be a table, not {brief(value)}")
    for key in value:
        if keys is not None and key not in keys:
            raise unknown_name("key", key, keys)
    return {key: entry for key, entry in value.items() if entry is not None}


def _add_policies(config: Config, model: str | None, table: Mapping[str, Any]) -> None:
    for key, role in POLICY_KEYS.items():
        if key in table:
            with located(key):
                config.policies[model, role] = build_policy(table[key])


def _breaker(value: object) -> CircuitBreaker | None:
    if isinstance(value, bool):
        return CircuitBreaker() if value else None
    return CircuitBreaker(**_table(value, "it", [option.name for option in fields(CircuitBreaker)]))


def _workers(entries: object) -> list[Mapping[str, Any]]:
    if not isinstance(entries, (list, tuple)):
        raise ConfigError(f"workers must be a list, not {brief(entries)}")
    workers: dict[str, Mapping[str, Any]] = {}
    for position, entry in enumerate(entries):
        with located(f"workers[{position}]"):
            worker = _table({"url": entry} if isinstance(entry, str) else entry, "a worker", WORKER_KEYS)
            if "url" not in worker:
                raise ConfigError("a worker needs a url")
            for key in ("capacity", "max_load", "bootstrap_port"):
                if isinstance(worker.get(key), float) and worker[key].is_integer():  # 3e6, or a tool's 3000000.0
                    worker[key] = int(worker[key])
            if workers.setdefault(check_name(worker["url"], "url"), worker) is not worker:
                raise ConfigError(f"url {worker['url']!r} is given twice")
    return list(workers.values())
