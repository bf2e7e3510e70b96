"""Watches one engine: probes its health, and reads what it tells."""

import asyncio
import itertools
import logging
import math
import random
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import TypeAlias

from radixlib import Worker
from radixlib.serve._messages import WorkerConnectionError
from radixlib.serve._workers.engines import read_models
from radixlib.serve._workers.engines.base import SHAPE_ERRORS, Facts, Reader, Setup
from radixlib.serve.options import Options

# The status and the body at a URL. Raises `WorkerConnectionError`.
GetPage: TypeAlias = Callable[[str], Awaitable[tuple[int, bytes]]]

logger = logging.getLogger("radixlib.serve")

QUICK_PROBE_SECONDS = 1  # between the probes of a worker that is out, or on which requests fail


class PageError(Exception):
    """The engine has the page, and does not give it now."""


class Monitor:
    """`on_news(monitor, restarted)` is called when the engine's health changes, and after each reading."""

    def __init__(
        self,
        base_url: str,
        get_page: GetPage,
        options: Options,
        on_news: Callable[["Monitor", bool], None],
    ) -> None:
        self.base_url, self.get_page, self._options, self._on_news = base_url, get_page, options, on_news
        self.healthy = True
        self.is_slow = False  # it is out only because its probes time out, as they do in a long prefill
        self.workers: list[Worker] = []
        self.worked_at = -math.inf  # when its pages last showed it at work, by the loop's clock
        self.stood_still_at = -math.inf  # when its own counters last showed that it had done nothing
        self.on_sleep: set[Callable[[], None]] = set()
        self.facts = Facts()
        self.was_read = False  # it has said what it serves, or that it does not tell
        self.is_identified = False  # and it has not been away since, so it is still the same engine
        self.has_fresh_load = False
        self.looked = asyncio.Event()  # set after the first probe and the first reading
        self.doubted = asyncio.Event()  # asks for a probe ahead of time
        self._streak = 0  # probes in a row that disagree with `healthy`
        self._was_gone = False
        self._complaints: dict[object, str] = {}  # the latest about each page

    async def run(self, delay: float = 0) -> None:
        await asyncio.sleep(delay)
        probes = not self._options.disable_health_check
        await (asyncio.gather(self._probe(), self._read()) if probes else self._read())
        if not self.facts.models and self.base_url.rstrip("/").endswith("/v1"):
            logger.warning("%s lists no model; a worker's URL is the engine's root, without /v1", self.base_url)
        self.looked.set()
        await (asyncio.gather(self._keep_probing(), self._keep_reading()) if probes else self._keep_reading())

    async def refresh_models(self) -> None:
        """Ahead of the next reading."""
        if self.healthy and self.is_identified:
            listed = await self._read_page(read_models, self.facts)
            if listed is not None and listed.engine is self.facts.engine:
                self.facts = replace(self.facts, models=listed.models)
                self._on_news(self, False)

    async def is_gone(self) -> bool:
        """Whether it fails a probe that is made now."""
        try:
            return not 200 <= (await self._get(self._options.health_check_endpoint))[0] < 300
        except WorkerConnectionError as error:
            return not (error.is_own_fault or error.is_timeout)

    def warn_once(self, warning: str) -> None:
        if self._complaints.get(warning) is None:
            self._complaints[warning] = warning
            logger.warning("%s: %s", self.base_url, warning)

    async def _keep_probing(self) -> None:
        interval = self._options.health_check_interval_secs
        pause = min(interval, QUICK_PROBE_SECONDS)
        for share in spread_out():
            await asyncio.sleep(pause * share)
            if self.healthy:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self.doubted.wait(), (interval - pause) * share)
            self.doubted.clear()
            await self._probe()

    async def _keep_reading(self) -> None:
        for share in spread_out():
            await asyncio.sleep(self._options.load_monitor_interval * share)
            if self.healthy or self.is_slow:
                await self._read()

    async def _probe(self) -> None:
        options, is_first, is_slow = self._options, not self.looked.is_set(), False
        started = asyncio.get_running_loop().time()
        try:
            status, _ = await self._get(options.health_check_endpoint)
            trouble = None if 200 <= status < 300 else f"{options.health_check_endpoint} answered {status}"
            is_certain = is_first  # it is still loading its model
        except WorkerConnectionError as error:
            if error.is_own_fault or (error.is_timeout and self.worked_at > started):
                return
            is_certain, is_slow = error.is_refusal or is_first, error.is_timeout and self.is_identified
            trouble = "it refuses connections" if error.is_refusal else f"its probe failed ({error})"
        self._streak = 0 if (trouble is None) == self.healthy else self._streak + 1
        if self.healthy and trouble and (is_certain or self._streak >= options.health_failure_threshold):
            logger.warning("%s is out: %s", self.base_url, trouble)
            self.healthy, self.is_slow, self.is_identified, self._streak = False, is_slow, is_slow, 0
            self._on_news(self, False)
        elif self.is_slow and trouble and not is_slow:
            self.is_slow = self.is_identified = False
            self._on_news(self, False)
        elif not self.healthy and self._streak >= options.health_success_threshold:
            await self._read()  # before it takes requests, which a restart noticed later would wipe from the index
            logger.info("%s is back", self.base_url)
            self.healthy, self.is_slow, self._streak = True, False, 0
            self._on_news(self, False)

    async def _read(self) -> None:
        """Each page is read on its own. What one that fails said before still stands, apart from the load."""
        earlier, was_gone = self.facts, self._was_gone
        listed = await self._read_page(read_models, earlier, if_garbled=earlier if self.is_identified else Facts())
        facts, has_fresh_load, is_whole = listed or earlier, False, listed is not None
        is_in_use = not self._options.disable_load_monitoring and any(worker.load for worker in self.workers)
        for reader in facts.engine.pages(is_in_use=is_in_use):
            renewed = await self._read_page(reader, facts)
            has_fresh_load |= renewed is not None and renewed is not facts
            facts, is_whole = renewed or facts, is_whole and renewed is not None
        if listed is not None:
            self._was_gone, self.was_read, self.is_identified = False, True, True
        # An engine that names its process is believed. Any other has restarted if its port was ever closed.
        restarted = facts.is_restart_of(earlier) or (was_gone and listed is not None and facts.process is None)
        if restarted or was_gone:
            facts = replace(facts, setup=None)
        if facts.setup is None and listed is not None:
            facts = await self._read_page(facts.engine.read_setup, facts, replace(facts, setup=Setup())) or facts
        if restarted and earlier != Facts():
            logger.info("%s has restarted, so its cache is empty", self.base_url)
        elif facts.has_worked_since(earlier):
            self.worked_at = asyncio.get_running_loop().time()
        elif is_whole and facts.progress is not None:
            self.stood_still_at = asyncio.get_running_loop().time()
        self.facts, self.has_fresh_load = facts, has_fresh_load
        if is_whole:
            self._advise()
        if facts.is_asleep != earlier.is_asleep:
            logger.info("%s %s", self.base_url, "is asleep, and out until it wakes" if facts.is_asleep else "is awake")
        self._on_news(self, restarted or (facts.is_asleep and not earlier.is_asleep))  # sleep empties its cache too
        for give_up in list(self.on_sleep) if facts.is_asleep else ():
            give_up()

    def _advise(self) -> None:
        """What is not known of an engine is said, once, unless the user has made up for it."""
        engine = self.facts.engine
        advice = engine.advice(self.facts)
        if advice is not None and not self._options.capacity and self._complaints.get(engine) != advice:
            self._complaints[engine] = advice
            logger.log(logging.INFO if self.facts.ranks else logging.WARNING, "%s: %s", self.base_url, advice)

    async def _read_page(self, reader: Reader, facts: Facts, if_garbled: Facts | None = None) -> Facts | None:
        try:
            return await reader(self._fetch, facts)
        except PageError as error:
            self._complain(reader, str(error))
        except WorkerConnectionError:
            pass
        except SHAPE_ERRORS as error:
            self._complain(reader, f"an answer has an unknown shape: {error!r}")
            return if_garbled
        return None

    def _complain(self, reader: Reader, complaint: str) -> None:
        if self.healthy and self._complaints.get(reader) != complaint:
            self._complaints[reader] = complaint
            what = "models" if reader is read_models else "settings" if reader.__name__ == "read_setup" else "load"
            logger.warning("cannot read the %s of %s: %s", what, self.base_url, complaint)

    async def _fetch(self, path: str) -> bytes | None:
        status, body = await self._get(path)
        if status in (401, 403):
            raise PageError(f"{path} wants a key; give it with --worker-api-key")
        if status in (408, 429) or (status >= 500 and status != 501):
            raise PageError(f"{path} answered {status}")
        return body if status == 200 else None

    async def _get(self, path: str) -> tuple[int, bytes]:
        try:
            return await self.get_page(self.base_url.rstrip("/") + path)
        except WorkerConnectionError as error:
            if error.is_refusal:
                self._was_gone, self.is_identified = True, False
            raise


def spread_out() -> Iterator[float]:
    """The share of an interval to wait each time. A large fleet's polls would stall the loop if they came together."""
    return itertools.chain([random.uniform(0.2, 1)], itertools.repeat(1.0))
