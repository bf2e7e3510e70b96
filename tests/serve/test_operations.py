"""What an operator or an autoscaler sees of the server."""

import asyncio
import json
import logging

import pytest

from radixlib.serve._command import reload
from tests.support.serve.mocks import WORDS, Engine, chat_body, in_fleet, until


async def start_from_file(fleet, config, *engines):
    config.write_text(json.dumps({"workers": [engine.url for engine in engines]}))
    await fleet.serve("--config", str(config))


def reconfigure(fleet, config, *engines):
    config.write_text(json.dumps({"workers": [engine.url for engine in engines]}))
    reload(fleet.server, fleet.options)


async def statuses(fleet):
    return [(await fleet.get(path))[0] for path in ("/liveness", "/readiness", "/health")]


@in_fleet
async def test_a_removed_worker_is_listed_until_it_is_idle(fleet, tmp_path):
    old, new = await fleet.add(("stall", 1)), await fleet.add()
    await start_from_file(fleet, tmp_path / "router.json", old)
    chat = asyncio.create_task(fleet.chat())
    await until(lambda: old.busy)
    reconfigure(fleet, tmp_path / "router.json", new)
    rows = (await fleet.get("/workers"))[1]["workers"]
    assert [(row["url"], row["state"], row["load"]) for row in rows[1:]] == [(old.url, "draining", 1)]
    assert f'radixlib_worker_load{{worker="{old.url}"}} 1.0' in (await fleet.get("/metrics"))[1]

    reconfigure(fleet, tmp_path / "router.json", old)  # a successor at its URL has the series
    assert f'radixlib_worker_load{{worker="{old.url}"}} 0.0' in (await fleet.get("/metrics"))[1]
    old.go_on.set()
    assert await chat == WORDS
    await until(lambda: len(fleet.router.worker_stats()) == 1)


@in_fleet
async def test_a_fleet_can_start_empty_and_become_so_again(fleet, tmp_path):
    engine = await fleet.add()
    await start_from_file(fleet, tmp_path / "router.json")
    for _ in range(2):
        assert (await statuses(fleet), await fleet.chat()) == ([200, 200, 503], 503)
        assert (await fleet.get("/v1/responses/resp_1"))[0] == 503
        reconfigure(fleet, tmp_path / "router.json", engine)
        assert (await fleet.chat(), await statuses(fleet)) == (WORDS, [200, 200, 200])
        reconfigure(fleet, tmp_path / "router.json")
    assert fleet.counts() == [2]


@in_fleet
async def test_the_probes_need_no_key_and_a_server_that_drains_is_only_alive(fleet):
    await fleet.start(None, flags="--api-key secret")
    assert await statuses(fleet) == [200, 200, 200]
    fleet.server._handler.drain()
    assert await statuses(fleet) == [200, 503, 503]


class Echoing(Engine):
    """As vLLM does with `--enable-request-id-headers`."""

    async def answer(self, request, body):
        reply = await super().answer(request, body)
        reply.headers["X-Request-Id"] = request.headers["X-Request-Id"]
        return reply


@pytest.mark.parametrize(("given", "is_kept"), [("ticket-4711", True), ("", False), ("é\t", False), ("x" * 257, False)])
@in_fleet
async def test_a_requests_id_is_sent_on_returned_and_logged_with_its_worker(fleet, caplog, given, is_kept):
    caplog.set_level(logging.DEBUG, "radixlib.serve")
    engine = await fleet.add(kind=Echoing)
    await fleet.start()
    body, headers = chat_body(stream=False), {"X-Request-Id": given}
    async with fleet.http.post("/v1/chat/completions", json=body, headers=headers) as reply:
        (returned,) = reply.headers.getall("X-Request-Id")
    assert (returned == given, engine.seen[0].headers.getall("X-Request-Id")) == (is_kept, [returned])
    assert f"request {returned} goes to {engine.url}" in caplog.text


@in_fleet
async def test_streams_errors_and_pages_have_an_id_too(fleet):
    await fleet.start(None)
    ids = set()
    for method, path in [("POST", "/v1/chat/completions"), ("POST", "/nothing"), ("GET", "/health")]:
        async with fleet.http.request(method, path, json=chat_body()) as reply:
            ids.add(reply.headers["X-Request-Id"])
    assert len(ids) == 3


@in_fleet
async def test_published_launch_lines_start(fleet):
    line = "--policy consistent_hash --connect-timeout-secs 900 --intra-node-data-parallel-size 8 --kv-connector nixl"
    with pytest.warns(UserWarning, match="--intra-node-data-parallel-size"):
        await fleet.start(None, flags=line)
    assert (await fleet.chat(), fleet.router.policies.default_policy.name) == (WORDS, "consistent_hashing")
