"""The process: its start, its signals and its end."""

import asyncio
import gc
import logging
import os
import signal
import socket
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress

from radixlib import ConfigError, Router
from radixlib.routing._launch.flags import config_of_flags, refuse_unmet_protection
from radixlib.serve._flags import parse_options
from radixlib.serve._server import Server
from radixlib.serve.options import Options

try:
    from uvloop import new_event_loop  # it takes about a fifth less CPU for a request
except ModuleNotFoundError:
    from asyncio import new_event_loop  # type: ignore[assignment]

logger = logging.getLogger("radixlib.serve")


def main(argv: Sequence[str] | None = None) -> int:
    """Run `radixlib serve` with these arguments until SIGTERM or SIGINT, and return the exit status."""
    options = parse_options(sys.argv[1:] if argv is None else argv)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("radixlib").setLevel(options.log_level.upper())
    raise_open_file_limit()
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            router = make_router(options)
        for warning in caught:
            logger.warning("%s", warning.message)
        run(router, options)
    except (ConfigError, ModuleNotFoundError, OSError) as error:
        print(f"radixlib serve: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:  # before it listened
        return 130
    return 0


def make_router(options: Options, clock: Callable[[], float] = time.monotonic) -> Router:
    refuse_unmet_protection(options.router_flags)
    replica = None if options.sync is None else f"{socket.gethostname()}:{os.getpid()}"
    return Router.from_config(config_of_flags(options.router_flags, options.config or {}), clock=clock, replica=replica)


def run(router: Router, options: Options) -> None:
    gc.freeze()  # or each full collection would walk every module's objects, with all streams waiting
    gc.set_threshold(10_000)  # nearly all of a request's objects are freed by their counts
    with asyncio.Runner(loop_factory=new_event_loop) as runner:
        runner.run(serve(router, options))


async def serve(router: Router, options: Options) -> None:
    loop = asyncio.get_running_loop()
    stops: asyncio.Queue[None] = asyncio.Queue()
    loop.add_signal_handler(signal.SIGHUP, logger.warning, "ignored a SIGHUP that came during the start")
    async with Server(router, options) as server:
        loop.add_signal_handler(signal.SIGHUP, reload, server, options)
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, stops.put_nowait, None)
        policy = router.policies.default_policy.name
        print(f"Serving on {server.url} with {len(router.workers)} worker(s) under {policy}", flush=True)
        if server.metrics_url is not None:
            logger.info("metrics are at %s/metrics", server.metrics_url)
        await stops.get()
        logger.info("stopping once %d open request(s) have ended; signal again to stop now", server.in_flight)
        ends = [asyncio.create_task(server.drain()), asyncio.create_task(stops.get())]
        await asyncio.wait(ends, timeout=options.shutdown_grace_period_secs, return_when=asyncio.FIRST_COMPLETED)
        for task in ends:
            task.cancel()


def reload(server: Server, options: Options) -> None:
    """Read the configuration again. One that is wrong changes nothing."""
    try:
        with warnings.catch_warnings(action="ignore"):  # they were given at the start
            wanted = make_router(options)
        server.reload(wanted.workers)
    except (ConfigError, ModuleNotFoundError) as error:
        logger.error("the configuration was not reloaded: %s", error)
        return
    server.router.policies.copy_from(wanted.policies)
    logger.info("reloaded the configuration: %d worker(s)", len(server.router.workers))


def raise_open_file_limit() -> None:
    """Each request holds two or three sockets, and the usual soft limit is 1,024."""
    import resource

    with suppress(ValueError, OSError):
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
