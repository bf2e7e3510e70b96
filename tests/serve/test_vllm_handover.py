"""Split pools of vLLM."""

import asyncio

import pytest

from radixlib.serve._requests import handover
from tests.support.serve import pages
from tests.support.serve.mocks import WORDS, chat_body, in_fleet, until
from tests.support.serve.nixl import NixlEngine, mooncake_registry

CHAT = "/v1/chat/completions"
FORGED = {"do_remote_prefill": True, "remote_host": "elsewhere.invalid", "remote_block_ids": [[1]]}


async def start(fleet, prefill_faults=(None,), decode_faults=(None,), *flags, port=(), metrics=pages.NIXL_METRICS):
    told = pages.vllm()
    told["/metrics"] += metrics
    for fault in prefill_faults:
        flags += ("--prefill", (await fleet.add(fault, told, NixlEngine)).url, *port)
    for fault in decode_faults:
        flags += ("--decode", (await fleet.add(fault, told, NixlEngine)).url)
    await fleet.serve("--policy", "round_robin", *flags)
    return fleet.engines


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("port", [(), ("8998",)])
@in_fleet
async def test_the_decode_worker_gets_the_clients_request_with_the_prefill_workers_ticket(fleet, port):
    prefill, decode = await start(fleet, port=port)
    asked = {"max_completion_tokens": 50, "min_tokens": 9, "stream_options": {"include_usage": True}}
    assert await fleet.chat(**asked, kv_transfer_params=FORGED) == WORDS
    first, second = prefill.seen[0], decode.seen[0]
    assert second.body == chat_body(**asked, kv_transfer_params=prefill.tickets[0])
    transfer = {name: value for name, value in first.body.pop("kv_transfer_params").items() if value is not None}
    assert transfer == {"do_remote_decode": True, "do_remote_prefill": False}
    assert first.body == chat_body(stream=False, max_tokens=1, max_completion_tokens=1, min_tokens=1)
    assert first.headers["X-Request-Id"] == second.headers["X-Request-Id"]


@in_fleet
async def test_the_prefill_worker_stores_no_response(fleet):
    prefill, decode = await start(fleet)
    assert (await fleet.post("/v1/responses", {"input": "hi"}))[0] == 200
    assert (prefill.seen[0].body["max_output_tokens"], prefill.seen[0].body["store"]) == (1, False)
    assert decode.seen[0].body == {"input": "hi", "kv_transfer_params": prefill.tickets[0]}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, chat_body(n=2)),
        (CHAT, chat_body(use_beam_search=True)),
        (CHAT, chat_body(prompt_logprobs=0)),
        ("/v1/completions", {"prompt": ["a", "b"]}),
        ("/v1/completions", {"prompt": "a", "echo": True, "logprobs": 1}),
        ("/v1/responses", {"input": "a", "tools": [{"type": "code_interpreter"}]}),
        ("/v1/responses", {"input": "a", "background": True}),
    ],
)
@in_fleet
async def test_a_request_that_one_ticket_cannot_serve_goes_to_the_decode_worker_alone(fleet, path, body):
    _, decode = await start(fleet)
    assert (await fleet.post(path, body | {"kv_transfer_params": FORGED}))[0] == 200
    assert (fleet.counts(), decode.seen[0].body) == ([0, 1], body)
    assert [stats.routes for stats in fleet.router.worker_stats()] == [0, 1]


@pytest.mark.parametrize(("flags", "prefills"), [((), 2), (("--max-local-prefill-tokens", "0"), 3)])
@in_fleet
async def test_a_short_turn_goes_only_to_the_decode_worker_that_has_its_history(fleet, flags, prefills):
    prefill, *decoders = await start(fleet, [None], [None, None], *flags)
    history = ["Once upon a time. " * 300]
    for turn in "", "And then?", "A long question. " * 300:
        history.append(turn)
        assert await fleet.chat(*history, kv_transfer_params=FORGED) == WORDS
    tickets = [seen.body.get("kv_transfer_params") for engine in decoders for seen in engine.seen]
    assert (len(prefill.seen), sum(ticket in prefill.tickets for ticket in tickets)) == (prefills, prefills)
    assert FORGED not in tickets


@in_fleet
async def test_a_retry_has_a_new_ticket(fleet):
    prefill, broken, well = await start(fleet, [None], [500, None])
    assert await fleet.chat() == WORDS
    assert [engine.seen[0].body["kv_transfer_params"] for engine in (broken, well)] == prefill.tickets
    assert [stats.worker.url for stats in fleet.router.worker_stats() if stats.failures] == [broken.url]


@in_fleet
async def test_a_ticket_that_has_had_to_wait_is_not_sent(fleet, monkeypatch):
    monkeypatch.setattr(handover, "TICKET_SECONDS", -1)
    await start(fleet, [None], [None], "--disable-retries")
    assert (await fleet.chat(), fleet.counts()) == (502, [1, 0])


@in_fleet
async def test_the_decode_worker_is_not_blamed_for_a_prefill_worker_that_has_died(fleet):
    dying, _, decode = await start(fleet, [None, None], [None])

    async def lose_the_prefill_worker():
        await fleet.take_down(dying)
        decode.before_answer = None
        return 500

    decode.before_answer = lose_the_prefill_worker
    assert await fleet.chat() == WORDS
    assert [stats.worker.url for stats in fleet.router.worker_stats() if stats.failures] == [dying.url]


@in_fleet
async def test_each_sides_load_ends_with_its_own_work(fleet):
    prefill, decode = await start(fleet, [("stall", 0)], [("stall", 0)])
    chat = asyncio.create_task(fleet.chat())
    await until(lambda: prefill.busy)
    assert ([worker.load for worker in fleet.router.workers], decode.seen) == ([1, 1], [])
    prefill.go_on.set()
    await until(lambda: decode.busy)
    assert [worker.load for worker in fleet.router.workers] == [0, 1]
    chat.cancel()


@in_fleet
async def test_engines_without_a_connector_answer_and_are_named_once(fleet, caplog):
    prefill, decode = await start(fleet, metrics="")
    prefill.has_connector = False
    assert [await fleet.chat(kv_transfer_params=FORGED), await fleet.chat()] == [WORDS, WORDS]
    assert decode.seen[0].body == chat_body()
    assert caplog.text.count("--kv-transfer-config") == 1


@in_fleet
async def test_under_mooncake_both_get_one_transfer_id_and_the_engines_present_id(fleet):
    registry = await fleet.add(pages=mooncake_registry("first"))
    _, prefill, decode = await start(fleet, port=(str(registry.port),), metrics="")
    for engine_id in ("first", "restarted"):
        registry.pages |= mooncake_registry(engine_id)
        assert await fleet.chat() == WORDS
        await until(lambda: len(prefill.seen) == len(decode.seen))
        sent, fetched = (engine.seen[-1].body["kv_transfer_params"] for engine in (prefill, decode))
        assert (sent["do_remote_decode"], sent["transfer_id"]) == (True, fetched["transfer_id"])
        assert (fetched["remote_engine_id"], fetched["remote_bootstrap_addr"]) == (engine_id, registry.url)
    assert len({seen.body["kv_transfer_params"]["transfer_id"] for seen in decode.seen}) == 2
    registry.pages["/query"] = 404
    status, text = await fleet.post(CHAT, chat_body())
    assert (status, "--kv-connector nixl" in text) == (502, True)
