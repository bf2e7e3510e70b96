"""SGLang's real server with a real model, once with its own cache and once with ours, given the same requests."""

import json
import os
import random
from types import SimpleNamespace

import pytest
import requests

from radixlib import EventIndex
from radixlib.integrations.subscriber import EventSubscriber
from tests.support.processes import PATIENCE, wait_for
from tests.support.sglang.flags import ADAPTIVE, CPU_FLAGS
from tests.support.sglang.servers import greedy, post, server

MODEL = os.environ["RADIXLIB_TEST_MODEL"]  # a folder
POOL, PAGE = 512, 4
FLAGS = (
    f"{CPU_FLAGS} --max-total-tokens {POOL} --page-size {PAGE} --context-length 256 --chunked-prefill-size 32 "
    "--max-running-requests 8 --skip-server-warmup --sleep-on-idle --enable-cache-report"
)


def run_session(url, index):
    """The replies to each part of the session, by its name."""
    rng = random.Random(0)

    def text(length):
        return rng.choices(range(300, 20_000), k=length)

    def generate(*prompts, length=4, **fields):
        body = {"input_ids": prompts, "sampling_params": greedy(length), **fields}
        return [
            SimpleNamespace(answer=reply["output_ids"], **reply["meta_info"])
            for reply in post(f"{url}/generate", body).json()
        ]

    def flush():
        wait_for(lambda: requests.post(f"{url}/flush_cache", timeout=PATIENCE).ok)

    aligned, long = text(16), text(75)
    parts = {"repeats": [*generate(aligned), *generate(aligned), *generate(aligned[:PAGE])]}
    parts["chunks"] = generate(long, length=6)
    parts["chunks"] += generate(long + parts["chunks"][0].answer + text(40)) + generate(long[:50] + text(5))
    parts["salts"] = [reply for salt in "aba" for reply in generate(aligned, cache_salt=salt)]
    wait_for(lambda: index.match(long) == {"worker": 72} and index.match(aligned, (None, "b")) == {"worker": 16})

    flush()
    wait_for(lambda: not index.match(long))
    parts["flush"] = generate(aligned) + generate(aligned)

    aborted = text(20)
    body = {"input_ids": aborted, "sampling_params": greedy(200), "rid": "to-abort", "stream": True}
    with post(f"{url}/generate", body, stream=True) as stream:
        lines = (line.removeprefix(b"data: ") for line in stream.iter_lines() if line.startswith(b"data: {"))
        next(lines)
        post(f"{url}/abort_request", {"rid": "to-abort"})
        assert b"abort" in b"".join(lines).replace(b"to-abort", b"")
    parts["abort"] = generate(aborted)

    # More than the pool holds, with equal prompts in one batch.
    crowd = [aligned + text(60) for _ in range(8)]
    parts["crowd"] = generate(crowd[0], *crowd, length=8) + generate(*crowd[::-1])
    return parts


def chat_through_gateway(url, log):
    """Two turns through `radixlib serve`, and what it then knows of the worker."""
    arguments = ["-m", "radixlib", "serve", "--worker-urls", url, "--health-check-timeout-secs", str(PATIENCE)]
    with server(arguments, "/health", log) as gateway:

        def worker():
            return requests.get(f"{gateway}/workers", timeout=PATIENCE).json()["workers"][0]

        wait_for(lambda: worker()["capacity"])
        messages, usages = [], []
        for question in "Name a colour.", "And another?":
            messages.append({"role": "user", "content": question})
            body = {"model": MODEL, "messages": messages, "temperature": 0, "max_tokens": 4}
            reply = post(f"{gateway}/v1/chat/completions", body).json()
            messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})
            usages.append(reply["usage"])
        return SimpleNamespace(messages=messages, usages=usages, worker=worker())


@pytest.fixture(scope="module")
def sessions(tmp_path_factory):
    """Both servers' replies and logs. They run one after the other."""
    results = []
    for flags in "", ADAPTIVE:
        folder, index = tmp_path_factory.mktemp("sglang"), EventIndex()
        endpoints = {name: f"ipc://{folder}/{name}" for name in ("endpoint", "replay_endpoint")}
        events = json.dumps({"publisher": "zmq", **endpoints})
        arguments = ["-m", "sglang.launch_server", "--model-path", MODEL, *f"{FLAGS} {flags}".split()]
        with (
            server([*arguments, "--kv-events-config", events], "/model_info", folder / "log") as url,
            EventSubscriber(index) as subscriber,
        ):
            subscriber.subscribe("worker", **endpoints)
            parts = run_session(url, index)
            chat = chat_through_gateway(url, folder / "gateway-log")
        results.append(SimpleNamespace(parts=parts, chat=chat, index=index, log=(folder / "log").read_text()))
    return results


def test_only_the_server_that_asks_gets_the_backend(sessions):
    stock, ours = sessions
    assert "source=default impl=UnifiedRadixCache" in stock.log
    assert "source=registered('radixlib') impl=RadixlibCache" in ours.log
    assert "radixlib's backend is the prefix cache, with adaptive eviction" in ours.log


@pytest.mark.parametrize("part", ["repeats", "chunks", "salts", "flush", "abort", "crowd"])
def test_greedy_output_equals_the_stock_caches(sessions, part):
    stock, ours = ([reply.answer for reply in session.parts[part]] for session in sessions)
    assert ours == stock


@pytest.mark.parametrize(
    ("part", "expected"),
    [("repeats", [0, 12, 0]), ("chunks", [0, 80, 48]), ("salts", [0, 0, 12]), ("flush", [0, 12]), ("abort", [16])],
)
def test_cached_tokens_are_equal_while_nothing_is_evicted(sessions, part, expected):
    stock, ours = ([reply.cached_tokens for reply in session.parts[part]] for session in sessions)
    assert ours == stock == expected


def test_the_crowd_caused_evictions_and_retractions(sessions):
    for session in sessions:
        first, again = session.parts["crowd"][:9], session.parts["crowd"][9:]
        assert any(reply.num_retractions for reply in first)
        assert min(reply.cached_tokens for reply in again) < max(reply.cached_tokens for reply in again) == 72


def test_the_published_events_make_sense_to_a_router(sessions):
    stats = sessions[1].index.stats()
    assert [stats[oddity] for oddity in ("repeats", "unknown_removals", "orphans", "refused")] == [0] * 4


def test_a_conversation_goes_through_the_gateway(sessions):
    stock, ours = (session.chat for session in sessions)
    assert ours.messages == stock.messages and all(message["content"] for message in ours.messages)
    cached = ours.usages[1]["prompt_tokens_details"]["cached_tokens"]
    assert cached > ours.usages[0]["prompt_tokens"] - PAGE
    assert (ours.worker["engine"], ours.worker["capacity"]) == ("sglang", POOL)
    assert (ours.worker["models"], ours.worker["load"]) == ([MODEL], 0)
    assert ours.worker["kv_usage"] is not None and ours.worker["cached_tokens"] > 0
