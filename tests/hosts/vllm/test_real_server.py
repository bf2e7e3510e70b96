"""A real vLLM server with a real model, on the CPU. Run by `make test-vllm`.

One script of requests is played against the stock server, and then against one with each manager.
"""

import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import requests

BLOCK, BLOCKS, CHUNK = 32, 15, 80
PATIENCE = 900
SERVER = ["-m", "vllm.entrypoints.openai.api_server"]  # this wheel's `vllm` command does not know its package's name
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
SETTINGS = f"""--served-model-name model --host 127.0.0.1 --enforce-eager --dtype float32 --max-model-len 384
    --block-size {BLOCK} --num-gpu-blocks-override {BLOCKS} --kv-cache-memory-bytes {64 << 20}
    --gpu-memory-utilization 0.1 --max-num-batched-tokens {CHUNK} --max-num-seqs 6 --enable-prefix-caching
    --enable-prompt-tokens-details --distributed-executor-backend uni"""

ENVIRONMENT = {
    "VLLM_SERVER_DEV_MODE": "1",  # for /reset_prefix_cache
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # the worker shares the engine's process, which saves a third of the start
}


@contextmanager
def running(arguments, log):
    """A Python program, stopped together with the processes that it starts."""
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, *arguments],
            stdout=output,
            stderr=subprocess.STDOUT,
            env=os.environ | ENVIRONMENT,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextmanager
def serving(arguments, log):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with running([*arguments, "--port", str(port)], log) as process:
        client = Client(f"http://127.0.0.1:{port}")
        wait_for(lambda: process.poll() is not None or client.is_healthy())
        assert process.poll() is None, log.read_text()
        yield client


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.25)


class Client:
    def __init__(self, url):
        self.url = url

    def get(self, path):
        return requests.get(self.url + path, timeout=PATIENCE)

    def post(self, path, **body):
        response = requests.post(self.url + path, json=body, timeout=PATIENCE)
        assert response.ok, response.text
        return response

    def is_healthy(self):
        with suppress(requests.ConnectionError):
            return self.get("/health").ok

    def metric(self, name):
        return sum(map(float, re.findall(rf"^vllm:{name}{{.*}} (\S+)$", self.get("/metrics").text, re.MULTILINE)))

    def complete(self, prompt, tokens=4, **options):
        """The token ids of each answer, and the cached tokens."""
        options |= {"max_tokens": tokens, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
        reply = self.post("/v1/completions", model="model", prompt=prompt, **options).json()
        return [choice["token_ids"] for choice in reply["choices"]], cached_tokens(reply)

    def abandon(self, prompt):
        """Hangs up after the first token of a long answer."""
        options = {"max_tokens": 250, "temperature": 0, "ignore_eos": True, "stream": True}
        body = {"model": "model", "prompt": prompt, **options}
        with requests.post(self.url + "/v1/completions", json=body, stream=True, timeout=PATIENCE) as response:
            assert next(response.iter_lines()).startswith(b"data: ")
        wait_for(lambda: self.metric("num_requests_running") == 0 and self.metric("kv_cache_usage_perc") == 0)

    def converse(self):
        messages, turns = [{"role": "system", "content": "You answer questions about rivers in one sentence."}], []
        for question in ["Which river flows through Paris, and into which sea?", "And through Cairo?", "And Vienna?"]:
            messages.append({"role": "user", "content": question})
            reply = self.post("/v1/chat/completions", model="model", messages=messages, max_tokens=8, temperature=0)
            answer = reply.json()["choices"][0]["message"]["content"]
            messages.append({"role": "assistant", "content": answer})
            turns.append((answer, cached_tokens(reply.json())))
        return turns


def cached_tokens(reply):
    return (reply["usage"].get("prompt_tokens_details") or {}).get("cached_tokens") or 0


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
        proxy = ["-m", "radixlib", "serve", "--host", "127.0.0.1", "--health-check-timeout-secs", str(PATIENCE)]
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
