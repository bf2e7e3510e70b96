"""A cache-aware, OpenAI-compatible streaming proxy. It needs aiohttp.

    python docs/examples/proxy.py --port 8080 --worker-urls http://127.0.0.1:8000 http://127.0.0.1:8001

Every flag that it does not know goes to `Router.from_args`.
"""

import argparse
import asyncio
import json
from collections.abc import AsyncIterator

import aiohttp
from aiohttp import web

from radixlib import NoWorkerError, Route, Router
from radixlib.gateway import DoneScanner, forwardable_headers, prompt_of, request_id

PATHS = ["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/embeddings", "/generate"]
WORKER_ERRORS = (aiohttp.ClientError, TimeoutError)


def error_response(status: int, message: str) -> web.Response:
    return web.json_response({"error": {"message": message, "code": status}}, status=status)


class Proxy:
    """`timeout` is the longest silence of a worker, in seconds. A request tries at most `attempts` workers."""

    def __init__(self, router: Router, *, timeout: float = 300, attempts: int = 3, max_body: int = 32 * 2**20) -> None:
        if any(worker.role != "regular" for worker in router.workers):
            raise ValueError("this proxy does not hand KV from prefill to decode workers; give it regular ones")
        self.router, self.timeout, self.attempts = router, timeout, attempts
        self.app = web.Application(client_max_size=max_body)
        self.app.cleanup_ctx.append(self.open_session)
        self.app.add_routes([web.post(path, self.handle) for path in PATHS])

    async def open_session(self, app: web.Application) -> AsyncIterator[None]:
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(sock_connect=min(5, self.timeout), sock_read=self.timeout),
            cookie_jar=aiohttp.DummyCookieJar(),  # one client's cookies must not reach another's request
            auto_decompress=False,
            skip_auto_headers=["Accept-Encoding"],
        ) as self.session:
            yield

    async def handle(self, request: web.Request) -> web.StreamResponse:
        try:
            body = json.loads(await request.read())
            prompt = prompt_of(body)
        except web.HTTPRequestEntityTooLarge:
            return error_response(413, f"the body is over the limit of {request.client_max_size:,} bytes")
        except (TypeError, ValueError, RecursionError, web.RequestPayloadError) as error:
            return error_response(400, f"bad request body: {error}")
        # A salt keeps tenants' caches apart on the engine, so it must keep them apart here.
        model, salt = (value if isinstance(value, str) else None for value in map(body.get, ["model", "cache_salt"]))
        namespace = (None, salt) if salt else None
        headers = [pair for pair in forwardable_headers(request.headers) if pair[0].lower() != "content-encoding"]
        if "X-Request-Id" not in request.headers:
            headers.append(("X-Request-Id", request_id("req-")))

        failed: list[str] = []
        while len(failed) < self.attempts:
            try:
                route = self.router.route(prompt, model=model, namespace=namespace, exclude=failed)
            except NoWorkerError as error:
                if not failed:
                    return error_response(503, str(error))
                break
            except ValueError as error:
                return error_response(400, f"bad request body: {error}")
            with route:  # whatever ends the request, its load comes off the worker
                rank = route.worker.rank
                data = await request.read() if rank is None else json.dumps({**body, "data_parallel_rank": rank})
                if (response := await self.relay(request, route, data, headers)) is not None:
                    return response
                failed.append(route.worker.url)
                route.fail()
        return error_response(502, f"no answer from the {len(failed)} worker(s) tried")

    async def relay(
        self, request: web.Request, route: Route, data: bytes | str, headers: list[tuple[str, str]]
    ) -> web.StreamResponse | None:
        """None if the worker failed before its first byte: the client has seen nothing, so another can be tried."""
        url = route.worker.base_url.rstrip("/") + request.rel_url.raw_path_qs
        try:
            async with asyncio.timeout(self.timeout):  # the session's own starts only once the worker has read the body
                upstream = await self.session.post(url, data=data, headers=headers, allow_redirects=False)
        except WORKER_ERRORS:
            return None
        async with upstream:
            if upstream.status >= 500 or (chunk := await next_chunk(upstream)) is None:
                return None
            if upstream.status >= 400:
                route.cancel()  # the worker refused the request, so it has cached none of it
            elif upstream.content_type == "text/event-stream":
                route.first_token()  # any other answer starts only once it is whole, and says nothing of prefill
            response = web.StreamResponse(status=upstream.status, headers=forwardable_headers(upstream.headers))
            await response.prepare(request)
            scanner = DoneScanner()
            while chunk:
                if scanner.feed(chunk):
                    route.release()  # the worker has finished, however slowly the client reads
                await response.write(chunk)
                chunk = await next_chunk(upstream)
            if chunk is None and not scanner.feed(b""):
                route.fail()
                if request.transport is not None:
                    request.transport.close()  # so that half an answer does not look whole
            return response


async def next_chunk(upstream: aiohttp.ClientResponse) -> bytes | None:
    """Empty at the end, and None if the worker failed."""
    try:
        return await upstream.content.readany()
    except WORKER_ERRORS:
        return None


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8080)
    options, router_flags = parser.parse_known_args()
    try:
        proxy = Proxy(Router.from_args(router_flags))
    except ValueError as error:
        parser.error(str(error))
    # Without `handler_cancellation`, a client that has gone would keep its worker busy until the next write.
    web.run_app(proxy.app, host=options.host, port=options.port, handler_cancellation=True)


if __name__ == "__main__":
    main()
