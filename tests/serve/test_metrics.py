"""What `/metrics` tells of requests."""

import asyncio

import pytest
from prometheus_client.parser import text_string_to_metric_families

from radixlib.serve._requests import metrics
from tests.support.serve import mocks, pages
from tests.support.serve.mocks import CACHED_TOKENS, chat_body, in_fleet, until

OPERATOR = {"X-Api-Key": "op"}


async def read(fleet):
    """The samples of `radixlib_serve_`, by their name and their labels' values."""
    page = (await fleet.get("/metrics", headers=OPERATOR))[1]
    samples = [sample for family in text_string_to_metric_families(page) for sample in family.samples]
    return {(one.name.removeprefix(metrics.PREFIX), *one.labels.values()): one.value for one in samples}


@in_fleet
async def test_times_tokens_and_retries_are_by_model_and_tenant(fleet):
    tenant = 'a "b" \\ é'
    await fleet.add(500), await fleet.add()
    keys = "--api-key", "op", "--tenant-api-key", f"{tenant}:k"
    await fleet.serve("--queue", "--policy", "round_robin", *keys, "--worker-urls", *(e.url for e in fleet.engines))
    await fleet.post("/v1/chat/completions", chat_body(), headers={"X-Api-Key": "k"})
    values = await read(fleet)
    counts = {"prompt_tokens": 9, "cached_tokens": CACHED_TOKENS, "output_tokens": 3, "retries": 1}
    assert {name: values[f"{name}_total", "m", tenant] for name in counts} == counts
    for name in metrics.HISTOGRAMS:
        assert values[f"{name}_count", "m", tenant] == values[f"{name}_bucket", "+Inf", "m", tenant] == 1
    duration, first, per_token, wait = (values[f"{name}_sum", "m", tenant] for name in metrics.HISTOGRAMS)
    assert 0 < wait < first < duration == pytest.approx(first + 2 * per_token)
    assert values["requests_total", "/v1/chat/completions", "200", tenant] == 1


@pytest.mark.usefixtures("either_path")
@in_fleet
async def test_a_stream_without_counts_has_its_events_counted(fleet, monkeypatch):
    monkeypatch.setattr(mocks, "WORDS", ["word"] * 50)
    await fleet.start(None)
    await fleet.post("/v1/completions", {"prompt": "hi", "stream": True})
    assert 48 <= (await read(fleet))["output_tokens_total", "m"] <= 50


@in_fleet
async def test_clients_cannot_add_series(fleet, monkeypatch):
    monkeypatch.setattr(metrics, "MAX_SERIES", 3)
    await fleet.start(None, flags="--api-key op " + " ".join(f"--tenant-api-key t{n}:k{n}" for n in range(9)))
    for number in range(9):
        for key in f"k{number}", f"wrong{number}":
            await fleet.post("/v1/chat/completions", chat_body(model=f"made-up-{number}"), headers={"X-Api-Key": key})
    counts = {key[1:]: value for key, value in (await read(fleet)).items() if key[0] == "first_token_seconds_count"}
    assert counts == {("m", "t0"): 1, ("m", "t1"): 1, ("m", "t2"): 1, ("other", "other"): 6}


@in_fleet
async def test_the_gauge_to_scale_on_follows_prefill_work(fleet):
    await fleet.start(None, None)
    for _ in range(20):  # each worker is sent half of what it can compute
        for worker in fleet.router.workers:
            fleet.router.route([7] * 50_000, worker=worker, streamed=False).cancel()
        fleet.skipped += 10
        busy = (await read(fleet))["busy_workers", "regular"]
    assert busy == pytest.approx(1, rel=0.1)


@in_fleet
async def test_it_follows_memory_too(fleet):
    await fleet.add(pages=pages.vllm())
    await fleet.start()
    fleet.router.report_load(fleet.engines[0].url, kv_usage=0.75)
    assert (await read(fleet))["busy_workers", "regular"] == 0.75


@in_fleet
async def test_it_asks_for_a_first_worker_while_a_request_waits(fleet, tmp_path):
    (tmp_path / "router.toml").write_text("workers = []")
    await fleet.serve("--queue", "--config", str(tmp_path / "router.toml"))
    assert (await read(fleet))["busy_workers", "regular"] == 0
    chat = asyncio.create_task(fleet.chat())
    await until(lambda: fleet.server.waiting)
    assert (await read(fleet))["busy_workers", "regular"] == 1
    chat.cancel()
