"""Follows the workers' KV events, at the endpoints that they are configured with or that their engines tell."""

import logging
from contextlib import suppress
from typing import Any

from yarl import URL

from radixlib import RadixError, Router
from radixlib.events import EventsMissed
from radixlib.integrations.subscriber import EventSubscriber
from radixlib.serve._workers.discovery.listed import Entry
from radixlib.serve._workers.engines.base import Setup
from radixlib.serve.options import Options

logger = logging.getLogger("radixlib.serve")

Subscription = dict[str, Any]  # the arguments of `EventSubscriber.subscribe`


class Subscriptions:
    def __init__(self, router: Router, options: Options) -> None:
        self._router, self._is_enabled = router, not options.disable_kv_events
        self._subscriber: EventSubscriber | None = None
        self._wanted: dict[str, list[Subscription]] = {}  # by entry
        self._tellers: dict[str, dict[str, Subscription]] = {}  # by told endpoint, and by worker
        self._earlier_losses = 0  # of subscriptions that have ended

    def follow(self, entry: Entry, setup: Setup | None, *, anew: bool) -> None:
        """It changes nothing if the endpoints are as before, unless `anew`."""
        is_configured = "kv_events" in entry.metadata
        if not self._is_enabled or (setup is None and not is_configured):
            return
        wanted = [configured(entry)] if is_configured else told(entry, setup or Setup())
        if not anew and wanted == self._wanted.get(entry.url, []):
            return
        self.drop(entry)
        self._wanted[entry.url] = wanted
        for subscription in wanted:
            tellers = {} if is_configured else self._tellers.setdefault(subscription["endpoint"], {})
            tellers[subscription["url"]] = subscription
            if len(tellers) == 1:
                self._subscribe(subscription)
                continue
            # Such as containers whose ports are mapped. One would be taken to hold what the other does.
            logger.warning("%s name one endpoint for their KV events; set kv_events for each", " and ".join(tellers))
            for url in tellers:
                self._unsubscribe(url)

    def drop(self, entry: Entry) -> None:
        for subscription in self._wanted.pop(entry.url, ()):
            self._unsubscribe(subscription["url"])
            tellers = self._tellers.get(subscription["endpoint"], {})
            if tellers.pop(subscription["url"], None) and len(tellers) == 1:
                self._subscribe(*tellers.values())
            elif not tellers:
                self._tellers.pop(subscription["endpoint"], None)

    def count_losses(self) -> int:
        """The gaps in the workers' events that no replay could fill."""
        rows = {} if self._subscriber is None else self._subscriber.stats()
        return self._earlier_losses + sum(row["losses"] for row in rows.values())

    def close(self) -> None:
        if self._subscriber is not None:
            self._subscriber.close()

    def _subscribe(self, subscription: Subscription) -> None:
        self._subscriber = self._subscriber or EventSubscriber(self._router)
        try:
            self._subscriber.subscribe(**subscription)
        except (RadixError, TypeError, ValueError) as error:
            logger.error("cannot follow the KV events of %s: %s", subscription["url"], error)
        else:
            logger.info("following the KV events of %s at %s", subscription["url"], subscription["endpoint"])

    def _unsubscribe(self, url: str) -> None:
        if self._subscriber is not None:
            self._earlier_losses += self._subscriber.stats().get(url, {}).get("losses", 0)
            self._subscriber.unsubscribe(url)
            with suppress(ValueError):  # the worker has gone
                self._router.apply_events(url, [EventsMissed()])


def configured(entry: Entry) -> Subscription:
    return {
        "url": entry.url,
        "endpoint": entry.metadata["kv_events"],
        "replay_endpoint": entry.metadata.get("kv_replay"),
        "topic": entry.metadata.get("kv_topic", ""),
        "bind": entry.metadata.get("kv_bind", False),
        "ranks": len(entry.workers) if len(entry.workers) > 1 else None,
    }


def told(entry: Entry, setup: Setup) -> list[Subscription]:
    if not setup.event_ports:
        return []
    host, ports = URL(entry.base_url).host_subcomponent, setup.event_ports
    if entry.rank is None and len(ports) == 1:  # under an outside load balancer, an engine's one rank has any number
        ports = dict(enumerate(ports.values()))
    return [
        {
            "url": worker.url,
            "endpoint": f"tcp://{host}:{own.events}",
            "replay_endpoint": own.replay and f"tcp://{host}:{own.replay}",
            "topic": own.topic,
        }
        for worker in entry.workers
        if (own := ports.get(worker.rank or 0))
    ]
