"""Holds the tiny engine to Transformers' own `generate`, with the cache on and off. `make engine-check` runs it."""

import random

import pytest
import torch
from transformers import AutoModelForCausalLM

from docs.examples.tiny_engine import MODEL, Engine, Request, load_model
from radixlib import CapacityError

PAGE = 16
NEW_TOKENS = 6


def document(seed, length):
    return random.Random(seed).choices(range(50_000), k=length)


@pytest.fixture(scope="module")
def model():
    return load_model()


@pytest.fixture(scope="module")
def assert_unchanged(model):
    """Asserts that finished requests got what the stock model gives, as does the engine with its cache off."""
    stock = AutoModelForCausalLM.from_pretrained(MODEL)
    stock.generation_config.update(eos_token_id=None, do_sample=False, output_logits=True, return_dict_in_generate=True)
    uncached = Engine(model, capacity=1024, chunk=1024, sharing=False)

    def check(*requests):
        for request in requests:
            expected = stock.generate(torch.tensor([request.prompt]), max_new_tokens=request.max_new_tokens)
            again = Request(request.prompt, request.max_new_tokens)
            uncached.run([again])
            assert again.cached == 0
            for answered in (request, again):
                assert answered.output == expected.sequences[0, len(request.prompt) :].tolist()
                torch.testing.assert_close(torch.stack(answered.logits), torch.cat(expected.logits), rtol=0, atol=1e-3)

    return check


def answer(engine, prompt, new_tokens=NEW_TOKENS):
    request = Request(prompt, new_tokens)
    engine.run([request])
    engine.manager.check()
    return request


def test_a_later_turn_reuses_the_prompt_and_the_output(model, assert_unchanged):
    engine = Engine(model, capacity=256, page_size=PAGE)
    first = answer(engine, document(0, 4 * PAGE - 3))
    second = answer(engine, first.prompt + first.output + document(1, 10))
    assert (first.cached, second.cached) == (0, 4 * PAGE)
    assert_unchanged(first, second)


def test_eviction(model, assert_unchanged):
    engine = Engine(model, capacity=10 * PAGE, page_size=PAGE)
    prompt = document(2, 6 * PAGE + 1)
    first = answer(engine, prompt)
    assert engine.manager.cache.peek(prompt) == 6 * PAGE
    intruder = answer(engine, document(3, 6 * PAGE + 1))
    again = answer(engine, prompt)
    assert again.cached == 3 * PAGE, "the intruder's seven pages overwrite the last three of the prompt"
    assert_unchanged(first, intruder, again)


def test_chunked_prefill_is_shared_before_it_ends(model, assert_unchanged):
    engine = Engine(model, capacity=512, page_size=PAGE, chunk=40)
    early, late = (Request(document(4, 130) + document(seed, 9), NEW_TOKENS) for seed in (5, 6))
    engine.waiting.append(early)
    for computed in (40, 80):
        engine.step()
        assert (early.computed, early.output) == (computed, [])
    engine.run([late])
    assert late.cached == 80
    assert_unchanged(early, late)


def test_concurrent_requests_end_up_on_the_same_pages(model, assert_unchanged):
    engine = Engine(model, capacity=512, page_size=PAGE, chunk=40)
    requests = [Request(document(7, 5 * PAGE) + document(seed, 20), NEW_TOKENS) for seed in (8, 9)]
    engine.waiting.extend(requests)
    engine.admit()
    one, other = engine.running.values()
    assert set(one.slots).isdisjoint(other.slots)
    while not all(request.output for request in requests):
        engine.step()
    assert one.slots[:5].tolist() == other.slots[:5].tolist()
    assert set(one.slots[5:]).isdisjoint(other.slots[5:])
    # A third request takes the freed duplicates, and would corrupt whoever still read them.
    requests.append(Request(document(10, 16 * PAGE), 1))
    engine.waiting.append(requests[-1])
    engine.admit()
    assert len(engine.running) == 3
    engine.run()
    engine.manager.check()
    assert_unchanged(*requests)


def test_requests_wait_for_room_and_leave_no_slot_behind(model, assert_unchanged):
    engine = Engine(model, capacity=6 * PAGE, page_size=PAGE)
    requests = [Request(document(seed, 4 * PAGE), NEW_TOKENS) for seed in (11, 12)]
    engine.waiting.extend(requests)
    engine.step()
    assert (len(engine.running), len(engine.waiting)) == (1, 1)
    engine.run()
    with pytest.raises(CapacityError):
        answer(engine, document(13, 6 * PAGE))
    assert engine.manager.available_size == 6 * PAGE
    assert_unchanged(*requests)
