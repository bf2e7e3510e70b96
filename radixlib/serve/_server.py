"""The server's parts, put together, started and stopped."""

import asyncio
from collections.abc import Iterable
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Self

from radixlib import ConfigError, Router, Worker
from radixlib.serve._http.api_server import ApiServer
from radixlib.serve._http.clients import Listener
from radixlib.serve._http.pages import PageClient
from radixlib.serve._http.relay import Relay, default_threads
from radixlib.serve._http.tls import load_certificate, server_context
from radixlib.serve._http.workers import Connections
from radixlib.serve._requests.handler import Handler
from radixlib.serve._requests.keys import Keys
from radixlib.serve._requests.request_log import RequestLog
from radixlib.serve._workers.discovery.kubernetes import PodWatch
from radixlib.serve._workers.discovery.listed import Entry, entries_of
from radixlib.serve._workers.roster import Roster
from radixlib.serve.options import Options

WARM_UP_SECONDS = 5


class Server:
    """Listens inside an `async with` block, in front of the workers that `router` has."""

    def __init__(self, router: Router, options: Options) -> None:
        self.router, self._options = router, options
        self._tls = None if options.tls_files is None else server_context(*options.tls_files)
        keys = Keys(options)
        self._listed: list[Entry] = []
        self.watches: list[PodWatch] = []
        if options.selectors:
            get_pods = ApiServer(Path(options.kube_service_account), options.service_discovery_namespace).get_pods
            self.watches = [PodWatch(role, get_pods, options, self._configure) for role in options.selectors]
        self._connections = Connections(options.connect_timeout_secs)
        self._page_client = PageClient(options.worker_key, options.health_check_timeout_secs)
        self.roster = Roster(router, self._page_client.get, options)
        self._handler = Handler(router, self.roster, self._connections, keys, options)
        self._handler.pages.knows_workers = lambda: all(watch.has_listed for watch in self.watches)
        self._clients, self._scrapers = Listener(self._handler.handle), Listener(self._handler.pages.handle_scrape)

    async def __aenter__(self) -> Self:
        options = self._options
        async with AsyncExitStack() as started:
            started.callback(self._connections.close)
            if threads := default_threads() if options.relay_threads is None else options.relay_threads:
                relay = self._connections.relay = Relay(threads)
                self._handler.metrics.add_reading("streams_relayed", "Streams in the relay threads.", relay.__len__)
            started.push_async_callback(self._page_client.close)
            started.push_async_callback(self.roster.close)
            if options.request_log is not None:
                log = self._handler.ledger.log = RequestLog(options.request_log)
                started.push_async_callback(asyncio.to_thread, log.file.close)
                started.callback(self._handler.ledger.settle)
                text = "Lines that the request log had no room for."
                self._handler.metrics.add_reading("request_log_dropped_total", text, lambda: log.file.dropped)
            self.set_workers(self.router.workers)
            for watch in self.watches:
                started.push_async_callback(stop, asyncio.create_task(watch.run()))
            await asyncio.gather(*(watch.asked.wait() for watch in self.watches))
            await self.roster.wait_for_first_look()
            if options.sync is not None:
                await self._join_replicas(options.sync, started)
            if options.prometheus_port is not None:
                started.push_async_callback(self._scrapers.close)
                await self._scrapers.start(options.prometheus_host, options.prometheus_port)
            started.push_async_callback(self._clients.close)
            await self._clients.start(options.host, options.port, self._tls)
            self._started = started.pop_all()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._started.aclose()

    @property
    def url(self) -> str | None:
        return self._clients.url

    @property
    def metrics_url(self) -> str | None:
        return self._scrapers.url

    @property
    def in_flight(self) -> int:
        return self._handler.in_flight

    @property
    def waiting(self) -> int:
        return self._handler.placer.waiting

    def set_workers(self, workers: Iterable[Worker]) -> None:
        """Besides the Pods."""
        self._listed = entries_of(workers, self._options)
        self._configure()

    def reload(self, workers: Iterable[Worker]) -> None:
        """With the tenants' keys and the certificate. Raises `ConfigError` before it changes anything."""
        keys, files = Keys(self._options), self._options.tls_files
        if files is not None:
            server_context(*files)  # a failure would leave the one in use half changed
        self.set_workers(workers)
        self._handler.keys = keys
        if self._tls is not None and files is not None:
            load_certificate(self._tls, *files)

    async def drain(self) -> None:
        """Take no more requests, and wait for those that are open."""
        drained = self._handler.drain()
        await self._clients.stop_accepting()
        await drained.wait()

    def _configure(self) -> None:
        self.roster.configure([*(entry for watch in self.watches for entry in watch.entries), *self._listed])

    async def _join_replicas(self, url: str, started: AsyncExitStack) -> None:
        """Once the workers' ranks are known, since what the others have stored of an unknown worker is dropped."""
        from radixlib.integrations.redis_sync import RedisSync  # it needs another extra

        try:
            sync = RedisSync(self.router, url, key=self._options.sync_key)
        except ValueError:  # its text may quote a password
            raise ConfigError("--sync must be a URL such as redis://host:6379/0") from None
        started.push_async_callback(asyncio.to_thread, sync.close)
        self._handler.metrics.add_reading("sync_connected", "1 while Redis answers.", lambda: sync.stats()["connected"])
        await asyncio.to_thread(sync.wait_until_warm, WARM_UP_SECONDS)


async def stop(task: asyncio.Task[None]) -> None:
    task.cancel()
    await asyncio.wait([task])
