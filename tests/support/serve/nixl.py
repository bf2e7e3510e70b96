"""A mock of vLLM with a KV connector. `make test-vllm-nixl` checks its ticket and its metric against the real one."""

from aiohttp import web

from tests.support.serve.mocks import ANSWERS, Engine
from tests.support.serve.pages import nixl_ticket


def mooncake_registry(engine_id):
    return {"/query": {"0": {"engine_id": engine_id, "worker_addr": {"0": {"0": "tcp://127.0.0.1:1"}}}}}


class NixlEngine(Engine):
    """`before_answer` may give a status to answer with."""

    has_connector, before_answer = True, None

    def __init__(self, fault=None, pages=None):
        super().__init__(fault, pages)
        self.tickets = []

    async def answer(self, request, body):
        if self.before_answer is not None:
            return web.json_response({"error": {"message": "no KV came"}}, status=await self.before_answer())
        reply = await super().answer(request, body)
        transfer = body.get("kv_transfer_params") or {}
        if reply.status != 200 or not self.has_connector or not transfer.get("do_remote_decode"):
            return reply
        self.tickets.append(nixl_ticket(f"request-{len(self.tickets)}"))
        return web.json_response(ANSWERS[request.path](self)[-1] | {"kv_transfer_params": self.tickets[-1]})
