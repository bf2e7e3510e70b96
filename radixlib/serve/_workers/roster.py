"""Keeps the router's workers in step with the configuration, and with what their engines tell."""

import asyncio
import logging
import math
from collections.abc import Sequence
from contextlib import suppress

from radixlib import Role, Router, Worker
from radixlib.serve._workers.catalog import Catalog, Listing
from radixlib.serve._workers.discovery.listed import Entry
from radixlib.serve._workers.engines.base import Engine, Rank
from radixlib.serve._workers.monitor import GetPage, Monitor
from radixlib.serve._workers.subscriptions import Subscriptions
from radixlib.serve.options import Options

logger = logging.getLogger("radixlib.serve")

POLL_GAP = 0.002  # seconds between two engines' polls, where all are due at once
REFRESH_GAP = 0.1  # the fewest seconds between two refreshes of the models, besides that gap for each engine
REFRESH_TIMEOUT = 2
MAX_UNLISTED_NAMES = 1024


def can_answer(roles: set[Role]) -> bool:
    return "regular" in roles or roles == {"prefill", "decode"}


class Roster:
    def __init__(self, router: Router, get_page: GetPage, options: Options) -> None:
        self._router, self._get_page, self._options = router, get_page, options
        self._entries: dict[str, list[Entry]] = {}  # by engine, since its ranks may be configured one by one
        self.monitors: dict[str, Monitor] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self.subscriptions = Subscriptions(router, options)
        self._names: dict[str, object] = {}  # by engine, what the catalog was made from
        self._listings: dict[Worker, Listing] = {}
        self._catalog, self._is_catalog_stale = Catalog([], options.model_alias), False
        self._slow: set[Monitor] = set()
        self._refresh: asyncio.Task[None] | None = None  # that has not begun to read
        self._refreshed_at = -math.inf
        # Names that vLLM answered to before any worker listed them, and whether that still seems to work everywhere.
        self._loads_on_demand: dict[str, bool] = {}
        self._engines_seen: set[Engine] = set()
        self.is_staffed = asyncio.Event()  # its workers could answer, if they are healthy

    @property
    def has_newcomers(self) -> bool:
        return not all(monitor.looked.is_set() for monitor in self.monitors.values())

    @property
    def catalog(self) -> Catalog:
        """It is made when it is needed, so a thousand readings that each change it cost one."""
        if self._is_catalog_stale:
            self._make_catalog()
        return self._catalog

    def configure(self, wanted: Sequence[Entry]) -> None:
        """Make these the workers. Those that stay keep their index, and those that go finish their requests."""
        entries, replaced = {entry.url: entry for entry in wanted}, set()
        for old in [entry for group in self._entries.values() for entry in group]:
            if entries.get(old.url) == old:
                entries[old.url].workers = old.workers
            else:
                self._remove(old)
                if old.pod is not None:  # what its monitor knows is not true of the next Pod at that address
                    replaced.add(old.base_url)
        self._entries = {}
        for entry in entries.values():
            self._entries.setdefault(entry.base_url, []).append(entry)
        for base_url in self.monitors.keys() - self._entries.keys() | replaced:
            self.monitors[base_url].looked.set()
            self._slow.discard(self.monitors.pop(base_url))
            self._tasks.pop(base_url).cancel()
            self._names.pop(base_url, None)
        for number, base_url in enumerate([url for url in self._entries if url not in self.monitors]):
            self.monitors[base_url] = Monitor(base_url, self._get_page, self._options, self._apply)
            self._tasks[base_url] = asyncio.create_task(self.monitors[base_url].run(number * POLL_GAP))
        for monitor in self.monitors.values():
            self._update(monitor, restarted=False)
        self._is_catalog_stale = True
        self.is_staffed.set() if can_answer({entry.role for entry in entries.values()}) else self.is_staffed.clear()

    async def wait_for_first_look(self) -> None:
        for monitor in list(self.monitors.values()):
            await monitor.looked.wait()
        if self._is_catalog_stale:  # which also names the workers that cannot be used
            self._make_catalog()

    async def refresh_models(self) -> None:
        """Read every engine's models anew. Callers share a reading, so unknown names cannot flood the engines."""
        if self._refresh is None:
            self._refresh = asyncio.create_task(self._refresh_models())
        await asyncio.shield(self._refresh)

    def note_unlisted_name(self, name: str, worker: Worker) -> None:
        """The worker has answered to it."""
        monitor = self.monitors.get(worker.base_url)
        if monitor is not None and monitor.facts.engine.checks_model and name not in self._loads_on_demand:
            self._loads_on_demand[name], self._is_catalog_stale = True, True
            if len(self._loads_on_demand) > MAX_UNLISTED_NAMES:
                del self._loads_on_demand[next(iter(self._loads_on_demand))]

    def note_not_loaded(self, adapter: str | None) -> None:
        if adapter is not None and self._loads_on_demand.get(adapter):
            self._loads_on_demand[adapter], self._is_catalog_stale = False, True

    def workers_with_context_up_to(self, tokens: int) -> tuple[str, ...]:
        short = [monitor for monitor in self.monitors.values() if (monitor.facts.context or math.inf) <= tokens]
        return tuple(worker.url for monitor in short for worker in monitor.workers)

    def probe_soon(self, worker: Worker) -> None:
        if worker.base_url in self.monitors:
            self.monitors[worker.base_url].doubted.set()

    async def close(self) -> None:
        tasks = [*self._tasks.values(), *filter(None, [self._refresh])]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self.subscriptions.close()

    async def _refresh_models(self) -> None:
        loop = asyncio.get_running_loop()
        await asyncio.sleep(self._refreshed_at + REFRESH_GAP + POLL_GAP * len(self.monitors) - loop.time())
        self._refresh, self._refreshed_at, readings = None, loop.time(), []
        for monitor in list(self.monitors.values()):
            readings.append(asyncio.create_task(monitor.refresh_models()))
            await asyncio.sleep(0 if len(readings) % 16 else POLL_GAP * 4)
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*readings), REFRESH_TIMEOUT)

    def _apply(self, monitor: Monitor, restarted: bool) -> None:
        if self.monitors.get(monitor.base_url) is not monitor:  # it has been removed during a refresh
            return
        engine = monitor.facts.engine
        if self._options.has_tenants and monitor.was_read and engine not in self._engines_seen:
            self._engines_seen.add(engine)
            what = f"{engine.name or 'the engine'} at {monitor.base_url}"
            logger.warning("%s cannot keep tenants' caches apart for %s", what, engine.unsalted)
        was_slow = monitor in self._slow
        self._slow.add(monitor) if monitor.is_slow else self._slow.discard(monitor)
        was_up = [worker.healthy for worker in monitor.workers]
        try:
            self._update(monitor, restarted)
        except (TypeError, ValueError) as error:
            logger.warning("%s reports something that the router refuses: %s", monitor.base_url, error)
        if was_up != [worker.healthy for worker in monitor.workers] or monitor.is_slow != was_slow:
            for slow in self._slow - {monitor}:
                self._update(slow, restarted=False)
        cards = [(card["id"], card.get("parent"), card.get("root")) for card in monitor.facts.models]
        names = cards, monitor.facts.engine, monitor.was_read, len(monitor.facts.ranks)
        if restarted or self._names.get(monitor.base_url) != names:
            self._names[monitor.base_url], self._is_catalog_stale = names, True
            for worker in monitor.workers:
                self._listings.pop(worker, None)

    def _is_last_resort(self, monitor: Monitor) -> bool:
        """Slow probes never empty a pool: an engine that only times out stays while no other could take its place."""

        def services(one: Monitor) -> set[tuple[str, str | None]]:
            models = [card["id"] for card in one.facts.models if not card.get("parent")] or [None]
            return {(entry.role, entry.model or model) for entry in self._entries[one.base_url] for model in models}

        needed = services(monitor) if monitor.is_slow else set()
        for other in self.monitors.values() if needed else ():
            if other.healthy and not other.facts.is_asleep and not (needed := needed - services(other)):
                break
        return bool(needed)

    def _update(self, monitor: Monitor, restarted: bool) -> None:
        router, facts = self._router, monitor.facts
        reports_load = monitor.has_fresh_load and not self._options.disable_load_monitoring
        monitor.has_fresh_load = False
        is_up = (monitor.healthy or self._is_last_resort(monitor)) and not facts.is_asleep
        monitor.workers = []
        for entry in self._entries[monitor.base_url]:
            # A rank that is missing from one reading has not gone: only a restart changes their number for the less.
            count = max(len(facts.ranks), 1 if restarted else len(entry.workers), 1) if entry.rank is None else 1
            if count != len(entry.workers):
                self._remove(entry)
                self._add(entry, count)
            elif restarted:
                for worker in entry.workers:
                    router.reset_worker(worker.url)
            self.subscriptions.follow(entry, facts.setup, anew=restarted)
            monitor.workers += entry.workers
            for worker in entry.workers:
                number = worker.rank or 0
                rank = facts.ranks[number] if number < len(facts.ranks) else Rank()
                is_known = monitor.is_identified or entry.model is not None
                router.set_healthy(worker.url, is_up and is_known and entry.is_ready)
                router.set_max_load(worker.url, entry.max_load)
                if (capacity := entry.capacity or facts.cached_tokens(rank) or worker.capacity) != worker.capacity:
                    router.set_capacity(worker.url, capacity)
                router.set_adapters(worker.url, facts.loaded_adapters)
                if reports_load:
                    usage = None if rank.kv_usage is None else min(rank.kv_usage, 1)
                    router.report_load(worker.url, rank.waiting_tokens, usage)

    def _add(self, entry: Entry, ranks: int) -> None:
        for url in [entry.url] if ranks == 1 else [f"{entry.url}@{rank}" for rank in range(ranks)]:
            worker = self._router.add_worker(url, entry.role, entry.model, None, entry.bootstrap_port, entry.metadata)
            entry.workers.append(worker)

    def _remove(self, entry: Entry) -> None:
        self.subscriptions.drop(entry)
        for worker in entry.workers:
            if worker.state not in ("draining", "removed"):
                self._router.remove_worker(worker.url)
        entry.workers = []

    def _make_catalog(self) -> None:
        self._listings = {
            worker: self._listings.get(worker) or Listing(worker, monitor.facts if monitor.was_read else None)
            for monitor in map(self.monitors.__getitem__, self._entries)
            for worker in monitor.workers
        }
        unused_before, self._is_catalog_stale = self._catalog.nameless, False
        on_demand = filter(self._loads_on_demand.get, self._loads_on_demand)
        self._catalog = Catalog(list(self._listings.values()), self._options.model_alias, list(on_demand))
        for url in self._catalog.nameless - unused_before:
            logger.warning("%s lists no model while others do, so it is not used; give it a `model` in --config", url)
