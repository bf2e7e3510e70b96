"""Keeps the router's workers in step with the configuration, and with what their engines tell."""

import asyncio
import logging
from collections.abc import Sequence

from radixlib import Router, Worker
from radixlib.serve._workers.catalog import Catalog, Listing
from radixlib.serve._workers.discovery.listed import Entry
from radixlib.serve._workers.engines.base import Rank
from radixlib.serve._workers.monitor import GetPage, Monitor
from radixlib.serve._workers.subscriptions import Subscriptions
from radixlib.serve.options import Options

logger = logging.getLogger("radixlib.serve")


class Roster:
    def __init__(self, router: Router, get_page: GetPage, options: Options) -> None:
        self._router, self._get_page, self._options = router, get_page, options
        self._entries: dict[str, list[Entry]] = {}  # by engine, since its ranks may be configured one by one
        self.monitors: dict[str, Monitor] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._subscriptions = Subscriptions(router)
        self._names: dict[str, object] = {}  # by engine, what the catalog was made from
        self.catalog = Catalog([], options.model_alias)

    def configure(self, wanted: Sequence[Entry]) -> None:
        """Make these the workers. Those that stay keep their index, and those that go finish their requests."""
        self._subscriptions.prepare_for(wanted)
        entries = {entry.url: entry for entry in wanted}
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
                self.monitors[base_url] = Monitor(base_url, self._get_page, self._options, self._apply)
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
        self._subscriptions.close()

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
                self._subscriptions.follow(entry)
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
        self._subscriptions.follow(entry)

    def _remove(self, entry: Entry) -> None:
        self._subscriptions.drop(entry)
        for worker in entry.workers:
            if worker.state not in ("draining", "removed"):
                self._router.remove_worker(worker.url)
        entry.workers = []

    def _make_catalog(self) -> None:
        listings = [
            Listing(worker, self.monitors[base_url].facts if self.monitors[base_url].was_read else None)
            for base_url, entries in self._entries.items()
            for entry in entries
            for worker in entry.workers
        ]
        unused_before, self.catalog = self.catalog.nameless, Catalog(listings, self._options.model_alias)
        for url in self.catalog.nameless - unused_before:
            logger.warning("%s lists no model while others do, so it is not used; give it a `model` in --config", url)
