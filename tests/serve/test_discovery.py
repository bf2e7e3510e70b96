"""What the server finds out about its engines."""

import asyncio

import pytest

from radixlib.events import BlockStored
from radixlib.integrations.kv_events import encode_batch
from tests.support.serve import pages
from tests.support.serve.mocks import WORDS, in_fleet, until

QUICK = "--load-monitor-interval 0.02 --health-check-interval-secs 0.02"
PROMPT = "a long conversation " * 100


def matched(fleet, prompt=None):
    return fleet.router.stats().index_size if prompt is None else fleet.router.explain(prompt)[0].matched


@pytest.mark.parametrize(
    "kind, told",
    [
        ("vllm", pages.vllm()),
        ("vllm", pages.vllm(size='kv_cache_size_tokens="None",num_gpu_blocks="256"')),
        ("sglang", pages.sglang()),
        ("llamacpp", pages.llama_cpp()),
    ],
)
@in_fleet
async def test_an_engines_models_capacity_and_load_are_known_from_the_start(fleet, kind, told):
    await fleet.add(pages=told)
    await fleet.start()
    (row,) = (await fleet.get("/workers"))[1]["workers"]
    usage = None if kind == "llamacpp" else 0.25  # asking an idle llama.cpp for its load would keep it awake
    assert (row["engine"], row["models"], row["capacity"], row["kv_usage"]) == (kind, ["m"], 4096, usage)
    assert [model.id async for model in fleet.openai().models.list()] == ["m"]
    assert [(await fleet.get(f"/v1/models/{name}"))[0] for name in "mx"] == [200, 404]


@in_fleet
async def test_flags_override_what_is_told(fleet):
    await fleet.add(pages=pages.sglang())
    await fleet.start(flags="--capacity 99999 --disable-load-monitoring")
    assert (fleet.router.workers[0].capacity, fleet.router.workers[0].kv_usage) == (99999, None)


@in_fleet
async def test_a_queue_that_others_caused_is_avoided(fleet):
    await fleet.add(pages=pages.sglang(waiting=500_000))
    await fleet.add(pages=pages.sglang())
    await fleet.start(flags="")
    await asyncio.gather(*(fleet.chat(f"{number} " * 99) for number in range(6)))
    assert fleet.counts() == [0, 6]


@pytest.mark.parametrize(
    "told", [pages.vllm(ranks=2), pages.vllm(ranks=2, size='num_gpu_blocks="512"'), pages.sglang(ranks=2)]
)
@in_fleet
async def test_each_rank_becomes_a_worker(fleet, told):
    engine = await fleet.add(pages=told)
    await fleet.start()
    found = [(worker.url, worker.capacity, worker.kv_usage) for worker in fleet.router.workers]
    assert found == [(f"{engine.url}@0", 4096, 0.25), (f"{engine.url}@1", 4096, 0.5)]
    assert [await fleet.chat(), await fleet.chat()] == [WORDS] * 2
    assert {seen.headers["X-data-parallel-rank"] for seen in engine.seen} == {"0", "1"}


@in_fleet
async def test_a_request_goes_only_to_workers_that_list_its_model_or_adapter(fleet):
    await fleet.add(pages=pages.vllm(model="a"))
    await fleet.add(pages=pages.sglang(model="b"))
    await fleet.add(pages=pages.sglang(model="b", adapters=["sql"]))
    await fleet.start()
    for fields, counts in [
        ({"model": "a"}, [6, 0, 0]),
        ({"model": "b"}, [0, 3, 3]),
        ({"model": "sql"}, [0, 0, 6]),
        ({"model": "b:sql"}, [0, 0, 6]),
        ({"model": "b", "lora_path": "sql"}, [0, 0, 6]),
        ({"model": "unlisted"}, [0, 0, 0]),
    ]:
        for engine in fleet.engines:
            engine.seen.clear()
        await asyncio.gather(*(fleet.chat(**fields) for _ in range(6)))
        assert fleet.counts() == counts, fields


