"""The server's own flags. The rest of a launch line is the router's."""

import argparse
import math
import os
import re
import sys
from collections.abc import Callable, Sequence

from radixlib._units import parse_count
from radixlib.serve.options import Options

DEFAULTS = Options()
GATEWAY_PROMETHEUS_PORT = 29000
DESCRIPTION = """\
Route OpenAI, Anthropic and SGLang requests to the engine that will answer soonest.

Workers and policies come from --config, or from the flags of SGLang's gateway:
  --worker-urls URL...                    engines that do both prefill and decode
  --prefill URL [PORT], --decode URL      split pools; repeat each for every worker
  --policy NAME                           least_delay unless given
A gateway flag that has no effect here is named in a warning. One that protects, and is not built, is refused."""


def number(kind: Callable[[str], float], least: float, most: float = math.inf) -> Callable[[str], float]:
    def parse(word: str) -> float:
        try:
            if least <= (value := kind(word)) <= most and value < math.inf:
                return value
        except ValueError:
            pass
        bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most:,}"
        raise argparse.ArgumentTypeError(f"must be a {'whole ' * (kind is int)}number {bounds}, not {word!r}")

    return parse


def log_level(word: str) -> str:
    if (level := LOG_LEVELS.get(word.lower().removesuffix("ing"))) is None:
        raise argparse.ArgumentTypeError(f"must be debug, info, warn or error, not {word!r}")
    return level


def labels(word: str) -> str:
    """Several may be given as one word."""
    pairs = word.replace(",", " ").split()
    if not pairs or not all(re.fullmatch(r"\w[\w./-]*=[\w.-]*", pair, re.ASCII) for pair in pairs):
        raise argparse.ArgumentTypeError(f"must be labels such as app=vllm, not {word!r}")
    return ",".join(pairs)


def namespace(word: str) -> str:
    if not re.fullmatch(r"[a-z0-9-]{1,63}", word):
        raise argparse.ArgumentTypeError(f"must be the name of a namespace, not {word!r}")
    return word


def kv_connector(word: str) -> str:
    if word not in ("nixl", "mooncake"):
        raise argparse.ArgumentTypeError(f"must be nixl or mooncake, not {word!r}")
    return word


def alias(word: str) -> tuple[str, str]:
    name, _, model = word.partition("=")
    if not (name and model):
        raise argparse.ArgumentTypeError(f"must be ALIAS=MODEL, not {word!r}")
    return name, model


SECONDS = number(float, 0.001)
COUNT = number(int, 1)
BYTES = number(int, 1, 2**60)
PORT = number(int, 0, 65535)

