"""The server's own flags. The rest of a launch line is the router's."""

import argparse
import math
import os
from collections.abc import Callable, Sequence
from functools import partial

DEFAULT_MAX_IN_FLIGHT = 4096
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


def token_count(word: str) -> int:
    """`200000`, `200k` or `1.5M`, as `radixlib plan` writes it."""
    return round(number(lambda _: float(word.lower().replace("k", "e3").replace("m", "e6")), 1, 2**40)(word))


def alias(word: str) -> tuple[str, str]:
    name, _, model = word.partition("=")
    if not (name and model):
        raise argparse.ArgumentTypeError(f"must be ALIAS=MODEL, not {word!r}")
    return name, model


SECONDS = number(float, 0.001)
COUNT = number(int, 1)
PORT = number(int, 0, 65535)

# Each row: the flag, how to read its value (None for a switch), its default, and its help.
Flag = tuple[str, Callable[[str], object] | None, object, str]
FLAGS: dict[str, list[Flag]] = {
    "fleet": [
        ("config", str, None, "a TOML or JSON file of workers and policies, read again on SIGHUP"),
        ("capacity", token_count, None, "each worker's KV cache, such as 500k, in place of what it or the file says"),
        ("model-alias", alias, None, "another name that clients may use for a model; repeat it for more"),
        ("media-tokens", number(int, 4, 2**16), 900, "the tokens that an image, a sound or a file counts for"),
        ("routing-key-headers", str, ["X-SMG-Routing-Key"], "the headers that hold a session's key"),
        ("kv-events-port", PORT, None, "follow KV events, which each worker publishes on this port of its host"),
        ("kv-replay-port", PORT, None, "the port at which each worker replays KV events"),
        ("dp-aware", None, False, "always on: each data-parallel rank is a worker"),
    ],
    "clients": [
        ("host", str, "127.0.0.1", "the address to listen on"),
        ("port", PORT, 30000, "the port to listen on; 0 picks a free one"),
        ("api-key", str, None, "a key for clients, or RADIXLIB_API_KEY; repeat it for more; workers get the first"),
        ("prometheus-port", PORT, None, "also serve /metrics on this port, with no key"),
        ("prometheus-host", str, None, "the address for that port, if not 127.0.0.1"),
        ("max-payload-size", COUNT, 32 * 2**20, "bytes in a request's body; more gets 413"),
        ("max-concurrent-requests", number(int, -1), DEFAULT_MAX_IN_FLIGHT, "more get 429; 0 is no limit"),
        ("shutdown-grace-period-secs", number(float, 0), 180, "how long open requests may go on after SIGTERM"),
        ("log-level", str.lower, "info", "debug, info, warn or error"),
    ],
    "the queue and replicas": [
        ("queue", None, False, "hold requests here until a worker is ready for them, the least work first"),
        ("queue-size", number(int, 0), 10_000, "with --queue, the requests that may wait; more get 429"),
        ("queue-timeout-secs", SECONDS, 600, "with --queue, the longest that a request is held"),
        ("sync", str, None, "the URL of a Redis server through which replicas of this server share their routes"),
        ("sync-key", str, "radixlib", "the name under which they do so; give each fleet its own"),
    ],
    "timeouts and retries": [
        ("request-timeout-secs", SECONDS, 1800, "the longest that a whole request may take"),
        ("token-timeout-secs", SECONDS, 300, "the longest wait for a stream's first token, and for each later chunk"),
        ("retry-max-retries", number(int, 0), 5, "attempts in all, the first included"),
        ("retry-initial-backoff-ms", number(float, 0), 50, "the first wait before a worker is asked a second time"),
        ("retry-backoff-multiplier", number(float, 1), 1.5, "how much each such wait grows"),
        ("retry-max-backoff-ms", number(float, 0), 30_000, "the longest such wait"),
        ("retry-jitter-factor", number(float, 0, 1), 0.2, "the share by which a wait varies at random"),
        ("disable-retries", None, False, "make one attempt only"),
    ],
    "watching workers": [
        ("health-check-endpoint", str, "/health", "the path to probe"),
        ("health-check-interval-secs", SECONDS, 10, "the time between two probes"),
        ("health-check-timeout-secs", SECONDS, 5, "how long a probe may take"),
        ("health-failure-threshold", COUNT, 3, "failed probes in a row that take a worker out"),
        ("health-success-threshold", COUNT, 2, "good probes in a row that put it back"),
        ("disable-health-check", None, False, "never take a worker out for its probes"),
        ("load-monitor-interval", SECONDS, 5, "seconds between two readings of a worker's models and load"),
        ("disable-load-monitoring", None, False, "do not use the load that workers report"),
    ],
}
# How --help shows a value, by the last word of its flag. The others are numbers.
VALUE_NAMES = {"config": "FILE", "capacity": "TOKENS", "headers": "NAME", "host": "ADDRESS", "port": "PORT"}
VALUE_NAMES |= {"key": "KEY", "level": "LEVEL", "sync": "URL", "endpoint": "PATH", "secs": "SECONDS", "ms": "MS"}
VALUE_NAMES |= {"alias": "ALIAS=MODEL"}
REPEATABLE = ("api-key", "model-alias")
LOG_LEVELS = {"trace": "DEBUG", "debug": "DEBUG", "info": "INFO", "warn": "WARNING", "error": "ERROR"}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="radixlib serve",
        usage="%(prog)s (--worker-urls URL... | --config FILE) [options]",
        description=DESCRIPTION,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    for title, flags in FLAGS.items():
        group = parser.add_argument_group(title)
        for name, kind, default, text in flags:
            if kind is None:
                group.add_argument(f"--{name}", action="store_true", help=text)
            else:
                nargs, shown = ("*", " ".join(default)) if isinstance(default, list) else (None, default)
                text += "" if default is None else f" (default: {shown})"
                value = VALUE_NAMES.get(name.rpartition("-")[2], "N")
                add = partial(group.add_argument, action="append" if name in REPEATABLE else "store")
                add(f"--{name}", type=kind, default=default, nargs=nargs, metavar=value, help=text)
    return parser


