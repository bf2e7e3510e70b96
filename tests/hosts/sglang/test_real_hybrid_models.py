"""Tiny hybrid models with seeded weights in real SGLang engines on the CPU, with the advisor and without."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from tests.support.processes import free_port
from tests.support.sglang.cpu_kernels import read_windows_from_their_pool
from tests.support.sglang.engine import Engine, Request
from tests.support.sglang.flags import CPU_FLAGS, HOST_TIER, RADIXLIB
from tests.support.sglang.models import DENSE, GEMMA3, GPT_OSS, QWEN3_5
from tests.support.sglang.servers import greedy, post, server

# isort: split
from sglang.srt.managers import scheduler

VOCABULARY = 512
SIZE = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": VOCABULARY, "max_position_embeddings": 512}
SIZE |= {"initializer_range": 0.3, "tie_word_embeddings": False}
POOLS = "--max-total-tokens 320 --context-length 256 --max-running-requests 2 --max-mamba-cache-size 8"
MODELS = {"gemma3": GEMMA3, "gpt-oss": GPT_OSS, "qwen3.5": QWEN3_5}


def save(model, folder):
    settings = model.config | SIZE
    model_class = getattr(transformers, settings.pop("architectures")[0])
    del settings["model_type"]
    torch.manual_seed(0)
    built = model_class(model_class.config_class(**settings))
    if model is GEMMA3:  # or it only repeats its last token
        built.get_input_embeddings().weight.data *= 0.01
    built.save_pretrained(folder)


def converse(engine):
    """Six chats in a pool that is too small for them, two at a time."""
    rng, replies = random.Random(0), []
    chats = [rng.choices(range(3, VOCABULARY), k=rng.randrange(40, 70)) for _ in range(6)]
    for pair in (0, 1), (0, 1), (2, 3), (4, 0), (5, 2), (1, 3), (4, 5), (0, 2):
        replies += engine.run([Request(chats[chat], 8) for chat in pair], at_once=2)
        for chat, reply in zip(pair, replies[-2:], strict=True):
            chats[chat] = chats[chat] + reply.answer + rng.choices(range(3, VOCABULARY), k=6)
    return replies


def count_calls(owner, name):
    calls, method = [], getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: calls.append(args) or method(*args, **kwargs))
    return calls


@pytest.mark.parametrize("tier", ["", HOST_TIER], ids=["device", "host tier"])
@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_the_answers_are_the_same_through_hits_eviction_and_retraction(model, tier, tmp_path, monkeypatch):
    read_windows_from_their_pool(monkeypatch)
    save(model, tmp_path)
    uncached = converse(Engine(f"{POOLS} --disable-radix-cache", model, tmp_path))
    monkeypatch.setattr(scheduler, "TEST_RETRACT", True)
    stock = converse(Engine(f"{POOLS} {tier}", model, tmp_path))
    engine = Engine(f"{POOLS} {tier} {RADIXLIB}", model, tmp_path)
    evictions = count_calls(engine.cache.tree_core, "evict_device_start")
    loads = count_calls(engine.cache, "init_load_back")
    ours = converse(engine)

    answers = [reply.answer for reply in ours]
    assert answers == [reply.answer for reply in stock] == [reply.answer for reply in uncached]
    assert len(set(map(tuple, answers))) == len(answers), "the answers do not depend on the prompts"
    assert any(reply.cached_tokens for reply in ours) and any(reply.retractions for reply in ours)
    assert evictions and bool(loads) == bool(tier)
    assert not engine.cache.advisor.advice.has_failed


def test_the_answers_are_the_same_from_split_prefill_and_decode_servers(tmp_path):
    save(DENSE, tmp_path)
    rng = random.Random(0)
    documents = [rng.choices(range(3, VOCABULARY), k=60) for _ in range(8)]
    prompts = [documents[number] + [3 + turn] for turn, number in enumerate([0, 0, 1, 2, 3, 0, 4, 5, 6, 7, 0, 1, 7])]
    expected = Engine(f"{POOLS} --disable-radix-cache", DENSE, tmp_path).run([Request(one, 8) for one in prompts])

    bootstrap = free_port()
    flags = (
        f"-m sglang.launch_server --model-path {tmp_path} {CPU_FLAGS} {POOLS} {RADIXLIB} --skip-tokenizer-init "
        "--skip-server-warmup --sleep-on-idle --disable-overlap-schedule --num-reserved-decode-tokens 8 "
        f"--disaggregation-transfer-backend mooncake_tcp --disaggregation-bootstrap-port {bootstrap}"
    )
    decoding = "decode --disaggregation-decode-enable-radix-cache --disaggregation-decode-retraction-backup cpu_tensor"
    logs, replies = [tmp_path / "prefill.log", tmp_path / "decode.log"], []
    with (
        server(f"{flags} --disaggregation-mode prefill".split(), "/model_info", logs[0], {}) as prefill,
        server(f"{flags} --disaggregation-mode {decoding}".split(), "/model_info", logs[1], {}) as decode,
        ThreadPoolExecutor(1) as thread,
    ):
        for room, prompt in enumerate(prompts, 1):
            body = {"input_ids": prompt, "sampling_params": greedy(8)}
            body |= {"bootstrap_host": "127.0.0.1", "bootstrap_port": bootstrap, "bootstrap_room": room}
            prefilled = thread.submit(post, f"{prefill}/generate", body)
            replies.append(post(f"{decode}/generate", body).json())
            prefilled.result()

    assert [reply["output_ids"] for reply in replies] == [reply.answer for reply in expected]
    # The first document has come back, so it outlasts the five after it, which LRU would keep instead.
    assert [reply["meta_info"]["cached_tokens"] for reply in replies][10] == 60
    for log in logs:
        assert "radixlib's advisor orders the evictions" in log.read_text()
        assert "radixlib failed" not in log.read_text()
