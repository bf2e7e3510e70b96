"""A worker is blamed only on evidence about that worker, and what is unknown about it is said."""

import asyncio
import errno
import itertools
import json
from unittest import mock

import pytest

from radixlib.serve._http import workers
from radixlib.serve._workers import roster
from tests.support.serve import pages
from tests.support.serve.mocks import WORDS, Engine, chat_body, in_fleet, until

CHAT = "/v1/chat/completions"
QUICK = "--load-monitor-interval 0.02 --health-check-interval-secs 0.02"


class Watched(Engine):
    """Keeps each page that is asked for, and by which connection. Its `/health` waits while it `is_slow`."""

    is_slow = False

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.asked = []

    async def handle(self, request):
        self.asked.append((request.path, request.transport.get_extra_info("peername")))
        if request.path == "/health" and self.is_slow:
            await self.go_on.wait()
        return await super().handle(request)

    def times_asked(self, path):
        return sum(asked == path for asked, _ in self.asked)


class Working(Engine):
    """Its count of tokens grows from each reading to the next."""

    served, tells = itertools.count(), staticmethod(pages.vllm)

    async def handle(self, request):
        self.pages.update(self.tells(served=next(self.served)))
        return await super().handle(request)


@in_fleet
async def test_an_engine_that_is_seen_to_work_outlasts_the_token_timeout(fleet):
    engine = await fleet.add(("stall", 0), kind=Working)
    await fleet.start(flags=f"{QUICK} --token-timeout-secs 1")
    answer = asyncio.create_task(fleet.chat())
    await asyncio.sleep(1.5)
    engine.go_on.set()
    assert (await answer, fleet.counts()) == (WORDS, [1])


@pytest.mark.parametrize("tells", [pages.vllm, pages.sglang])
@in_fleet
async def test_a_whole_answer_waits_while_its_engine_counts_steps_and_no_longer(fleet, tells):
    hung, other = await fleet.add(("stall", 0), kind=Working), await fleet.add(pages=tells() | {"/health": 503})
    hung.tells = tells
    await fleet.start(flags=f"{QUICK} --token-timeout-secs 0.5")
    answer = asyncio.create_task(fleet.post(CHAT, chat_body(stream=False)))
    await until(lambda: hung.busy)
    other.pages["/health"] = ""
    await asyncio.sleep(1)
    assert not answer.done()
    hung.served = itertools.repeat(next(hung.served))
    assert ((await answer)[0], fleet.counts()) == (200, [1, 1])


@in_fleet
async def test_hidden_reasoning_is_no_prefill(fleet):
    await fleet.start(("stall", 0))
    answer = asyncio.create_task(fleet.chat("word " * 500, include_reasoning=False))
    await until(lambda: fleet.counts() == [1] and not fleet.router.stats().pending_tokens)
    assert fleet.router.stats().load == 1
    fleet.engines[0].go_on.set()
    assert await answer == WORDS


@in_fleet
async def test_slow_probes_never_empty_a_pool(fleet):
    engines = [await fleet.add(kind=Watched) for _ in range(2)]
    await fleet.start(flags=f"{QUICK} --health-check-timeout-secs 0.3 --health-failure-threshold 1")
    engines[0].is_slow = True
    await until(lambda: [worker.healthy for worker in fleet.router.workers] == [False, True])
    engines[1].is_slow, before = True, engines[1].times_asked("/health")
    await until(lambda: engines[1].times_asked("/health") > before + 2)
    assert await fleet.chat() == WORDS


@in_fleet
async def test_a_whole_answer_leaves_a_worker_that_fails_its_probes(fleet):
    frozen = await fleet.add(("stall", 0))
    other = await fleet.add(pages={"/health": 503})
    await fleet.start(flags=f"{QUICK} --token-timeout-secs 0.1")
    answer = asyncio.create_task(fleet.post(CHAT, chat_body(stream=False)))
    other.pages["/health"] = ""
    await until(lambda: frozen.busy and fleet.router.workers[1].healthy)
    await asyncio.sleep(0.3)
    assert not answer.done()  # while it passes its probes, the answer may only be long
    frozen.pages["/health"] = 500
    assert ((await answer)[0], fleet.counts()) == (200, [1, 1])


