"""The launch flags of SGLang's gateway, translated into a configuration."""

import contextlib
import inspect
import re
import shlex
import warnings
from collections.abc import Sequence
from typing import Any

from radixlib._core.arguments import brief
from radixlib._specs import fold_name, unknown_name
from radixlib.errors import ConfigError
from radixlib.routing._ignored_flags import IGNORED_FLAGS
from radixlib.routing.config import POLICY_KEYS
from radixlib.routing.policy import find_policy

# Each sets the option of this name on every policy of the launch line that has one.
POLICY_OPTIONS = {
    "cache-threshold": "cache_threshold",
    "balance-abs-threshold": "balance_abs_threshold",
    "balance-rel-threshold": "balance_rel_threshold",
    "balance-token-usage-threshold": "balance_token_usage_threshold",
    "overload-token-usage-threshold": "overload_token_usage_threshold",
    "max-tree-size": "max_tree_size",
    "block-size": "block_size",
    "bucket-adjust-interval-secs": "bucket_adjust_interval_secs",
    "prefix-token-count": "prefix_token_count",
    "prefix-hash-load-factor": "load_factor",
    "assignment-mode": "assignment_mode",
    "max-idle-secs": "max_idle_secs",
    "least-load-kv-pressure-weight": "kv_pressure_weight",
    "least-load-default-throughput": "default_throughput",
    "least-load-mean-prefill-tokens": "mean_prefill_tokens",
}
BREAKER_OPTIONS = {
    "cb-failure-threshold": "failure_threshold",
    "cb-success-threshold": "success_threshold",
    "cb-timeout-duration-secs": "timeout",
}
# Other spellings that later releases accept.
ALIASES = {
    "cache-match-threshold": "cache-threshold",
    "spill-abs-threshold": "balance-abs-threshold",
    "spill-rel-threshold": "balance-rel-threshold",
    "sticky-key-idle-secs": "max-idle-secs",
    "sticky-sessions": "routing-key-override",
}
POLICY_FLAGS = {key.replace("_", "-"): key for key in POLICY_KEYS}
SWITCHES = ("pd-disaggregation", "disable-circuit-breaker", "routing-key-override")
WORKER_FLAGS = ("worker-urls", "prefill", "decode")
LIGHTLLM_FLAG = "select-p-d-node-strategy"
SINGLE_VALUED = (*POLICY_OPTIONS, *BREAKER_OPTIONS, *POLICY_FLAGS, LIGHTLLM_FLAG, "load-monitor-interval")
KNOWN_FLAGS = frozenset([*SINGLE_VALUED, *SWITCHES, *WORKER_FLAGS, *ALIASES, *IGNORED_FLAGS])

GATEWAY_DEFAULT_POLICY = "cache_aware"
POLLS_PER_REPORT_TTL = 3
# What may stand before the flags of a pasted launch line.
LAUNCHER = re.compile(r"(\S*python[\d.]* -m (sglang_router|smg)\S*|\S*(smg|sglang-router|sgl-model-gateway))( launch)?")
# This launcher starts the engines too, and takes all of their flags.
ENGINE_LAUNCHER = ".launch_server"


def config_of_flags(args: Sequence[str] | str) -> dict[str, Any]:
    values: dict[str, Any] = {}
    workers: list[dict[str, Any]] = []
    ignored: list[str] = []
    for flag, words in _split(args):
        if flag in WORKER_FLAGS:
            workers += _workers(flag, words)
        elif flag in IGNORED_FLAGS or flag not in KNOWN_FLAGS:
            ignored.append(f"--{flag.lstrip('-')}")
        elif len(words) != (flag in SINGLE_VALUED):
            raise ConfigError(f"--{flag} takes {'one value' if flag in SINGLE_VALUED else 'no value'}, not {words}")
        else:
            values[flag] = words[0] if words else True

    config: dict[str, Any] = {key: _policy(name, values) for key, name in _policy_names(values).items()}
    config["workers"] = workers
    breaker = {option: _number(flag, values[flag]) for flag, option in BREAKER_OPTIONS.items() if flag in values}
    config["circuit_breaker"] = False if "disable-circuit-breaker" in values else breaker
    if "load-monitor-interval" in values:
        config["report_ttl"] = POLLS_PER_REPORT_TTL * _number("load-monitor-interval", values["load-monitor-interval"])
    if ignored:
        names = " ".join(dict.fromkeys(ignored))
        warnings.warn(f"ignored flags that concern a server or have no counterpart in radixlib: {names}", stacklevel=3)
    return config


