"""Which model answers. SGLang and llama.cpp answer to any name, so the server must never let them guess."""

import asyncio
import json

import pytest

from radixlib.serve._command import reload
from tests.support.serve import pages
from tests.support.serve.mocks import WORDS, chat_body, in_fleet, until

QUICK = "--policy round_robin --load-monitor-interval 0.02 --health-check-interval-secs 0.02"
ROUTER_MODE = {"/props": {"role": "router", "default_generation_settings": {"params": None, "n_ctx": 0}}}
NO_LIST = {"/v1/models": 404}


async def start(fleet, *listings, flags=QUICK):
    for told in listings:
        await fleet.add(pages=told)
    await fleet.start(flags=flags)


async def who_answers(fleet, path="/v1/chat/completions", **fields):
    """The numbers of the engines that six such requests reach, or the status that they get."""
    for engine in fleet.engines:
        engine.seen.clear()
    (status,) = {(await fleet.post(path, {"prompt": "hi", **fields}))[0] for _ in range(6)}
    reached = [number for number, count in enumerate(fleet.counts()) if count]
    assert (status == 200) == bool(reached)
    return reached or status


@pytest.mark.parametrize("fields", [{"model": "misspelt"}, {"model": ""}, {}])
@pytest.mark.parametrize(
    "listings, answer",
    [
        ([pages.sglang(), pages.llama_cpp()], [0, 1]),
        ([pages.sglang(), {**pages.vllm(), **pages.models("vllm", "second name", "m")}], [0, 1]),
        ([NO_LIST, NO_LIST], [0, 1]),
        ([pages.sglang(model="a"), pages.sglang(model="b")], 404),
        ([pages.models("llamacpp", "a", "b", share_weights=False) | ROUTER_MODE], 404),
        ([pages.sglang(), NO_LIST], 404),
        ([pages.sglang(), {"/v1/models": 503}], 503),
        ([pages.sglang(), {"/v1/models": 401}], 503),
    ],
)
@in_fleet
async def test_another_name_or_none_is_passed_on_only_in_a_fleet_of_one_model(fleet, listings, answer, fields):
    await start(fleet, *listings)
    assert await who_answers(fleet, **fields) == answer


@in_fleet
async def test_a_model_whose_worker_is_not_up_yet_is_answered_by_no_other(fleet):
    late = await fleet.add(pages=pages.sglang(model="large"))
    await late.stop()
    await start(fleet, pages.sglang(model="small"))
    assert [await who_answers(fleet, model=name) for name in ("small", "large")] == [[1], 503]
    await late.start()
    await until(lambda: fleet.router.workers[0].healthy)
    assert [await who_answers(fleet, model=name) for name in ("small", "large", "huge")] == [[1], [0], 404]


@pytest.mark.parametrize("flags", ["", "--disable-health-check"])
@in_fleet
async def test_a_worker_that_was_away_is_read_again_before_it_answers(fleet, flags):
    await start(fleet, pages.sglang(model="a"), flags=f"{QUICK} {flags}")
    (engine,), (worker,) = fleet.engines, fleet.router.workers
    await engine.stop()
    await until(lambda: not worker.healthy)
    engine.pages["/v1/models"] = 500
    await engine.start()
    await asyncio.sleep(0.2)
    assert await who_answers(fleet, model="a") == 503
    engine.pages.update(pages.sglang(model="b"))
    await until(lambda: worker.healthy)
    assert list(fleet.server.roster.catalog.cards) == ["b"]


@in_fleet
async def test_a_worker_that_lists_nothing_beside_one_that_does_is_named_in_the_log(fleet, caplog):
    await start(fleet, pages.sglang(), NO_LIST)
    assert await who_answers(fleet, model="m") == [0]
    assert caplog.text.count(f"{fleet.engines[1].url} lists no model") == 1


@in_fleet
async def test_a_model_in_the_configuration_stands_for_a_list_that_cannot_be_read(fleet, tmp_path):
    locked, listed = await fleet.add(pages={"/v1/models": 401}), await fleet.add(pages=pages.vllm(model="b-v2"))
    workers = [{"url": locked.url, "model": "a"}, {"url": listed.url, "model": "b"}]
    (config := tmp_path / "fleet.json").write_text(json.dumps({"workers": workers}))
    await fleet.serve("--config", str(config))
    assert [await who_answers(fleet, model=name) for name in ("a", "b", "b-v2", "c", None)] == [[0], [1], [1], 404, 404]


