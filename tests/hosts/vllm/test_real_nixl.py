"""Two real vLLM servers behind `radixlib serve` move KV over NIXL: `make test-vllm-nixl`."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import requests

from tests.support.processes import PATIENCE, free_port, serving, wait_for
from tests.support.serve.pages import NIXL_METRICS, nixl_ticket
from tests.support.vllm.servers import ENVIRONMENT, SERVER, SETTINGS, Client

NIXL = {"UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "lo", "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1"}


def engine(role, folder):
    transfer = {"kv_connector": "NixlConnector", "kv_role": role, "kv_buffer_device": "cpu"}
    flags = ["--model", os.environ["RADIXLIB_TEST_MODEL"], *SETTINGS.split(), "--kv-transfer-config"]
    settings = ENVIRONMENT | NIXL | {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port()), "TORCHDYNAMO_DISABLE": "1"}
    return serving([*SERVER, *flags, json.dumps(transfer)], "/health", folder / role, settings)


def requests_about(word):
    """Each route's body, and how to find the text in its answer."""
    text = f"{word} is the word. " + f"Remember {word}, and say {word} when you are asked for it. " * 5 + "The word is"
    chat = {"messages": [{"role": "user", "content": text}], "max_tokens": 5}
    return {
        "/v1/completions": ({"prompt": text, "max_tokens": 5}, lambda reply: reply["choices"][0]["text"]),
        "/v1/chat/completions": (chat, lambda reply: reply["choices"][0]["message"]["content"]),
        "/v1/messages": (chat, lambda reply: reply["content"][0]["text"]),
        "/v1/responses": ({"input": text, "max_output_tokens": 5}, lambda r: r["output"][0]["content"][0]["text"]),
    }


def test_kv_is_handed_over_and_the_text_is_one_engines(tmp_path):
    with ExitStack() as stack, ThreadPoolExecutor() as starter:
        engines = [engine(role, tmp_path) for role in ("kv_producer", "kv_consumer")]
        prefill, decode = map(Client, starter.map(stack.enter_context, engines))
        flags = ["-m", "radixlib", "serve", "--prefill", prefill.url, "--decode", decode.url]
        router = Client(stack.enter_context(serving(flags, "/health", tmp_path / "router")))
        common = {"model": "model", "temperature": 0}

        def moved():
            return decode.metric("nixl_bytes_transferred_sum")

        for word, path in zip(["apple", "river", "tiger", "piano"], requests_about(""), strict=True):
            (body, text_of), before = requests_about(word)[path], moved()
            handed_over = text_of(router.post(path, **body, **common).json())
            assert moved() > before, path
            assert handed_over == text_of(prefill.post(path, **body, **common).json()) != ""

        (body, text_of), before = requests_about("bread")["/v1/completions"], moved()
        stream = router.post("/v1/completions", **body, **common, stream=True, stream_options={"include_usage": True})
        events = [json.loads(line[6:]) for line in stream.text.splitlines() if line.startswith("data: {")]
        alone = text_of(prefill.post("/v1/completions", **body, **common).json())
        assert ("".join(text_of(event) for event in events if event["choices"]), moved() > before) == (alone, True)
        wait_for(lambda: prefill.metric("kv_cache_usage_perc") == 0)

        # A ticket for another prompt, as a client might bring it, and a request that no ticket can serve.
        asked = {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
        ticket = prefill.post("/v1/completions", **body | asked, **common).json()["kv_transfer_params"]
        (body, text_of), before = requests_about("lemon")["/v1/completions"], moved()
        body |= {"model": "model", "n": 2, "top_k": 1}
        reply = router.post("/v1/completions", **body, kv_transfer_params=ticket).json()
        assert (text_of(reply), moved()) == (text_of(prefill.post("/v1/completions", **body).json()), before)

        assert {name: type(ticket[name]) for name in nixl_ticket("")} == {
            name: type(value) for name, value in nixl_ticket("").items()
        }
        assert NIXL_METRICS.partition("{")[0] + "{" in requests.get(f"{prefill.url}/metrics", timeout=PATIENCE).text
