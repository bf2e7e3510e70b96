"""The launch flags of SGLang's gateway, translated into a configuration."""

import contextlib
import difflib
import inspect
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from radixlib._specs import fold_name, unknown_name
from radixlib.errors import ConfigError
from radixlib.routing._launch.ignored_flags import IGNORED_FLAGS, protection_asked_by
from radixlib.routing._launch.line import LaunchLine, read_launch_line
from radixlib.routing.config import POLICY_KEYS, ConfigSource, read_config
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
# Other spellings, of later releases and of vllm-router.
ALIASES = {
    "cache-match-threshold": "cache-threshold",
    "spill-abs-threshold": "balance-abs-threshold",
    "spill-rel-threshold": "balance-rel-threshold",
    "sticky-key-idle-secs": "max-idle-secs",
    "sticky-sessions": "routing-key-override",
    "vllm-pd-disaggregation": "pd-disaggregation",
}
POLICY_FLAGS = {key.replace("_", "-"): key for key in POLICY_KEYS}
SWITCHES = ("pd-disaggregation", "disable-circuit-breaker", "routing-key-override")
WORKER_FLAGS = ("worker-urls", "prefill", "decode")
LIGHTLLM_FLAG = "select-p-d-node-strategy"
ROUTER_FLAGS = ("load-monitor-interval", "chars-per-token")
SINGLE_VALUED = (*POLICY_OPTIONS, *BREAKER_OPTIONS, *POLICY_FLAGS, *ROUTER_FLAGS, LIGHTLLM_FLAG)
APPLIED_FLAGS = frozenset([*SINGLE_VALUED, *SWITCHES, *WORKER_FLAGS, *ALIASES])
KNOWN_FLAGS = APPLIED_FLAGS | IGNORED_FLAGS

GATEWAY_DEFAULT_POLICY = "cache_aware"
CONFIG_DEFAULT_POLICY = "least_delay"
# The gateway's policies that are not built in here, and the nearest that is.
STAND_INS = {"passthrough": "round_robin", "cache_aware_length": "cache_aware"}
STAND_INS |= {"kv_aware": "kv_cost", "consistent_hash": "consistent_hashing", "sticky_least_loaded": "manual"}
POLLS_PER_REPORT_TTL = 3
SHELL_EXPANSION = re.compile(r"\$[\w{(]|`|\{.*(,|\.\.).*\}")
# Typographic dashes and quotes, Windows' mark for a line that goes on, and URLs that were joined.
NOT_ONE_URL = re.compile(r"^[\u2010-\u201f]|^\^$|://.*[,;\s]\w+://")


def config_of_flags(args: Sequence[str] | str, base: ConfigSource | None = None) -> dict[str, Any]:
    """A mapping for `Router.from_config`. One warning names each flag that has no effect on it.

    The flags are laid over `base`, a configuration or its file: they replace its settings and add to its workers. If
    no policy is named, it is `least_delay` with a `base`, as in any configuration, and the gateway's own without.
    """
    config: dict[str, Any] = {"policy": GATEWAY_DEFAULT_POLICY}
    if base is not None:
        config = {"policy": CONFIG_DEFAULT_POLICY} | read_config(base).table
    flags = _Flags(read_launch_line(args))
    merged = config | flags.policies(config) | flags.options(config)
    merged["workers"] = [*config.get("workers", ()), *flags.workers]
    if flags.unused:
        names = " ".join(flags.unused.values())
        warnings.warn(f"ignored flags that concern a server, another policy or nothing here: {names}", stacklevel=3)
    return merged


def refuse_unmet_protection(args: Sequence[str] | str) -> None:
    """For a server, with the flags that it does not obey itself. Any flag that is not known might protect."""
    line = read_launch_line(args)
    for flag, words in _groups(LaunchLine(line.words, names_program=False, starts_engines=False)):
        if protection := protection_asked_by(flag, words):
            raise ConfigError(f"--{flag} asks for {protection}, which this server does not have, so it does not start")


