"""Watches one engine: probes its health, and reads what it tells."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeAlias

from radixlib.serve._messages import WorkerConnectionError
from radixlib.serve._workers.engines import read_models
from radixlib.serve._workers.engines.base import SHAPE_ERRORS, Facts, Reader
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
        self.base_url, self._get_page, self._options, self._on_news = base_url, get_page, options, on_news
        self.healthy = True
        self.facts = Facts()
        self.was_read = False  # it has said what it serves, or that it does not tell
        self.is_identified = False  # and it has not been away since, so it is still the same engine
        self.has_fresh_load = False
        self.looked = asyncio.Event()  # set after the first probe and the first reading
        self.doubted = asyncio.Event()  # asks for a probe ahead of time
        self._streak = 0  # probes in a row that disagree with `healthy`
        self._was_gone = False
        self._complaints: dict[object, str] = {}  # the latest about each page

    async def run(self) -> None:
        if self._options.disable_health_check:
            await self._read()
            self.looked.set()
            await self._keep_reading()
        await asyncio.gather(self._probe(), self._read())
        self.looked.set()
        await asyncio.gather(self._keep_probing(), self._keep_reading())

    async def _keep_probing(self) -> None:
        interval = self._options.health_check_interval_secs
        pause = min(interval, QUICK_PROBE_SECONDS)
        while True:
            await asyncio.sleep(pause)
            if self.healthy:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self.doubted.wait(), interval - pause)
            self.doubted.clear()
            await self._probe()

    async def _keep_reading(self) -> None:
        while True:
            await asyncio.sleep(self._options.load_monitor_interval)
            if self.healthy:
                await self._read()

    async def _probe(self) -> None:
        options = self._options
        try:
            status, _ = await self._get(options.health_check_endpoint)
            trouble = None if 200 <= status < 300 else f"{options.health_check_endpoint} answered {status}"
            is_certain = not self.looked.is_set()  # it is still loading its model
        except WorkerConnectionError as error:
            is_certain = error.is_refusal
            trouble = "it refuses connections" if is_certain else f"its probe failed ({error})"
        self._streak = 0 if (trouble is None) == self.healthy else self._streak + 1
        if self.healthy and trouble and (is_certain or self._streak >= options.health_failure_threshold):
            logger.warning("%s is out: %s", self.base_url, trouble)
            self.healthy, self.is_identified, self._streak = False, False, 0
            self._on_news(self, False)
        elif not self.healthy and self._streak >= options.health_success_threshold:
            await self._read()  # before it takes requests, which a restart noticed later would wipe from the index
            logger.info("%s is back", self.base_url)
            self.healthy, self._streak = True, 0
            self._on_news(self, False)

    async def _read(self) -> None:
        """Each page is read on its own. What one that fails said before still stands, apart from the load."""
        earlier, was_gone = self.facts, self._was_gone
        listed = await self._read_page(read_models, earlier, if_garbled=earlier if self.is_identified else Facts())
        facts, has_fresh_load = listed or earlier, False
        for reader in facts.engine.pages():
            renewed = await self._read_page(reader, facts)
            has_fresh_load |= renewed is not None and renewed is not facts
            facts = renewed or facts
        if listed is not None:
            self._was_gone, self.was_read, self.is_identified = False, True, True
        # An engine that names its process is believed. Any other has restarted if its port was ever closed.
        restarted = facts.is_restart_of(earlier) or (was_gone and listed is not None and facts.process is None)
        if restarted and earlier != Facts():
            logger.info("%s has restarted, so its cache is empty", self.base_url)
        self.facts, self.has_fresh_load = facts, has_fresh_load
        self._on_news(self, restarted)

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
            what = "models" if reader is read_models else "load"
            logger.warning("cannot read the %s of %s: %s", what, self.base_url, complaint)

    async def _fetch(self, path: str) -> bytes | None:
        status, body = await self._get(path)
        if status in (401, 403):
            raise PageError(f"{path} wants a key; give it with --api-key")
        if status in (408, 429) or (status >= 500 and status != 501):
            raise PageError(f"{path} answered {status}")
        return body if status == 200 else None

    async def _get(self, path: str) -> tuple[int, bytes]:
        try:
            return await self._get_page(self.base_url.rstrip("/") + path)
        except WorkerConnectionError as error:
            if error.is_refusal:
                self._was_gone, self.is_identified = True, False
            raise
