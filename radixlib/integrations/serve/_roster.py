"""Keeps the router's workers in step with the configuration, and with what their engines tell."""

import argparse
import asyncio
import logging
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import aiohttp
from yarl import URL

from radixlib import ConfigError, RadixError, Role, Router, Worker
from radixlib.integrations.serve._catalog import Catalog, Listing
from radixlib.integrations.serve._connections import IDLE_SECONDS
from radixlib.integrations.serve._engines import Rank
from radixlib.integrations.serve._monitor import Monitor

if TYPE_CHECKING:
    from radixlib.integrations.subscriber import EventSubscriber

logger = logging.getLogger("radixlib.serve")


@dataclass(slots=True)
class Entry:
    """A configured worker. Two that are equal are the same worker, which keeps its index through a reload."""

    url: str
    base_url: str
    rank: int | None
    role: Role
    model: str | None
    bootstrap_port: int | None
    metadata: dict[str, Any]
    capacity: int | None = field(compare=False)
    max_load: int | None = field(compare=False)
    workers: list[Worker] = field(compare=False, default_factory=list)  # in the router: itself, or one for each rank


def entry_of(worker: Worker, options: argparse.Namespace) -> Entry:
    try:
        url = URL(worker.base_url)
    except ValueError:
        url = URL()
    if url.user is not None or url.password is not None:  # it would show in logs, metrics and /workers
        raise ConfigError(f"the URL of the worker at {url.host} holds a password; use --api-key")
    if url.scheme not in ("http", "https") or not url.host or url.query_string or url.fragment:
        raise ConfigError(f"a worker's URL must look like http://host:port, not {worker.url.partition('?')[0]!r}")
    ports = {"kv_events": options.kv_events_port, "kv_replay": options.kv_replay_port}
    endpoints = {
        key: f"tcp://{url.host_subcomponent}:{port + (worker.rank or 0)}" for key, port in ports.items() if port
    }
    identity = worker.url, worker.base_url, worker.rank, worker.role, worker.model, worker.bootstrap_port
    return Entry(*identity, {**endpoints, **worker.metadata}, options.capacity or worker.capacity, worker.max_load)