@in_fleet
async def test_the_servers_own_lack_of_sockets_blames_nobody(fleet, monkeypatch):
    monkeypatch.setattr(workers, "LIFETIME_SECONDS", 0)
    await fleet.start(None, None)
    await fleet.get("/health")  # the client's own connection
    lack = OSError(errno.EMFILE, "Too many open files")
    with mock.patch.object(asyncio.get_running_loop(), "create_connection", side_effect=lack):
        assert await fleet.chat() == 429
    assert (fleet.router.stats().failures, await fleet.chat()) == (0, WORDS)


@in_fleet
async def test_old_connections_are_replaced_so_that_a_name_is_looked_up_again(fleet, monkeypatch):
    monkeypatch.setattr(workers, "LIFETIME_SECONDS", 0)
    engine = await fleet.add(kind=Watched)
    await fleet.start()
    for _ in range(3):
        await fleet.post(CHAT, chat_body(stream=False))
    assert len({peer for path, peer in engine.asked if path == CHAT}) == 3


@in_fleet
async def test_llama_cpp_is_asked_for_its_slots_only_while_it_has_requests(fleet):
    engine = await fleet.add(("stall", 1), pages.llama_cpp(), Watched)
    await fleet.start(flags=QUICK)
    await until(lambda: engine.times_asked("/props") > 3)
    assert not engine.times_asked("/slots")
    answer = asyncio.create_task(fleet.chat())
    await until(lambda: fleet.router.workers[0].kv_usage == 0.25)
    engine.go_on.set()
    assert await answer == WORDS


@in_fleet
async def test_vllms_rust_frontend_is_read_as_vllm(fleet):
    await fleet.add(pages=pages.vllm(ranks=2) | pages.models("vllm-frontend-rs", "m"))
    await fleet.start()
    assert [worker.capacity for worker in fleet.router.workers] == [4096, 4096]


@in_fleet
async def test_a_url_that_ends_in_v1_is_not_ready_and_gets_a_hint(fleet, caplog):
    await fleet.serve("--worker-urls", (await fleet.add()).url + "/v1")
    assert (await fleet.get("/health"))[0] == 503
    assert "without /v1" in caplog.text


@in_fleet
async def test_an_adapter_that_is_loaded_on_demand_may_go_to_any_worker(fleet):
    first, second = [await fleet.add(pages=pages.vllm()) for _ in range(2)]
    await fleet.start(flags=QUICK)
    assert await fleet.chat(model="sql") == WORDS
    first.pages.update(pages.vllm(adapters=["sql"]))
    while (await fleet.get("/v1/models/sql"))[0] != 200:
        await asyncio.sleep(0.01)
    first.fault = 500
    assert (await fleet.chat(model="sql"), second.seen[-1].body["model"]) == (WORDS, "sql")


@in_fleet
async def test_a_second_served_name_is_served(fleet, tmp_path):
    listed = [pages.models("vllm", "chat-v2", "chat"), pages.models("vllm", "code")]
    first, second = [await fleet.add(pages=told) for told in listed]
    config = {"workers": [{"url": first.url, "model": "chat-v2"}, {"url": second.url, "model": "code"}]}
    (tmp_path / "fleet.json").write_text(json.dumps(config))
    await fleet.serve("--config", str(tmp_path / "fleet.json"))
    assert (await fleet.chat(model="chat"), fleet.counts()) == (WORDS, [1, 0])


@in_fleet
async def test_many_readings_make_few_catalogues(fleet):
    with mock.patch.object(roster, "Catalog", wraps=roster.Catalog) as made:
        await fleet.start(*[None] * 30)
        assert await fleet.chat() == WORDS
    assert made.call_count <= 3


@pytest.mark.parametrize("stream", [False, True])
@in_fleet
async def test_only_a_stream_can_be_late_with_its_first_token(fleet, stream):
    await fleet.start(None, flags="")
    await fleet.chat("word " * 2000)
    engine = fleet.engines[0]
    engine.fault = "stall", 0
    answer = asyncio.create_task(fleet.post(CHAT, chat_body(stream=stream)))
    await until(lambda: len(engine.seen) == 2)
    fleet.skipped += 20
    assert (fleet.router.worker_stats()[0].expected_wait > 10) == stream
    engine.go_on.set()
    await answer
