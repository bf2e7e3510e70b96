"""The routes that the server answers itself."""

import dataclasses
from collections.abc import Awaitable, Callable
from typing import Any

from radixlib import Router
from radixlib.serve._messages import HttpError, Reply, json_reply
from radixlib.serve._requests.keys import OPERATOR, Keys
from radixlib.serve._requests.routes import PATHS
from radixlib.serve._requests.wire import Client
from radixlib.serve._workers.roster import Roster, can_answer

PROBES = ("/liveness", "/readiness", "/health")  # each asks more than the one before


class StatusPages:
    def __init__(self, router: Router, roster: Roster, metrics_page: Callable[[], Awaitable[Reply]]) -> None:
        self._router, self._roster, self._metrics_page = router, roster, metrics_page
        self.knows_workers: Callable[[], bool] = lambda: True

    async def page_for(self, client: Client, keys: Keys, *, is_draining: bool) -> Reply:
        path = client.path
        is_page = path in (*PROBES, "/metrics", "/workers", "/v1/models") or path.startswith("/v1/models/")
        if not is_page or client.method not in ("GET", "HEAD"):
            status = 405 if is_page or path in PATHS else 404
            raise HttpError(status, f"{client.method} {client.target.partition('?')[0][:200]} is not served")
        if path in PROBES:
            return self._probe(path, is_draining)
        if keys.tenant_of(client.headers) != OPERATOR and path in ("/metrics", "/workers"):
            raise HttpError(403, f"{path} tells of all tenants, so it needs the server's --api-key")
        if path == "/metrics":
            return await self._metrics_page()
        if path == "/workers":
            return json_reply({"workers": self._describe_workers()})
        cards = self._roster.catalog.cards
        if path == "/v1/models":
            return json_reply({"object": "list", "data": list(cards.values())})
        if (card := cards.get(path.removeprefix("/v1/models/"))) is None:
            raise HttpError(404, "no worker lists that model; see /v1/models")
        return json_reply(card)

    def _probe(self, path: str, is_draining: bool) -> Reply:
        if is_draining and path != "/liveness":
            raise HttpError(503, "the server is shutting down")
        if path == "/readiness" and not self.knows_workers():
            raise HttpError(503, "the Pods have not been listed yet")
        if path == "/health" and not can_answer({worker.role for worker in self._router.workers if worker.healthy}):
            raise HttpError(503, "no healthy worker can answer a request")
        return json_reply({"status": "ok"})

    def _describe_workers(self) -> list[dict[str, Any]]:
        rows = []
        for stats in self._router.worker_stats():
            worker, monitor = stats.worker, self._roster.monitors.get(stats.worker.base_url)
            row = {name: getattr(worker, name) for name in ("url", "role", "model", "capacity", "max_load", "kv_usage")}
            row["engine"] = None if monitor is None else monitor.facts.engine.name
            row["models"] = [] if monitor is None else [card["id"] for card in monitor.facts.models]
            row["adapters"] = sorted(worker.adapters)
            rows.append(row | {one.name: getattr(stats, one.name) for one in dataclasses.fields(stats)[1:]})
        return rows

    async def handle_scrape(self, client: Client) -> None:
        """On the port that has only the metrics."""
        is_scrape = client.path == "/metrics" and client.method in ("GET", "HEAD")
        refusal = HttpError(404, "only GET /metrics is served on this port")
        await client.send(await self._metrics_page() if is_scrape else refusal.reply())