@pytest.mark.parametrize(
    "kind, broken",
    [
        ("llamacpp", ROUTER_MODE),
        ("llamacpp", {"/props": []}),
        ("sglang", {"/v1/loads": 500}),
        ("sglang", {"/v1/loads": 401}),
        ("vllm", {"/metrics": 'vllm:cache_config_info{engine="x" 1'}),
    ],
)
@in_fleet
async def test_a_bad_load_page_leaves_the_models_known(fleet, kind, broken):
    await start(fleet, *(pages.models(kind, name) | broken for name in "ab"))
    assert [await who_answers(fleet, model=name) for name in "ab"] == [[0], [1]]


@in_fleet
async def test_each_other_page_is_read_on_its_own_too(fleet):
    await start(fleet, pages.llama_cpp() | {"/slots": [3]}, pages.sglang())
    assert fleet.router.workers[0].capacity == 4096
    fleet.engines[1].pages.update(pages.sglang(ranks=2) | {"/v1/models": 500})
    await until(lambda: len(fleet.router.workers) == 3)
    assert await who_answers(fleet, model="m") == [0, 1]


@pytest.mark.parametrize("asked", [{"model": "sql"}, {"model": "m:sql"}, {"model": "m", "lora_path": "sql"}])
@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/embeddings", "/v1/messages", "/generate"])
@in_fleet
async def test_an_adapter_is_asked_for_as_each_engine_applies_it(fleet, asked, path):
    await start(fleet, pages.sglang(adapters=["sql"]), pages.vllm(adapters=["sql"], uses=["sql"]), pages.sglang())
    assert await who_answers(fleet, path, **asked) == [0, 1]
    sglang, vllm = (engine.seen[0].body for engine in fleet.engines[:2])
    assert sglang["model"] == "m:sql" if path == "/v1/messages" else sglang["lora_path"] == "sql"
    assert vllm["model"] == "sql"


@in_fleet
async def test_an_adapter_is_refused_where_the_base_model_would_answer(fleet):
    await start(fleet, pages.sglang(adapters=["sql"]), pages.llama_cpp())
    assert await who_answers(fleet, "/v1/responses", model="sql") == 400
    assert await who_answers(fleet, model="sqll") == 404
    assert await who_answers(fleet, "/v1/messages", model="m", lora_path="unlisted") == 404
    assert await who_answers(fleet, model="m", lora_path="unlisted") == [0]  # SGLang checks that name itself
    assert await who_answers(fleet, "/generate", lora_path=["sql", None]) == [0]
    assert fleet.engines[0].seen[0].body["lora_path"] == ["sql", None]
    assert await who_answers(fleet, "/generate") == [0, 1]


@in_fleet
async def test_an_alias_goes_to_its_models_workers_under_that_models_name(fleet):
    aliases = "--model-alias gpt=b --model-alias db=sql --model-alias gone=c"
    await start(fleet, pages.vllm(model="a", adapters=["sql"]), pages.vllm(model="b"), flags=aliases)
    for alias, number, name in ("gpt", 1, "b"), ("db", 0, "sql"):
        assert await who_answers(fleet, model=alias) == [number]
        assert fleet.engines[number].seen[0].body["model"] == name
    assert await who_answers(fleet, model="gone") == 404


@in_fleet
async def test_a_follow_up_does_not_take_another_models_name_to_the_worker_of_its_history(fleet):
    await start(fleet, pages.sglang(model="a"), pages.sglang(model="b"))
    first = (await fleet.openai().responses.create(model="a", input="hi")).id
    for name, answer in ("a", [0]), (None, [0]), ("b", 400):
        assert await who_answers(fleet, "/v1/responses", model=name, previous_response_id=first) == answer


@in_fleet
async def test_a_waiting_request_is_not_given_to_another_models_worker_that_joins_meanwhile(fleet, tmp_path):
    full, other = await fleet.add(("stall", 1), pages.sglang(model="a")), await fleet.add(pages=pages.sglang(model="b"))
    workers, config = [{"url": full.url, "max_load": 1}], tmp_path / "fleet.json"
    config.write_text(json.dumps({"workers": workers}))
    await fleet.serve(*f"{QUICK} --queue --config {config}".split())
    async with fleet.http.post("/v1/chat/completions", json=chat_body(model="a")):
        waiting = asyncio.create_task(fleet.chat(model="a"))
        await until(lambda: fleet.server.waiting)
        config.write_text(json.dumps({"workers": [*workers, other.url]}))
        reload(fleet.server, fleet.options)
        await until(lambda: fleet.router.stats().routes == 2)  # the queue has offered it the newcomer
        full.go_on.set()
        assert (await waiting, fleet.counts()) == (WORDS, [2, 0])