def parse_options(argv: Sequence[str]) -> argparse.Namespace:
    """The server's options, with the words that are left for the router as `router_flags`."""
    parser = make_parser()
    words = [in_our_spelling(word) for word in argv]
    options, router_flags = parser.parse_known_args(words)
    if options.log_level.removesuffix("ing") not in LOG_LEVELS:
        parser.error(f"--log-level must be debug, info, warn or error, not {options.log_level!r}")
    options.log_level = LOG_LEVELS[options.log_level.removesuffix("ing")]
    if options.queue and not options.queue_size:
        parser.error("--queue needs a --queue-size of at least 1")
    if options.kv_replay_port is not None and options.kv_events_port is None:
        parser.error("--kv-replay-port needs --kv-events-port")
    if not options.health_check_endpoint.startswith("/"):
        parser.error(f"--health-check-endpoint must start with a slash, not {options.health_check_endpoint!r}")
    options.api_keys = options.api_key or [key for key in [os.environ.get("RADIXLIB_API_KEY")] if key is not None]
    # An empty key is nearly always a shell variable that was not set, and must not open the server to all.
    if not all(key and key.isprintable() for key in options.api_keys):
        parser.error("the API key is empty, or has a control character")
    options.api_key = next(iter(options.api_keys), None)
    options.aliases = dict(options.model_alias or ())
    if len(options.aliases) < len(set(options.model_alias or ())):
        parser.error("--model-alias gives one name to two models")
    if options.prometheus_host is not None and options.prometheus_port is None:
        options.prometheus_port = GATEWAY_PROMETHEUS_PORT
    if options.max_concurrent_requests < 0:
        options.max_concurrent_requests = DEFAULT_MAX_IN_FLIGHT
    if any(word.partition("=")[0] == "--load-monitor-interval" for word in words):
        router_flags += ["--load-monitor-interval", str(options.load_monitor_interval)]  # it sets a report's life too
    for name in ("queue_size", "queue_timeout_secs"):
        if not options.queue and getattr(options, name) != parser.get_default(name):
            router_flags.append(f"--{name}")  # to be named in the warning
            setattr(options, name, parser.get_default(name))
    options.router_flags = router_flags
    return options


def in_our_spelling(word: str) -> str:
    """The gateway's flags may have underscores, and the prefix `--router-`."""
    flag, equals, value = word.partition("=")
    name = flag[2:].replace("_", "-").removeprefix("router-")
    is_ours = flag.startswith("--") and any(name == row[0] for flags in FLAGS.values() for row in flags)
    return f"--{name}{equals}{value}" if is_ours else word
