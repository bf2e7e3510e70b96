"""A real vLLM server on loopback, and a client of it."""

import re
from contextlib import contextmanager

import requests

from tests.support import processes
from tests.support.processes import PATIENCE, wait_for
from tests.support.serve.real_chats import CACHE_TOKENS, CONTEXT

BLOCK, BLOCKS, CHUNK = 32, 15, 80
SERVER = ["-m", "vllm.entrypoints.openai.api_server"]  # this wheel's `vllm` command does not know its package's name
SETTINGS = f"""--served-model-name model --enforce-eager --dtype float32 --max-model-len 384
    --block-size {BLOCK} --num-gpu-blocks-override {BLOCKS} --kv-cache-memory-bytes {64 << 20}
    --gpu-memory-utilization 0.1 --max-num-batched-tokens {CHUNK} --max-num-seqs 6 --enable-prefix-caching
    --enable-prompt-tokens-details --distributed-executor-backend uni"""
CHAT_FLAGS = f"""--served-model-name m --enforce-eager --dtype float32 --max-model-len {CONTEXT} --block-size {BLOCK}
    --num-gpu-blocks-override {CACHE_TOKENS // BLOCK} --kv-cache-memory-bytes {128 << 20} --gpu-memory-utilization 0.1
    --max-num-batched-tokens 512 --enable-prefix-caching --enable-prompt-tokens-details --load-format dummy
    --distributed-executor-backend uni"""

ENVIRONMENT = {
    "VLLM_SERVER_DEV_MODE": "1",  # for /reset_prefix_cache
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # the worker shares the engine's process, which saves a third of the start
}


def running(arguments, log):
    return processes.running(arguments, log, ENVIRONMENT)


@contextmanager
def serving(arguments, log):
    with processes.serving(arguments, "/health", log, ENVIRONMENT) as url:
        yield Client(url)


class Client:
    def __init__(self, url):
        self.url = url

    def get(self, path):
        return requests.get(self.url + path, timeout=PATIENCE)

    def post(self, path, **body):
        response = requests.post(self.url + path, json=body, timeout=PATIENCE)
        assert response.ok, response.text
        return response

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