class _Flags:
    """A launch line's flags. Each stays in `unused` until something takes its value."""

    def __init__(self, line: LaunchLine) -> None:
        self.workers: list[dict[str, Any]] = []
        self.unused: dict[str, str] = {}
        self._values: dict[str, str] = {}
        for spelling, words in _groups(line):
            flag = ALIASES.get(spelling, spelling)
            if flag in WORKER_FLAGS:
                self.workers += _workers(flag, words)
            elif flag in APPLIED_FLAGS and len(words) != (flag in SINGLE_VALUED):
                raise ConfigError(f"--{flag} takes {'one value' if flag in SINGLE_VALUED else 'no value'}, not {words}")
            elif flag != "pd-disaggregation":  # it follows from the workers' roles
                self._values[flag] = words[0] if words else ""
                self.unused[flag] = spelling if spelling.startswith("-") else f"--{spelling}"

    def policies(self, config: Mapping[str, Any]) -> dict[str, Any]:
        names = {}
        if LIGHTLLM_FLAG in self._values and "policy" not in self._values:
            names = {"policy": self._take(LIGHTLLM_FLAG)}
        if fold_name(self._values.get(LIGHTLLM_FLAG, "")) == "cacheaware":
            self._take(LIGHTLLM_FLAG)
            names = {"policy": "load_balanced_cache_aware", "decode_policy": "adaptive_load"}
        names |= {key: self._policy_name(flag) for flag, key in POLICY_FLAGS.items() if flag in self._values}
        specs = {key: _as_table(config[key]) for key in POLICY_KEYS if key in config}
        for key, name in names.items():
            if not isinstance(specs.get(key), Mapping) or fold_name(specs[key]["name"]) != fold_name(name):
                specs[key] = {"name": name}
        specs = {key: self._with_options(spec) for key, spec in specs.items()}
        models = {
            model: {key: self._made_sticky(self._with_options(_as_table(spec))) for key, spec in table.items() if spec}
            for model, table in config.get("models", {}).items()
            if table
        }
        # A line that was written for the gateway tunes its default policy without naming it.
        if "policy" not in names and self.unused.keys() & _flags_of(GATEWAY_DEFAULT_POLICY):
            specs["policy"] = self._with_options({"name": GATEWAY_DEFAULT_POLICY})
        return {key: self._made_sticky(spec) for key, spec in specs.items()} | ({"models": models} if models else {})

    def options(self, config: Mapping[str, Any]) -> dict[str, Any]:
        options: dict[str, Any] = {}
        if "disable-circuit-breaker" in self._values:
            self._take("disable-circuit-breaker")
            options["circuit_breaker"] = False
        elif given := {name: self._number(flag) for flag, name in BREAKER_OPTIONS.items() if flag in self._values}:
            before = config.get("circuit_breaker")
            options["circuit_breaker"] = {**before, **given} if isinstance(before, Mapping) else given
        if "load-monitor-interval" in self._values:
            options["report_ttl"] = POLLS_PER_REPORT_TTL * self._number("load-monitor-interval")
        if "chars-per-token" in self._values:
            options["chars_per_token"] = self._number("chars-per-token")
        return options

    def _take(self, flag: str) -> str:
        self.unused.pop(flag, None)
        return self._values[flag]

    def _number(self, flag: str) -> float:
        return _number(flag, self._take(flag))

    def _policy_name(self, flag: str) -> str:
        name = self._take(flag)
        try:
            find_policy(name)
        except ConfigError:
            if name not in STAND_INS:
                raise
            self.unused[flag] = f"--{flag} {name} ({STAND_INS[name]} stands in)"
            return STAND_INS[name]
        return name

    def _with_options(self, spec: Any) -> Any:
        if not isinstance(spec, Mapping):
            return spec
        given = {
            POLICY_OPTIONS[flag]: self._take(flag) if flag == "assignment-mode" else self._number(flag)
            for flag in _flags_of(spec["name"])
            if flag in self._values
        }
        if "fallback" in spec:
            given["fallback"] = self._with_options(_as_table(spec["fallback"]))
        return {**spec, **given}

    def _made_sticky(self, spec: Any) -> Any:
        if "routing-key-override" not in self._values:
            return spec
        self._take("routing-key-override")
        if isinstance(spec, Mapping) and fold_name(spec["name"]) in ("manual", "consistenthashing"):
            return spec
        return self._with_options({"name": "manual", "assignment_mode": "delegate", "fallback": spec})


def _flags_of(policy: str) -> list[str]:
    parameters = inspect.signature(find_policy(policy)).parameters
    return [flag for flag, option in POLICY_OPTIONS.items() if option in parameters]


def _as_table(spec: object) -> Any:
    return {"name": spec} if isinstance(spec, str) else spec


def _groups(line: LaunchLine) -> list[tuple[str, list[str]]]:
    """Each flag, without its dashes, with the words that follow it."""
    groups: list[tuple[str, list[str]]] = []
    for word in line.words:
        if not re.match(r"--|-[A-Za-z]", word):
            groups[-1][1].append(word)
            continue
        spelling, equals, value = word.partition("=")
        flag = spelling.removeprefix("--").replace("_", "-")
        is_engines = line.starts_engines and not flag.startswith("router-")
        if flag not in KNOWN_FLAGS:
            flag = flag.removeprefix("router-")
        # Each release of the gateway adds flags. On a line that names it, only a near miss is taken for a slip.
        if flag not in KNOWN_FLAGS and not is_engines and (not line.names_program or _is_near_miss(flag)):
            unknown = unknown_name("flag", spelling, [f"--{known}" for known in KNOWN_FLAGS])
            raise ConfigError(str(unknown).partition(" Known: ")[0])  # the whole list would bury the hint
        groups.append((flag, [value] if equals else []))
    return groups


def _is_near_miss(flag: str) -> bool:
    return flag.startswith("-") or bool(difflib.get_close_matches(flag, APPLIED_FLAGS, n=1, cutoff=0.83))


def _number(flag: str, word: str) -> float:
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(word)
    raise ConfigError(f"--{flag} must be a number, not {word!r}")


def _workers(flag: str, words: list[str]) -> list[dict[str, Any]]:
    for word in filter(SHELL_EXPANSION.search, words):
        raise ConfigError(f"--{flag} has {word!r}, which only a shell can expand; write the URLs out")
    for word in filter(NOT_ONE_URL.search, words):
        raise ConfigError(f"--{flag} has {word!r}, which is not one URL; use spaces, and plain dashes and quotes")
    if flag == "worker-urls":
        return [{"url": url} for url in words]
    if not 1 <= len(words) <= (2 if flag == "prefill" else 1):
        raise ConfigError(f"--{flag} takes a URL{' and a bootstrap port or none' * (flag == 'prefill')}, not {words}")
    has_port = len(words) == 2 and words[1].lower() != "none"
    return [{"url": words[0], "role": flag, "bootstrap_port": _number(flag, words[1]) if has_port else None}]