class Roster:
    def __init__(self, router: Router, options: argparse.Namespace) -> None:
        self._router, self._options = router, options
        self._session = aiohttp.ClientSession(  # the monitors'
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=IDLE_SECONDS), cookie_jar=aiohttp.DummyCookieJar()
        )
        self._entries: dict[str, list[Entry]] = {}  # by engine, since its ranks may be configured one by one
        self.monitors: dict[str, Monitor] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._subscriber: EventSubscriber | None = None
        self._names: dict[str, object] = {}  # by engine, what the catalog was made from
        self.catalog = Catalog([], options.aliases)

    def configure(self, workers: Iterable[Worker]) -> None:
        """Make these the workers. Those that stay keep their index, and those that go finish their requests."""
        entries = {worker.url: entry_of(worker, self._options) for worker in workers}
        if not entries:
            raise ConfigError("there are no workers; give --worker-urls, --prefill and --decode, or --config")
        if self._subscriber is None and any("kv_events" in entry.metadata for entry in entries.values()):
            from radixlib.integrations.subscriber import EventSubscriber  # it needs another extra

            self._subscriber = EventSubscriber(self._router)

        for old in [entry for group in self._entries.values() for entry in group]:
            if entries.get(old.url) == old:
                entries[old.url].workers = old.workers
            else:
                self._remove(old)
        self._entries = {}
        for entry in entries.values():
            self._entries.setdefault(entry.base_url, []).append(entry)
        for base_url in self.monitors.keys() - self._entries.keys():
            self.monitors.pop(base_url).looked.set()
            self._tasks.pop(base_url).cancel()
        for base_url in self._entries:
            if base_url not in self.monitors:
                self.monitors[base_url] = Monitor(base_url, self._session, self._options, self._apply)
                self._tasks[base_url] = asyncio.create_task(self.monitors[base_url].run())
            self._update(self.monitors[base_url], restarted=False)
        self._names.clear()
        self._make_catalog()

    async def wait_for_first_look(self) -> None:
        for monitor in list(self.monitors.values()):
            await monitor.looked.wait()

    def probe_soon(self, worker: Worker) -> None:
        if worker.base_url in self.monitors:
            self.monitors[worker.base_url].doubted.set()

    async def close(self) -> None:
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)
        await self._session.close()
        if self._subscriber is not None:
            self._subscriber.close()

    def _apply(self, monitor: Monitor, restarted: bool) -> None:
        try:
            self._update(monitor, restarted)
        except (TypeError, ValueError) as error:
            logger.warning("%s reports something that the router refuses: %s", monitor.base_url, error)
        cards = [(card["id"], card.get("parent"), card.get("root")) for card in monitor.facts.models]
        names = cards, monitor.facts.engine, monitor.was_read, len(monitor.facts.ranks)
        if restarted or self._names.get(monitor.base_url) != names:
            self._names[monitor.base_url] = names
            self._make_catalog()

    def _update(self, monitor: Monitor, restarted: bool) -> None:
        router, facts = self._router, monitor.facts
        reports_load = monitor.has_fresh_load and not self._options.disable_load_monitoring
        monitor.has_fresh_load = False
        for entry in self._entries[monitor.base_url]:
            # A rank that is missing from one reading has not gone: only a restart changes their number for the less.
            count = max(len(facts.ranks), 1 if restarted else len(entry.workers), 1) if entry.rank is None else 1
            if count != len(entry.workers):
                self._remove(entry)
                self._add(entry, count)
            elif restarted:
                for worker in entry.workers:
                    router.reset_worker(worker.url)
                self._follow(entry)
            for worker in entry.workers:
                number = worker.rank or 0
                rank = facts.ranks[number] if number < len(facts.ranks) else Rank()
                router.set_healthy(worker.url, monitor.healthy and (monitor.is_identified or entry.model is not None))
                router.set_max_load(worker.url, entry.max_load)
                if (capacity := entry.capacity or rank.capacity or worker.capacity) != worker.capacity:
                    router.set_capacity(worker.url, capacity)
                router.set_adapters(worker.url, facts.loaded_adapters)
                if reports_load:
                    usage = None if rank.kv_usage is None else min(rank.kv_usage, 1)
                    router.report_load(worker.url, rank.waiting_tokens, usage)

    def _add(self, entry: Entry, ranks: int) -> None:
        for url in [entry.url] if ranks == 1 else [f"{entry.url}@{rank}" for rank in range(ranks)]:
            worker = self._router.add_worker(url, entry.role, entry.model, None, entry.bootstrap_port, entry.metadata)
            entry.workers.append(worker)
        self._follow(entry)

    def _remove(self, entry: Entry) -> None:
        if self._subscriber is not None:
            self._subscriber.unsubscribe(entry.url)
        for worker in entry.workers:
            if worker.state not in ("draining", "removed"):
                self._router.remove_worker(worker.url)
        entry.workers = []

    def _follow(self, entry: Entry) -> None:
        if self._subscriber is None or "kv_events" not in entry.metadata:
            return
        try:
            self._subscriber.subscribe(
                entry.url,
                entry.metadata["kv_events"],
                replay_endpoint=entry.metadata.get("kv_replay"),
                topic=entry.metadata.get("kv_topic", ""),
                bind=entry.metadata.get("kv_bind", False),
                ranks=len(entry.workers) if len(entry.workers) > 1 else None,
            )
        except (RadixError, TypeError, ValueError) as error:
            logger.error("cannot follow the KV events of %s: %s", entry.url, error)

    def _make_catalog(self) -> None:
        listings = [
            Listing(worker, self.monitors[base_url].facts if self.monitors[base_url].was_read else None)
            for base_url, entries in self._entries.items()
            for entry in entries
            for worker in entry.workers
        ]
        unused_before, self.catalog = self.catalog.nameless, Catalog(listings, self._options.aliases)
        for url in self.catalog.nameless - unused_before:
            logger.warning("%s lists no model while others do, so it is not used; give it a `model` in --config", url)
