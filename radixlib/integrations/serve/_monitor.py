"""Watches one engine: probes its health, and reads what it tells."""

import argparse
import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

import aiohttp

from radixlib.integrations.serve._connections import NETWORK_ERRORS
from radixlib.integrations.serve._engines import Facts, read_facts

logger = logging.getLogger("radixlib.serve")

QUICK_PROBE_SECONDS = 1  # between the probes of a worker that is out, or on which requests fail


class Monitor:
    """`on_news(monitor, restarted)` is called when the engine's health changes, and after each reading."""

    def __init__(
        self,
        base_url: str,
        session: aiohttp.ClientSession,
        options: argparse.Namespace,
        on_news: Callable[["Monitor", bool], None],
    ) -> None:
        self.base_url, self._session, self._options, self._on_news = base_url, session, options, on_news
        self.healthy = True
        self.facts = Facts()
        self.has_fresh_load = False
        self.looked = asyncio.Event()  # set after the first probe and the first reading
        self.doubted = asyncio.Event()  # asks for a probe ahead of time
        self._streak = 0  # probes in a row that disagree with `healthy`
        self._was_gone = False
        self._complaint: str | None = None
        self._timeout = aiohttp.ClientTimeout(total=options.health_check_timeout_secs)
        self._headers = {"Authorization": f"Bearer {options.api_key}"} if options.api_key else {}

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
        except NETWORK_ERRORS as error:
            is_certain = is_refusal(error)
            trouble = "it refuses connections" if is_certain else f"its probe failed ({type(error).__name__})"
        self._streak = 0 if (trouble is None) == self.healthy else self._streak + 1
        if self.healthy and trouble and (is_certain or self._streak >= options.health_failure_threshold):
            logger.warning("%s is out: %s", self.base_url, trouble)
            self.healthy, self._streak = False, 0
            self._on_news(self, False)
        elif not self.healthy and self._streak >= options.health_success_threshold:
            await self._read()  # before it takes requests, which a restart noticed later would wipe from the index
            logger.info("%s is back", self.base_url)
            self.healthy, self._streak = True, 0
            self._on_news(self, False)

    async def _read(self) -> None:
        try:
            facts = await read_facts(self._fetch)
        except (*NETWORK_ERRORS, ValueError) as error:
            if isinstance(error, ValueError) and self._complaint != str(error):
                self._complaint = str(error)
                logger.warning("cannot read the models and load of %s: %s", self.base_url, error)
            return
        # An engine that names its process is believed. Any other has restarted if its port was ever closed.
        restarted = facts.is_restart_of(self.facts) or (self._was_gone and facts.process is None)
        if restarted and self.facts != Facts():
            logger.info("%s has restarted, so its cache is empty", self.base_url)
        self.facts, self._was_gone, self.has_fresh_load = facts, False, True
        self._on_news(self, restarted)

    async def _fetch(self, path: str) -> bytes | None:
        status, body = await self._get(path)
        if status in (401, 403) and self._complaint != "key":
            self._complaint = "key"
            logger.warning("%s wants a key for %s; give it with --api-key", self.base_url, path)
        if status >= 500 and status != 501:
            raise aiohttp.ClientError  # not now; what was read before still stands
        return body if status == 200 else None

    async def _get(self, path: str) -> tuple[int, bytes]:
        url = self.base_url.rstrip("/") + path
        try:
            async with self._session.get(
                url, headers=self._headers, timeout=self._timeout, allow_redirects=False
            ) as reply:
                return reply.status, await reply.read()
        except aiohttp.ClientError as error:
            self._was_gone |= is_refusal(error)
            raise


def is_refusal(error: BaseException) -> bool:
    return isinstance(error, aiohttp.ClientConnectorError) and isinstance(error.os_error, ConnectionRefusedError)