# Each row: the flag, how to read its value (None for a switch), and its help.
Flag = tuple[str, Callable[[str], object] | None, str]
FLAGS: dict[str, list[Flag]] = {
    "fleet": [
        ("config", str, "a TOML or JSON file of workers and policies, read again on SIGHUP"),
        (
            "capacity",
            number(parse_count, 1, 2**40),
            "each worker's KV cache, such as 500k, whatever it reports",
        ),
        ("model-alias", alias, "another name that clients may use for a model; repeat it for more"),
        ("media-tokens", number(int, 4, 2**16), "the tokens that an image, a sound or a file counts for"),
        ("routing-key-headers", str, "the headers that hold a session's key"),
        ("kv-events-port", PORT, "the port of each worker's KV events, for engines that do not tell it"),
        ("kv-replay-port", PORT, "the port at which each worker replays KV events"),
        ("disable-kv-events", None, "do not follow KV events, and send no session ids"),
        ("kv-connector", kv_connector, "nixl or mooncake, for vLLM's split pools; found out unless given"),
        ("max-local-prefill-tokens", number(int, 0, 2**30), "the most that vLLM's decode worker computes itself"),
        ("dp-aware", None, "always on: each data-parallel rank is a worker"),
    ],
    "Kubernetes": [
        ("service-discovery", None, "take the Pods that match a selector as workers"),
        ("selector", labels, "the labels of regular workers"),
        ("prefill-selector", labels, "the labels of prefill workers"),
        ("decode-selector", labels, "the labels of decode workers"),
        ("service-discovery-port", number(int, 1, 65535), "their port, unless an annotation gives it"),
        ("service-discovery-namespace", namespace, "their namespace (default: the server's own)"),
        ("kube-service-account", str, "the folder with token, ca.crt and namespace"),
    ],
    "clients": [
        ("host", str, "the address to listen on"),
        ("port", PORT, "the port to listen on; 0 picks a free one"),
        ("api-key", str, "a key for clients, or RADIXLIB_API_KEY; repeat it for more"),
        ("tenant-api-key", str, "a tenant's key as NAME:KEY, or RADIXLIB_TENANT_API_KEYS; repeat it for more"),
        ("tenant-api-key-file", str, "a file with a NAME:KEY on each line, read again on SIGHUP"),
        ("worker-api-key", str, "the key that workers get, or RADIXLIB_WORKER_API_KEY (default: the first --api-key)"),
        ("tls-cert-path", str, "a PEM certificate chain with which to speak HTTPS, read again on SIGHUP"),
        ("tls-key-path", str, "its private key"),
        ("request-log", str, "write a JSON line for each request, with no text of it; - is standard output"),
        ("cors-allowed-origins", str, "the web pages that may call from a browser, or * for all"),
        ("prometheus-port", PORT, "also serve /metrics on this port, with no key"),
        ("prometheus-host", str, "the address for that port"),
        ("max-payload-size", BYTES, "bytes in a request's body; more gets 413"),
        (
            "max-buffered-size",
            BYTES,
            "bytes of bodies and answers that all requests may hold; more get 429",
        ),
        ("max-concurrent-requests", number(int, -1, 2**40), "more get 429, or wait with --queue; 0 is no limit"),
        ("shutdown-grace-period-secs", number(float, 0), "how long open requests may go on after SIGTERM"),
        ("relay-threads", number(int, 0, 64), "on Linux, to pass on tokens (default: the cores less one, 1 to 8)"),
        ("log-level", log_level, "debug, info, warn or error"),
    ],
    "the queue and replicas": [
        ("queue", None, "hold requests here until a worker is ready for them, the least work first"),
        ("queue-size", number(int, 0, 2**40), "with --queue, the requests that may wait; more get 429"),
        ("queue-timeout-secs", SECONDS, "with --queue, the longest wait (default: 500, and 1500 for a stream)"),
        ("sync", str, "the URL of a Redis server through which replicas of this server share their routes"),
        ("sync-key", str, "the name under which they do so; give each fleet its own"),
    ],
    "timeouts and retries": [
        ("request-timeout-secs", SECONDS, "the longest that a whole request may take"),
        ("connect-timeout-secs", SECONDS, "the longest wait for a connection to a worker"),
        ("token-timeout-secs", SECONDS, "the longest wait for a token, from a worker that shows no sign of work"),
        ("retry-max-retries", number(int, 0), "attempts in all, the first included"),
        ("retry-initial-backoff-ms", number(float, 0), "the first wait before a worker is asked a second time"),
        ("retry-backoff-multiplier", number(float, 1), "how much each such wait grows"),
        ("retry-max-backoff-ms", number(float, 0), "the longest such wait"),
        ("retry-jitter-factor", number(float, 0, 1), "the share by which a wait varies at random"),
        ("disable-retries", None, "make one attempt only"),
    ],
    "watching workers": [
        ("health-check-endpoint", str, "the path to probe"),
        ("health-check-interval-secs", SECONDS, "the time between two probes"),
        ("health-check-timeout-secs", SECONDS, "how long a probe may take"),
        ("health-failure-threshold", COUNT, "failed probes in a row that take a worker out"),
        ("health-success-threshold", COUNT, "good probes in a row that put it back"),
        ("disable-health-check", None, "never take a worker out for its probes"),
        ("load-monitor-interval", SECONDS, "seconds between two readings of a worker's models and load"),
        ("disable-load-monitoring", None, "do not use the load that workers report"),
    ],
}
# How --help shows a value, by its flag or the last word of that. The others are numbers.
VALUE_NAMES = {"config": "FILE", "capacity": "TOKENS", "headers": "NAME", "host": "ADDRESS", "port": "PORT"}
VALUE_NAMES |= {"key": "KEY", "level": "LEVEL", "sync": "URL", "endpoint": "PATH", "secs": "SECONDS", "ms": "MS"}
VALUE_NAMES |= {"alias": "ALIAS=MODEL", "origins": "URL", "connector": "NAME"}
VALUE_NAMES |= {"selector": "KEY=VALUE", "namespace": "NAME", "account": "DIR", "file": "FILE", "log": "FILE"}
VALUE_NAMES |= {"tenant-api-key": "NAME:KEY", "tls-cert-path": "FILE", "tls-key-path": "FILE"}
REPEATABLE = ("api-key", "tenant-api-key", "model-alias")
LOG_LEVELS = {"trace": "debug", "debug": "debug", "info": "info", "warn": "warning", "error": "error"}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="radixlib serve",
        usage="%(prog)s (--worker-urls URL... | --config FILE | --service-discovery) [options]",
        description=DESCRIPTION,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    for title, flags in FLAGS.items():
        add = parser.add_argument_group(title).add_argument
        for name, kind, text in flags:
            if kind is None:
                add(f"--{name}", action="store_true", help=text)
                continue
            default = getattr(DEFAULTS, name.replace("-", "_"))
            is_list = name in ("routing-key-headers", "cors-allowed-origins") or kind is labels
            text += f" (default: {' '.join(default) if is_list else default})" if default else ""
            action = "append" if name in REPEATABLE else "store"
            value = VALUE_NAMES.get(name) or VALUE_NAMES.get(name.rpartition("-")[2], "N")
            add(f"--{name}", action=action, type=kind, nargs="*" if is_list else None, metavar=value, help=text)
    return parser


