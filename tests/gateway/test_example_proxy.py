"""The manual's example of a proxy. What a real one must also do is tested in serve/."""

import pytest
from aiohttp import web

from radixlib import Router
from tests.support.manual import ROOT, samples_titled
from tests.support.serve.mocks import WORDS, chat_body, in_fleet, until

EXAMPLE = (ROOT / "docs/examples/proxy.py").read_text()


@pytest.mark.parametrize("source", [EXAMPLE, *samples_titled("the proxy")], ids=lambda source: len(source))
@in_fleet
async def test_it_streams_keeps_a_conversation_on_its_worker_and_returns_every_load(fleet, source):
    exec(source, example := {"__name__": "example"})
    router = Router.from_config({"workers": [(await fleet.add()).url for _ in range(2)]})
    runner = web.AppRunner(example["make_app"](router), handler_cancellation=True)
    await runner.setup()
    fleet.push_async_callback(runner.cleanup)
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    await fleet.connect(f"http://127.0.0.1:{runner.addresses[0][1]}")

    assert [await fleet.chat(*["topic " * 999] * turns) for turns in range(1, 5)] == [WORDS] * 4
    assert sorted(fleet.counts()) == [0, 4]
    for engine in fleet.engines:
        engine.fault = ("stall", 1)
    async with fleet.http.post("/v1/chat/completions", json=chat_body()):
        await until(lambda: (router.stats().load, router.stats().pending_tokens) == (1, 0))
    await until(lambda: router.stats().load == 0)
