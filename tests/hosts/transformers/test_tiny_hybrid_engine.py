"""Holds the hybrid engine to Transformers' own forward pass, on small models with seeded weights.

`make engine-check` runs it.
"""

import copy
import random

import pytest
import torch
from transformers import Gemma3ForCausalLM, Gemma3TextConfig, Qwen3_5ForCausalLM, Qwen3_5TextConfig

from docs.examples.tiny_engine import Request
from docs.examples.tiny_hybrid_engine import ATTENTION, HybridEngine
from radixlib import HostTier

PAGE = 4
NEW_TOKENS = 3
SHAPE = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 64, "head_dim": 16, "initializer_range": 0.2}
SHAPE |= {"num_hidden_layers": 3, "num_attention_heads": 2, "num_key_value_heads": 1}


def window_model():
    layers = ["sliding_attention", "full_attention", "sliding_attention"]
    return Gemma3ForCausalLM(Gemma3TextConfig(**SHAPE, layer_types=layers, sliding_window=10, query_pre_attn_scalar=16))


def recurrent_model():
    heads = {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
    heads |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
    layers = ["linear_attention", "full_attention", "linear_attention"]
    model = Qwen3_5ForCausalLM(Qwen3_5TextConfig(**SHAPE, **heads, layer_types=layers))
    # As initialised, a state fades within a token or two, and a wrong one would not show.
    for name, weights in model.named_parameters():
        if name.endswith("A_log"):
            torch.nn.init.constant_(weights, -5)
    return model


class Subject:
    def __init__(self, make_model):
        torch.manual_seed(0)
        self.stock = make_model().eval()
        self.paged = copy.deepcopy(self.stock)
        self.paged.set_attn_implementation(ATTENTION)

    def engine(self, capacity=256, **options):
        options = {"window_capacity": 256, "state_capacity": 32, "chunk": 4 * PAGE} | options
        return HybridEngine(self.paged, capacity=capacity, page_size=PAGE, **options)

    @torch.inference_mode()
    def assert_unchanged(self, *requests):
        """The requests got the logits of the stock model, and so does the engine with its cache off."""
        for request in requests:
            uncached = answer(self.engine(sharing=False, chunk=256), request.prompt)
            assert uncached.cached == 0
            tokens = torch.tensor([request.prompt + request.output[:-1]])
            expected = self.stock(tokens, use_cache=False, logits_to_keep=NEW_TOKENS).logits[0]
            for answered in request, uncached:
                torch.testing.assert_close(torch.stack(answered.logits), expected, rtol=0, atol=1e-4)


@pytest.fixture(scope="module", params=[window_model, recurrent_model])
def subject(request):
    torch.set_num_threads(1)  # the models are too small to gain from more
    return Subject(request.param)


def document(seed, length):
    return random.Random(seed).choices(range(SHAPE["vocab_size"]), k=length)


def answer(engine, prompt):
    request = Request(prompt, NEW_TOKENS)
    engine.run([request])
    engine.manager.check()
    return request


def next_turn(request):
    return request.prompt + request.output + document(99, 5)


def test_a_later_turn_resumes_from_the_output(subject):
    engine = subject.engine()
    first = answer(engine, document(0, 10 * PAGE - 1))
    second = answer(engine, next_turn(first))
    assert (first.cached, second.cached) == (0, 10 * PAGE)
    subject.assert_unchanged(first, second)


def test_a_branch_is_computed_once_more_and_then_shared(subject):
    """The first prompt's window KV and states at the branch are evicted or were never kept."""
    engine = subject.engine(window_capacity=8 * PAGE, state_capacity=2 + 2)
    requests = [
        answer(engine, document(1, 3 * PAGE) + document(seed, length)) for seed, length in [(2, 60), (3, 2), (4, 2)]
    ]
    assert [request.cached for request in requests] == [0, 0, 3 * PAGE]
    subject.assert_unchanged(*requests)


def test_eviction(subject):
    engine = subject.engine(capacity=20 * PAGE)
    first = answer(engine, document(5, 12 * PAGE + 1))
    intruder = answer(engine, document(6, 11 * PAGE + 1))
    again = answer(engine, first.prompt)
    assert again.cached == 8 * PAGE, "the intruder's twelve pages overwrite the last four of the prompt"
    subject.assert_unchanged(first, intruder, again)


def pushed_to_the_host(engine):
    first = answer(engine, document(7, 10 * PAGE + 1))
    answer(engine, first.prompt)
    answer(engine, document(8, 15 * PAGE + 1))
    assert engine.manager.cache.total_size == 15 * PAGE and engine.manager.cache.peek(first.prompt) == 0
    return first


@pytest.mark.parametrize("write_policy", ["write_through", "write_through_selective", "write_back"])
def test_a_conversation_comes_back_from_the_host(subject, write_policy):
    engine = subject.engine(capacity=16 * PAGE, host=HostTier(256, write_policy))
    second = answer(engine, next_turn(pushed_to_the_host(engine)))
    assert second.cached == engine.loaded_tokens == 10 * PAGE
    subject.assert_unchanged(second)


@pytest.mark.parametrize("stable_slots", [False, True])
@pytest.mark.parametrize("write_policy", [None, "write_through", "write_back"])
def test_conversations_that_crowd_every_pool(subject, write_policy, stable_slots):
    host = HostTier(48 * PAGE, write_policy) if write_policy else None
    sizes = {"capacity": 20 * PAGE, "window_capacity": 30 * PAGE, "state_capacity": 14}
    engine = subject.engine(**sizes, host=host, stable_slots=stable_slots)
    first = [Request(document(9, 18) + document(seed, 21), NEW_TOKENS) for seed in range(10, 14)]
    engine.run(first)
    second = [Request(next_turn(request), NEW_TOKENS) for request in reversed(first)]
    engine.run(second)
    engine.manager.check()
    assert engine.manager.available_size == 20 * PAGE
    assert (
        engine.preemptions and engine.manager.cache.stats().evicted_tokens and bool(engine.loaded_tokens) == bool(host)
    )
    assert any(request.cached for request in second)
    subject.assert_unchanged(*first, *second)


def test_a_wrong_slot_in_any_pool_would_show(subject):
    engine = subject.engine()
    for pool in ["host_kv", *(["window_kv"] if engine.window_layers else ["states", "convolutions"])]:
        engine = subject.engine(capacity=16 * PAGE, host=HostTier(256))
        first = pushed_to_the_host(engine)
        memory = getattr(engine, pool)
        setattr(engine, pool, memory.roll(PAGE, 2) if pool.endswith("kv") else memory.roll(1, 0))
        second = answer(engine, next_turn(first))
        with pytest.raises(AssertionError, match="not close"):
            subject.assert_unchanged(second)
