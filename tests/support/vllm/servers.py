"""A real vLLM server on loopback, and a client of it."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import requests

BLOCK, BLOCKS, CHUNK = 32, 15, 80
PATIENCE = 900
SERVER = ["-m", "vllm.entrypoints.openai.api_server"]  # this wheel's `vllm` command does not know its package's name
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