def parse_options(argv: Sequence[str]) -> Options:
    parser = make_parser()
    parsed, router_flags = parser.parse_known_args([in_our_spelling(word) for word in argv])
    given = vars(parsed)
    given.pop("dp_aware", None)
    if "api_key" not in given and "RADIXLIB_API_KEY" in os.environ:
        given["api_key"] = [os.environ["RADIXLIB_API_KEY"]]
    if "RADIXLIB_WORKER_API_KEY" in os.environ:
        given.setdefault("worker_api_key", os.environ["RADIXLIB_WORKER_API_KEY"])
    if "RADIXLIB_TENANT_API_KEYS" in os.environ:
        given.setdefault("tenant_api_key", re.split(r"[,\n]+", os.environ["RADIXLIB_TENANT_API_KEYS"].strip(", \n")))
    if "prometheus_host" in given:
        given.setdefault("prometheus_port", GATEWAY_PROMETHEUS_PORT)
    if given.get("max_concurrent_requests") == -1:  # the gateway's word for its default
        del given["max_concurrent_requests"]
    if "load_monitor_interval" in given:  # it sets a report's life too
        router_flags += ["--load-monitor-interval", str(given["load_monitor_interval"])]
    if "queue" not in given:  # these are then named in the warning
        unused = [name for name in ("queue_size", "queue_timeout_secs") if given.pop(name, None) is not None]
        router_flags += [f"--{name}" for name in unused]
    if "service_discovery" not in given:
        router_flags += [f"--{name}" for name in given if name.endswith("selector") or "discovery" in name]
    if given.get("max_payload_size", 0) > DEFAULTS.max_buffered_size:
        given.setdefault("max_buffered_size", given["max_payload_size"])
    aliases = set(given.pop("model_alias", ()))
    options = Options(**given, model_alias=dict(aliases), router_flags=router_flags)
    if len(options.model_alias) < len(aliases):
        parser.error("--model-alias gives one name to two models")
    if not all(options.selectors.values()):
        parser.error("--service-discovery needs --selector, or both --prefill-selector and --decode-selector")
    if options.queue and not options.queue_size:
        parser.error("--queue needs a --queue-size of at least 1")
    if options.max_buffered_size < options.max_payload_size:
        parser.error(f"--max-buffered-size must be at least --max-payload-size, {options.max_payload_size:,}")
    if options.relay_threads and sys.platform != "linux":
        parser.error("--relay-threads needs Linux")
    if (options.tls_cert_path is None) != (options.tls_key_path is None):
        parser.error("--tls-cert-path and --tls-key-path go together")
    if options.kv_replay_port is not None and options.kv_events_port is None:
        parser.error("--kv-replay-port needs --kv-events-port")
    if not options.health_check_endpoint.startswith("/"):
        parser.error(f"--health-check-endpoint must start with a slash, not {options.health_check_endpoint!r}")
    # An empty key is nearly always a shell variable that was not set, and must not open the server to all.
    if not all(key and key.isprintable() for key in [*options.api_key, given.get("worker_api_key", "unset")]):
        parser.error("the API key is empty, or has a control character")
    return options


def in_our_spelling(word: str) -> str:
    """The gateway's flags may have underscores, and the prefix `--router-`."""
    flag, equals, value = word.partition("=")
    name = flag[2:].replace("_", "-").removeprefix("router-")
    is_ours = flag.startswith("--") and any(name == row[0] for flags in FLAGS.values() for row in flags)
    return f"--{name}{equals}{value}" if is_ours else word