@in_fleet
async def test_the_worker_that_has_an_adapter_loaded_is_preferred(fleet):
    for uses in [["x,y", "y,z", ""], ["z", "x"], []]:
        await fleet.add(pages=pages.vllm(adapters="xyz", uses=uses))
    await fleet.start(flags="")
    assert [sorted(worker.adapters) for worker in fleet.router.workers] == [["y", "z"], ["x", "z"], []]
    for number in range(4):
        await fleet.chat(f"{number} " * 99, model="y")
    assert fleet.counts() == [4, 0, 0]


@pytest.mark.parametrize(
    "before, after",
    [
        (pages.vllm(started=1), pages.vllm(started=2)),
        (pages.vllm(served=100), pages.vllm(served=3)),
        (pages.sglang(started=1), pages.sglang(started=2)),
        (pages.llama_cpp(started=1), pages.llama_cpp(started=2)),
    ],
)
@in_fleet
async def test_an_engine_that_restarts_between_two_probes_is_empty(fleet, before, after):
    engine = await fleet.add(pages=before)
    await fleet.start(flags=QUICK)
    await fleet.chat(PROMPT)
    await asyncio.sleep(0.1)
    assert matched(fleet)
    engine.pages.update(after)
    await until(lambda: not matched(fleet))


@in_fleet
async def test_any_server_is_empty_after_its_port_was_closed_but_not_after_failed_probes(fleet):
    await fleet.start(None, flags=QUICK + " --health-check-endpoint /health")
    (engine,), (worker,) = fleet.engines, fleet.router.workers
    await fleet.chat(PROMPT)
    engine.pages["/health"] = 500
    await until(lambda: not worker.healthy)
    assert (await fleet.get("/health"))[0] == 503
    engine.pages["/health"] = ""
    await until(lambda: worker.healthy)
    assert matched(fleet)

    await engine.stop()
    await until(lambda: not worker.healthy)
    await asyncio.sleep(0.1)
    await engine.start()
    await until(lambda: worker.healthy)
    assert not matched(fleet)
    assert await fleet.chat() == WORDS


@in_fleet
async def test_an_engine_that_starts_late_is_read_before_it_is_used(fleet):
    engine = await fleet.add(pages={"/health": 503})
    await fleet.start(flags=QUICK)
    assert await fleet.chat() == 503
    engine.pages = {"/health": "", **pages.sglang(ranks=2)}
    await until(lambda: fleet.router.stats().healthy_workers)
    assert [worker.capacity for worker in fleet.router.workers] == [4096, 4096]


@pytest.mark.parametrize(
    "told",
    [
        {"/v1/models": "<html>"},
        {"/v1/models": {"data": [3]}},
        {**pages.vllm(), "/metrics": 'vllm:cache_config_info{engine="x" 1'},
        {**pages.sglang(), "/v1/loads": {"loads": [{"token_usage": "high"}]}},
        {**pages.sglang(), "/v1/loads": {"loads": [{"token_usage": -1, "max_total_num_tokens": -5}]}},
        {**pages.llama_cpp(), "/props": []},
    ],
)
@in_fleet
async def test_an_engine_that_talks_nonsense_still_serves(fleet, told, caplog):
    engine = await fleet.add(pages=told)
    await fleet.start(flags=QUICK)
    assert await fleet.chat() == WORDS
    assert engine.url in caplog.text
    engine.pages.update(pages.sglang())
    await until(lambda: fleet.router.workers[0].capacity == 4096)


@in_fleet
async def test_kv_events_are_followed(fleet):
    import zmq

    with zmq.Context() as context, context.socket(zmq.XPUB) as publisher:
        publisher.linger = 0
        port = publisher.bind_to_random_port("tcp://127.0.0.1")
        await fleet.start(None, flags=f"--kv-events-port {port}")
        await until(lambda: publisher.poll(0))
        tokens = list(range(128))
        publisher.send_multipart([b"", bytes(8), encode_batch([BlockStored([1, 2], None, tokens, 64)])])
        await until(lambda: matched(fleet, tokens) == 128)
