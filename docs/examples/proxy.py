"""The router in a web framework of one's own, here aiohttp. `radixlib serve` adds retries, health checks and limits.

python docs/examples/proxy.py http://127.0.0.1:8000 http://127.0.0.1:8001
"""

import json
import sys
from collections.abc import AsyncIterator

import aiohttp
from aiohttp import web

from radixlib import Router
from radixlib.gateway import AnswerWatcher, forwardable_headers, report_error, route_arguments


def make_app(router: Router) -> web.Application:
    session_key = web.AppKey("session", aiohttp.ClientSession)

    async def forward(request: web.Request) -> web.StreamResponse:
        data = await request.read()
        headers = {**dict(forwardable_headers(request.headers)), "Accept-Encoding": "identity"}
        with router.route(**route_arguments(json.loads(data))) as route:  # however it ends, the load comes back
            async with app[session_key].post(route.worker.url + request.path, data=data, headers=headers) as answer:
                if not answer.ok:
                    report_error(route, answer.status)
                response = web.StreamResponse(status=answer.status, headers=forwardable_headers(answer.headers))
                await response.prepare(request)
                watcher = AnswerWatcher()
                async for chunk in answer.content.iter_any():
                    watcher.feed(chunk)
                    if watcher.started:
                        route.first_token()
                    await response.write(chunk)
                return response

    async def open_session(app: web.Application) -> AsyncIterator[None]:
        async with aiohttp.ClientSession(cookie_jar=aiohttp.DummyCookieJar()) as app[session_key]:
            yield

    app = web.Application()
    app.cleanup_ctx.append(open_session)
    app.add_routes([web.post("/v1/chat/completions", forward), web.post("/v1/completions", forward)])
    return app


if __name__ == "__main__":
    app = make_app(Router.from_config({"workers": sys.argv[1:]}))
    web.run_app(app, host="127.0.0.1", port=8080, handler_cancellation=True)  # a client that goes frees its worker
