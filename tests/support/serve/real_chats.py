"""How well `radixlib serve` predicts a real engine's hits. It runs in the engines' environments."""

import json
import os
import random
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import requests

from radixlib.gateway import AnswerWatcher
from radixlib.serve._requests.tenancy import Tenancy
from tests.support.processes import PATIENCE, serving

# `make test-predictions` has the long form.
CHATS = int(os.environ.get("RADIXLIB_TEST_CHATS", 40))
CACHE_TOKENS, CONTEXT, CLIENTS, OPEN_CHATS = 12_288, 4096, 3, 24
MOST_ERROR = 0.05
# Only the tokenizer and the chat template matter here.
SIZES = {"hidden_size": 64, "head_dim": 64, "intermediate_size": 64}
TINY_MODEL = json.dumps(SIZES | dict.fromkeys(["num_hidden_layers", "num_attention_heads", "num_key_value_heads"], 1))


def passages():
    """Prose and code from Python's own library, which have different numbers of characters for a token."""
    texts = [path.read_text("utf-8") for path in sorted(Path(os.__file__).parent.glob("[a-p]*.py"))]
    return [part for text in texts for part in re.split(r"\n\n\n", text) if 300 < len(part) < 1500]


def converse(client, number, texts, answers, all_streamed):
    """Yields each turn's usage. A third of the chats are not streamed, and a third have a session id of their own."""
    rng = random.Random(number)
    messages = [{"role": "system", "content": f"You review code. Keep to this style:\n{texts[number % 2]}"}]
    own_id = {"session_id": f"chat-{number}"} if number % 3 == 1 else {}
    options = {"model": "m", "temperature": 0, "extra_body": own_id}
    for _ in range(rng.randint(2, 5)):
        messages.append({"role": "user", "content": f"Review this, part {number}:\n{rng.choice(texts)}"})
        asked = {"messages": messages, "max_tokens": rng.choice(answers), **options}
        if number % 3 or all_streamed:
            chunks = list(client.chat.completions.create(**asked, stream=True, stream_options={"include_usage": True}))
            answer, usage = "".join(c.choices[0].delta.content or "" for c in chunks if c.choices), chunks[-1].usage
        else:
            reply = client.chat.completions.create(**asked)
            answer, usage = reply.choices[0].message.content, reply.usage
        messages.append({"role": "assistant", "content": answer or ""})
        yield usage


def play(url, answers=(8, 24, 96), mean_pause=0, *, all_streamed=False):
    """The chats' turns come in a random order, so that some return soon and others after their eviction."""
    client, texts = openai.OpenAI(base_url=f"{url}/v1", api_key="none", timeout=PATIENCE, max_retries=0), passages()

    def one_client(first):
        rng, usages = random.Random(first), []
        chats = [converse(client, number, texts, answers, all_streamed) for number in range(first, CHATS, CLIENTS)]
        while chats:
            time.sleep(mean_pause and rng.expovariate(1 / mean_pause))
            chat = rng.choice(chats[: OPEN_CHATS // CLIENTS])
            usages.append(usage) if (usage := next(chat, None)) else chats.remove(chat)
        return usages

    with ThreadPoolExecutor(CLIENTS) as pool:
        return [usage for usages in pool.map(one_client, range(CLIENTS)) for usage in usages]


def error_behind_serve(engine_url, log, *flags):
    arguments = ["-m", "radixlib", "serve", "--worker-urls", engine_url, "--health-check-timeout-secs", str(PATIENCE)]
    with serving([*arguments, *flags], "/health", log) as url:
        time.sleep(1)  # for ZeroMQ to connect
        usages = play(url)
        (worker,) = requests.get(f"{url}/workers", timeout=PATIENCE).json()["workers"]
    prompts = sum(usage.prompt_tokens for usage in usages)
    hits = sum(usage.prompt_tokens_details.cached_tokens for usage in usages if usage.prompt_tokens_details)
    # Until an engine has reported a hit, a missing count cannot be taken for 0.
    assert worker["cached_tokens"] == hits and 0.95 * prompts <= worker["reported_input_tokens"] <= prompts
    assert prompts - hits > 3 * CACHE_TOKENS, "too little was evicted"
    error = worker["mispredicted_tokens"] / worker["reported_input_tokens"]
    print(f"{flags}: error {error:.2%}, hits {hits / prompts:.1%}, {worker['linked_routes']} of {len(usages)} linked")
    sys.stdout.flush()
    return error


def check_tenants(engine_url, folder):
    """On each route, a tenant hits its own prompt and no other's, whatever salt it names."""
    keys = ["--tenant-api-key=ann:a", "--tenant-api-key=bob:b", "--disable-health-check"]
    with serving(
        ["-m", "radixlib", "serve", "--worker-urls", engine_url, *keys], "/health", folder / "keys.log"
    ) as url:
        for path, text in zip(["chat/completions", "completions", "messages", "responses"], passages(), strict=False):
            body = {"messages": [{"role": "user", "content": 2 * text}], "max_tokens": 2}
            body = {"completions": {"prompt": 2 * text, "max_tokens": 2}}.get(path, body)
            body = {"input": 2 * text, "max_output_tokens": 16, "store": False} if path == "responses" else body
            hits = []
            for key in "aba":
                asked = {"json": body | {"model": "m"}, "headers": {"X-Api-Key": key}, "timeout": PATIENCE}
                watcher, reply = AnswerWatcher(), requests.post(f"{url}/v1/{path}", **asked)
                assert reply.ok, reply.text
                watcher.feed(reply.content), watcher.close()
                hits.append((watcher.cached_tokens or 0) > watcher.prompt_tokens / 2)
            assert hits == [False, False, True], path
        assert Tenancy("ann", None).has_made(watcher.id)


def check_predictions(engine_url, flush_path, folder):
    with_events = error_behind_serve(engine_url, folder / "with events.log")
    requests.post(engine_url + flush_path, timeout=PATIENCE).raise_for_status()
    without = error_behind_serve(engine_url, folder / "without.log", "--disable-kv-events")
    assert with_events <= MOST_ERROR and without >= 2 * with_events
    check_tenants(engine_url, folder)