def _split(args: Sequence[str] | str) -> list[tuple[str, list[str]]]:
    """Each flag, in its one spelling, with the words that follow it."""
    if isinstance(args, str):
        try:
            args = shlex.split(re.sub(r"\\\r?\n", " ", args))
        except ValueError as error:
            raise ConfigError(f"the launch line cannot be split into words: {error}") from None
    if not isinstance(args, Sequence) or not all(isinstance(word, str) for word in args):
        raise TypeError(f"args must be a str or a list of them, not {brief(args)}")
    flags: list[tuple[str, list[str]]] = [("", [])]
    for word in args:
        # A single dash is a slip, except in a launcher's `-m`.
        if not word.startswith("--") and (len(flags) == 1 or not re.match(r"-[A-Za-z]", word)):
            flags[-1][1].append(word)
            continue
        spelling, equals, value = word.partition("=")
        flag = spelling.removeprefix("--").replace("_", "-")
        is_engines = not flag.startswith("router-") and "".join(flags[0][1]).endswith(ENGINE_LAUNCHER)
        if flag not in KNOWN_FLAGS:
            flag = flag.removeprefix("router-")
        if flag not in KNOWN_FLAGS and not is_engines:
            unknown = unknown_name("flag", spelling, [f"--{known}" for known in KNOWN_FLAGS])
            raise ConfigError(str(unknown).partition(" Known: ")[0])  # the whole list would bury the hint
        flags.append((ALIASES.get(flag, flag), [value] if equals else []))
    if flags[0][1] and not LAUNCHER.fullmatch(" ".join(flags[0][1])):
        raise ConfigError(f"{flags[0][1][0]!r} is not a flag, and follows none")
    return flags[1:]


def _number(flag: str, word: str) -> float:
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(word)
    raise ConfigError(f"--{flag} must be a number, not {word!r}")


def _workers(flag: str, words: list[str]) -> list[dict[str, Any]]:
    if flag == "worker-urls":
        return [{"url": url} for url in words]
    if not 1 <= len(words) <= (2 if flag == "prefill" else 1):
        raise ConfigError(f"--{flag} takes a URL{' and a bootstrap port or none' * (flag == 'prefill')}, not {words}")
    has_port = len(words) == 2 and words[1].lower() != "none"
    return [{"url": words[0], "role": flag, "bootstrap_port": _number(flag, words[1]) if has_port else None}]


def _policy_names(values: dict[str, Any]) -> dict[str, str]:
    names = {"policy": values.get(LIGHTLLM_FLAG, GATEWAY_DEFAULT_POLICY)}
    if LIGHTLLM_FLAG in values and fold_name(values[LIGHTLLM_FLAG]) == "cacheaware":
        names = {"policy": "load_balanced_cache_aware", "decode_policy": "adaptive_load"}
    return names | {key: values[flag] for flag, key in POLICY_FLAGS.items() if flag in values}


def _policy(name: str, values: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(find_policy(name)).parameters
    spec: dict[str, Any] = {"name": name}
    for flag, option in POLICY_OPTIONS.items():
        if flag in values:
            value = values[flag] if flag == "assignment-mode" else _number(flag, values[flag])
            if option in parameters:
                spec[option] = value
    if "routing-key-override" in values and fold_name(name) not in ("manual", "consistenthashing"):
        return {**_policy("manual", values), "fallback": spec}
    return spec
