"""A real vLLM server with a real model, on the CPU. Run by `make test-vllm`.

One script of requests is played against the stock server, and then against one with each manager.
"""

import json
import os
import random
from pathlib import Path

import pytest

from tests.support.processes import PATIENCE, wait_for
from tests.support.vllm.servers import BLOCK, BLOCKS, CHUNK, SERVER, SETTINGS, serving

PLUG_IN = ["--scheduler-cls", "radixlib.integrations.vllm.RadixScheduler"]
LAUNCHES = {
    "stock": SERVER,
    "advisor": [*SERVER, *PLUG_IN],
    "leases": [
        str(Path(__file__).parents[2] / "support/vllm/async_server.py"),
        *PLUG_IN,
        *("--additional-config", json.dumps({"radixlib": {"manager": "leases"}})),
    ],
}


def prompt(seed, length):
    return random.Random(seed).choices(range(300, 9000), k=length)


def play(engine, folder, routed):
    """For each scene, a list of (answers, cached tokens). A scene starts with an empty cache."""
    scenes, figures = {}, {}

    def scene(name):
        engine.post("/reset_prefix_cache")
        return scenes.setdefault(name, [])

    aligned, long = prompt(1, 2 * BLOCK), prompt(2, 2 * CHUNK + 9)
    # The last block is computed again. If the cache took it back, the other prompts would overwrite it.
    scene("aligned").extend(engine.complete(one, 6) for one in [aligned, aligned, [aligned, prompt(3, 40), aligned]])
    scene("chunked").extend(engine.complete(one) for one in [long, long, long[:100] + prompt(4, 20)])
    scene("salts").extend(engine.complete(aligned, 2, cache_salt=salt) for salt in ["a", "b", None, "a"])
    scene("flush").extend(engine.complete(aligned, 2) for _ in range(2))
    scene("flush").append(engine.complete(aligned, 2))

    aborted = scene("abort")
    before = engine.metric("generation_tokens_total")
    engine.abandon(aligned)
    figures["tokens before the abort"] = engine.metric("generation_tokens_total") - before
    aborted.append(engine.complete(aligned))

    scene("eviction").extend(engine.complete(prompt(seed, 5 * BLOCK + 1), 2) for seed in [5, 6, 7, 5, 6, 7])
    # The four prompts fill 12 of the 14 blocks, and then each needs another.
    scene("preemption").append(engine.complete([prompt(seed, 3 * BLOCK - 2) for seed in range(10, 14)], 12))
    figures["preemptions"] = engine.metric("num_preemptions_total")

    conversation = scene("conversation")
    if routed:
        proxy = ["-m", "radixlib", "serve", "--health-check-timeout-secs", str(PATIENCE)]
        with serving([*proxy, "--worker-urls", engine.url], folder / "router.log") as router:
            wait_for(lambda: router.get("/workers").json()["workers"][0]["kv_usage"] is not None)
            conversation += router.converse()
            (figures["worker"],) = router.get("/workers").json()["workers"]
    else:
        conversation += engine.converse()
    return scenes, figures


def record(name, folder):
    arguments = [*LAUNCHES[name], "--model", os.environ["RADIXLIB_TEST_MODEL"], *SETTINGS.split()]
    with serving(arguments, folder / "engine.log") as engine:
        scenes, figures = play(engine, folder, routed=name != "stock")
    return scenes, {**figures, "name": name, "log": (folder / "engine.log").read_text()}


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    return record("stock", tmp_path_factory.mktemp("stock"))[0]


@pytest.fixture(scope="module", params=["advisor", "leases"])
def recorded(request, tmp_path_factory):
    return record(request.param, tmp_path_factory.mktemp(request.param))


def cached(scene):
    return [tokens for _, tokens in scene]


def test_the_plug_in_is_in_charge(recorded):
    _, figures = recorded
    scheduler = "AsyncRadixScheduler" if figures["name"] == "leases" else "RadixScheduler"
    assert f" {scheduler} manages the prefix cache: manager={figures['name']}, eviction=adaptive" in figures["log"]


@pytest.mark.parametrize("name", ["aligned", "chunked", "salts", "flush", "abort", "conversation"])
def test_output_and_cached_tokens_are_the_stock_caches(stock, recorded, name):
    assert recorded[0][name] == stock[name]


@pytest.mark.parametrize("name", ["eviction", "preemption"])
def test_output_is_the_stock_caches_in_a_full_pool(stock, recorded, name):
    assert [answers for answers, _ in recorded[0][name]] == [answers for answers, _ in stock[name]]


def test_each_scene_did_what_it_is_named_for(recorded):
    scenes, figures = recorded
    assert cached(scenes["aligned"])[:2] == [0, BLOCK]
    assert cached(scenes["chunked"]) == [0, 5 * BLOCK, 3 * BLOCK]
    assert cached(scenes["salts"]) == [0, 0, 0, BLOCK]
    assert cached(scenes["flush"]) == [0, BLOCK, 0]
    assert cached(scenes["abort"]) == [BLOCK]
    assert figures["tokens before the abort"] < 250
    assert min(cached(scenes["eviction"])[3:]) < 5 * BLOCK
    assert figures["preemptions"] > 0
    assert cached(scenes["conversation"])[-1] >= BLOCK


def test_radixlib_serve_reads_the_engine(recorded):
    scenes, figures = recorded
    worker = figures["worker"]
    assert (worker["engine"], worker["models"], worker["routes"]) == ("vllm", ["model"], 3)
    assert worker["capacity"] == BLOCKS * BLOCK
    assert worker["load"] == 0
    assert worker["cached_tokens"] == sum(cached(scenes["conversation"]))
