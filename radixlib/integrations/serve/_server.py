"""The HTTP server: keys, limits, the status pages, and the way in for requests."""

import argparse
import asyncio
import dataclasses
import hmac
import logging
from typing import TYPE_CHECKING, Any, Self

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError

from radixlib import ConfigError, Router
from radixlib.integrations.serve._answer import Upstream
from radixlib.integrations.serve._call import PROMPT_PATHS, is_forwarded, read_call
from radixlib.integrations.serve._connections import Connections
from radixlib.integrations.serve._errors import HttpError
from radixlib.integrations.serve._forwarder import Forwarder
from radixlib.integrations.serve._metrics import Metrics
from radixlib.integrations.serve._placement import Placer
from radixlib.integrations.serve._roster import Roster

if TYPE_CHECKING:
    from radixlib.integrations.redis_sync import RedisSync

WARM_UP_SECONDS = 5
CLIENT_GONE = 499  # as nginx counts it
BACKLOG = 2048


def quotes_no_request(record: logging.LogRecord) -> bool:
    """aiohttp logs a malformed request with its bytes, which may be a key or a prompt."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | web.RequestPayloadError))


http_logger = logging.getLogger("radixlib.serve.http")
http_logger.addFilter(quotes_no_request)


class Stream(web.StreamResponse):
    _send_headers_immediately = False  # the first chunk is at hand, and aiohttp can send both in one write


class Server:
    """Listens inside an `async with` block, in front of the workers that `router` has."""

    def __init__(self, router: Router, options: argparse.Namespace) -> None:
        self.router, self._options = router, options
        self._connections, self._metrics = Connections(), Metrics(router)
        self.roster = Roster(router, options)
        self._placer = Placer(router, self.roster, options)
        upstream = Upstream(self._connections, options.token_timeout_secs)
        self._forwarder = Forwarder(router, self._placer, upstream, self._metrics)
        self._keys = [key.encode() for key in options.api_keys]
        self.in_flight = 0
        self._sync: RedisSync | None = None
        self._drained: asyncio.Event | None = None  # made when draining starts
        # Without `handler_cancellation`, a client that has gone would keep its worker busy until the next write.
        server = web.Server(self._handle, handler_cancellation=True, access_log=None, logger=http_logger)
        self._runner = web.ServerRunner(server, shutdown_timeout=0.1)
        scraped = web.Server(self._handle_scrape, access_log=None, logger=http_logger)
        self._metrics_runner = web.ServerRunner(scraped, shutdown_timeout=0.1)
        self._metrics.add_gauge("requests_in_flight", "Requests that are open.", lambda: self.in_flight)
        self._metrics.add_gauge("requests_waiting", "Requests that are in the queue.", lambda: self.waiting)

    async def __aenter__(self) -> Self:
        try:
            await self._runner.setup()
            self.roster.configure(self.router.workers)
            await self.roster.wait_for_first_look()
            if self._options.sync is not None:
                await self._join_replicas()
            self._site = web.TCPSite(self._runner, self._options.host, self._options.port, backlog=BACKLOG)
            await self._site.start()
            if (port := self._options.prometheus_port) is not None:
                await self._metrics_runner.setup()
                await web.TCPSite(self._metrics_runner, self._options.prometheus_host or "127.0.0.1", port).start()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._runner.cleanup()
        await self._metrics_runner.cleanup()
        if self._sync is not None:
            await asyncio.to_thread(self._sync.close)
        await self.roster.close()
        self._connections.close()

    @property
    def url(self) -> str:
        return url_of(self._runner)

    @property
    def metrics_url(self) -> str | None:
        return url_of(self._metrics_runner) if self._metrics_runner.addresses else None

    @property
    def waiting(self) -> int:
        return len(self._placer.line)

    async def drain(self) -> None:
        """Take no more requests, and wait for those that are open."""
        self._drained = asyncio.Event()
        await self._site.stop()
        if self.in_flight:
            await self._drained.wait()

    async def _join_replicas(self) -> None:
        """Once the workers' ranks are known, since what the others have stored of an unknown worker is dropped."""
        from radixlib.integrations.redis_sync import RedisSync  # it needs another extra

        try:
            self._sync = sync = RedisSync(self.router, self._options.sync, key=self._options.sync_key)
        except ValueError:  # its text may quote a password
            raise ConfigError("--sync must be a URL such as redis://host:6379/0") from None
        self._metrics.add_gauge("sync_connected", "1 while Redis answers.", lambda: sync.stats()["connected"])
        await asyncio.to_thread(sync.wait_until_warm, WARM_UP_SECONDS)

    async def _handle_scrape(self, request: web.BaseRequest) -> web.Response:
        if request.path == "/metrics" and request.method in ("GET", "HEAD"):
            return self._metrics.page()
        return HttpError(404, "only GET /metrics is served on this port").response()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        if not is_forwarded(request.method, request.path):
            try:
                return self._page(request)
            except HttpError as error:
                return error.response()
        status = CLIENT_GONE
        try:
            response = await self._forward(request)
            status = response.status
            return response
        except HttpError as error:
            status, response = error.status, error.response()
            if self._drained is not None or not request.content.is_eof():
                response.force_close()
            return response
        finally:
            self._metrics.requests.labels(request.path if request.path in PROMPT_PATHS else "other", status).inc()

    async def _forward(self, request: web.BaseRequest) -> web.StreamResponse:
        options = self._options
        self._check_key(request)
        if self._drained is not None:
            raise HttpError(503, "the server is shutting down")
        if 0 < options.max_concurrent_requests <= self.in_flight:
            raise HttpError(429, f"the limit of {options.max_concurrent_requests:,} requests in flight is reached")
        stream: web.StreamResponse = Stream()
        self.in_flight += 1
        try:
            async with asyncio.timeout(options.request_timeout_secs):
                response = await self._forwarder.forward(request, await read_call(request, options), stream)
                if response is not stream:  # a request is in flight until its client has the answer
                    await response.prepare(request)
                    stream = response
                    await response.write_eof()
                return response
        except (TimeoutError, ConnectionError) as error:
            if isinstance(error, TimeoutError) and not stream.prepared:
                raise HttpError(504, f"there was no answer within {options.request_timeout_secs:g} seconds") from None
            if request.transport is not None:
                request.transport.abort()
            return web.Response(status=504 if isinstance(error, TimeoutError) else CLIENT_GONE)
        finally:
            self.in_flight -= 1
            if self._drained is not None and not self.in_flight:
                self._drained.set()

    def _check_key(self, request: web.BaseRequest) -> None:
        if not self._keys:
            return
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        offered = [token.strip() if scheme.lower() == "bearer" else "", request.headers.get("X-Api-Key", "")]
        pairs = [(one.encode(errors="surrogateescape"), key) for one in offered for key in self._keys]
        if not sum(hmac.compare_digest(*pair) for pair in pairs):
            raise HttpError(401, "the API key is missing or wrong")

    def _page(self, request: web.BaseRequest) -> web.Response:
        path = request.path
        is_page = path in ("/health", "/metrics", "/workers", "/v1/models") or path.startswith("/v1/models/")
        if not is_page or request.method not in ("GET", "HEAD"):
            status = 405 if is_page or path in PROMPT_PATHS else 404
            raise HttpError(status, f"{request.method} {request.rel_url.raw_path[:200]} is not served")
        if path == "/health":
            return self._health()
        self._check_key(request)
        if path == "/metrics":
            return self._metrics.page()
        if path == "/workers":
            return json_response({"workers": self._describe_workers()})
        cards = self.roster.catalog.cards
        if path == "/v1/models":
            return json_response({"object": "list", "data": list(cards.values())})
        if (card := cards.get(path.removeprefix("/v1/models/"))) is None:
            raise HttpError(404, "no worker lists that model; see /v1/models")
        return json_response(card)

    def _health(self) -> web.Response:
        if self._drained is not None:
            raise HttpError(503, "the server is shutting down")
        roles = {worker.role for worker in self.router.workers if worker.healthy}
        if "regular" not in roles and roles != {"prefill", "decode"}:
            raise HttpError(503, "no healthy worker can answer a request")
        return json_response({"status": "ok"})

    def _describe_workers(self) -> list[dict[str, Any]]:
        rows = []
        for stats in self.router.worker_stats():
            worker, monitor = stats.worker, self.roster.monitors.get(stats.worker.base_url)
            row = {name: getattr(worker, name) for name in ("url", "role", "model", "capacity", "max_load", "kv_usage")}
            row["engine"] = None if monitor is None else monitor.facts.engine.name
            row["models"] = [] if monitor is None else [card["id"] for card in monitor.facts.models]
            row["adapters"] = sorted(worker.adapters)
            rows.append(row | {one.name: getattr(stats, one.name) for one in dataclasses.fields(stats)[1:]})
        return rows


def url_of(runner: web.BaseRunner) -> str:
    host, port, *_ = runner.addresses[0]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def json_response(document: object) -> web.Response:
    return web.Response(body=msgspec.json.encode(document), content_type="application/json")
