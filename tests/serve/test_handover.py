"""Prefill and decode pools."""

import asyncio
import json

import pytest

from tests.support.serve.mocks import WORDS, chat_body, in_fleet, until

pytestmark = pytest.mark.usefixtures("either_path")


async def start(fleet, prefill_faults, decode_faults, *flags, suffixes=("", "")):
    for fault in prefill_faults:
        flags += ("--prefill", (await fleet.add(fault)).url + suffixes[0], "8998")
    for fault in decode_faults:
        flags += ("--decode", (await fleet.add(fault)).url + suffixes[1])
    await fleet.serve("--pd-disaggregation", "--policy", "round_robin", "--disable-health-check", *flags)


def loads(fleet):
    return [worker.load for worker in fleet.router.workers]


@in_fleet
async def test_both_sides_get_the_same_room_which_no_client_can_choose(fleet):
    await start(fleet, [None], [None])
    body = chat_body(bootstrap_host="elsewhere.invalid", bootstrap_room=1)
    for _ in range(2):
        await fleet.post("/v1/chat/completions", body, headers={"X-Override-Bootstrap-Host": "elsewhere.invalid"})
    await until(lambda: fleet.counts() == [2, 2])
    prefill, decode = ([seen.body for seen in engine.seen] for engine in fleet.engines)
    assert prefill == decode
    assert {(one["bootstrap_host"], one["bootstrap_port"]) for one in prefill} == {("127.0.0.1", 8998)}
    assert len({1, *(one["bootstrap_room"] for one in prefill)}) == 3
    assert "X-Override-Bootstrap-Host" not in fleet.engines[1].seen[0].headers


@in_fleet
async def test_a_batch_has_a_room_for_each_prompt_and_each_side_its_own_rank(fleet):
    await start(fleet, [None], [None], suffixes=("@1", "@3"))
    await fleet.post("/generate", {"input_ids": [[1], [2, 3]]})
    await until(lambda: fleet.counts() == [1, 1])
    prefill, decode = (engine.seen[0].body for engine in fleet.engines)
    assert (prefill["bootstrap_port"], len(set(prefill["bootstrap_room"]))) == ([8998, 8998], 2)
    assert (prefill["routed_dp_rank"], decode["routed_dp_rank"], decode["disagg_prefill_dp_rank"]) == (1, 3, 1)


@pytest.mark.parametrize("stream", [False, True])
@in_fleet
async def test_each_sides_load_ends_with_its_own_work(fleet, stream):
    await start(fleet, [("stall", 0)], [("stall", 0)])
    prefill, decode = fleet.engines
    request = asyncio.create_task(fleet.post("/v1/chat/completions", chat_body(stream=stream)))
    await until(lambda: prefill.busy and decode.busy)
    assert loads(fleet) == [1, 1]
    prefill.go_on.set()
    await until(lambda: loads(fleet) == [0, 1])
    decode.go_on.set()
    assert (await request)[0] == 200


@in_fleet
async def test_the_decode_workers_first_token_ends_the_prefill_too(fleet):
    await start(fleet, [("stall", 0)], [("stall", 1)])
    async with fleet.http.post("/v1/chat/completions", json=chat_body()):
        assert loads(fleet) == [0, 1]


@pytest.mark.parametrize("fault", ["down", 500, ("crash", 0)])
@pytest.mark.parametrize("side", [0, 1])
@in_fleet
async def test_either_sides_failure_ends_both(fleet, side, fault):
    faults = [[("stall", 0)], [("stall", 0)]]
    faults[side] = [fault]
    await start(fleet, *faults, "--disable-retries")
    assert await fleet.chat() == (500 if fault == 500 else 502)


@pytest.mark.parametrize("side", [0, 1])
@in_fleet
async def test_a_retry_takes_a_new_room_and_blames_only_the_side_that_failed(fleet, side):
    await start(fleet, *([[500, None], [("stall", 0)]] if side == 0 else [[("stall", 0)], [500, None]]))
    broken, other_side = (fleet.engines[0], fleet.engines[2]) if side == 0 else (fleet.engines[1], fleet.engines[0])
    chat = asyncio.create_task(fleet.chat())
    await until(lambda: fleet.router.stats().routes == 2)
    other_side.go_on.set()
    assert await chat == WORDS
    assert [stats.worker.url for stats in fleet.router.worker_stats() if stats.failures] == [broken.url]
    assert len({seen.body["bootstrap_room"] for engine in fleet.engines for seen in engine.seen}) == 2


@in_fleet
async def test_a_client_that_hangs_up_ends_both(fleet):
    await start(fleet, [("stall", 0)], [("stall", 0)])
    chat = asyncio.create_task(fleet.chat())
    await until(lambda: all(engine.busy for engine in fleet.engines))
    chat.cancel()


@pytest.mark.parametrize("stream", [False, True])
@in_fleet
async def test_the_prompts_logprobs_come_from_the_prefill_worker(fleet, stream):
    await start(fleet, [None], [None])
    fleet.engines[0].prompt_logprobs = [[None, 5, None], [-0.5, 6, None]]
    _, text = await fleet.post("/generate", {"text": "hi", "return_logprob": True, "stream": stream})
    *parts, last = text.removeprefix(": keep-alive\n\n").replace("data: {", "{").strip().split("\n\n")
    assert last == "data: [DONE]" or not stream
    logprobs = [json.loads(part)["meta_info"]["input_token_logprobs"] for part in parts or [last]]
    assert logprobs == [fleet.engines[0].prompt_logprobs] * (len(WORDS) if stream else 1)


@in_fleet
async def test_each_kind_of_the_prompts_logprobs_is_merged_or_refused(fleet):
    await start(fleet, [None], [None])
    known = {"input_top_logprobs": [None, [[-0.5, 7, None]]], "input_token_ids_logprobs": [None, [[-2.0, 9, None]]]}
    fleet.engines[0].meta_info = known = known | {"input_top_logprobs_shape": [1, 1]}
    fleet.engines[1].meta_info = {"input_top_logprobs": [], "input_top_logprobs_shape": [0, 1]}
    _, text = await fleet.post("/generate", {"text": "hi", "return_logprob": True})
    assert json.loads(text)["meta_info"].items() >= known.items()
    status, text = await fleet.post("/v1/completions", {"prompt": "hi", "echo": True, "logprobs": 1})
    assert (status, "/generate" in text) == (400, True)


@in_fleet
async def test_a_bootstrap_port_that_is_not_given_is_sent_as_null(fleet):
    await fleet.serve("--prefill", (await fleet.add()).url, "--decode", (await fleet.add()).url)
    assert await fleet.chat() == WORDS
    assert fleet.engines[1].seen[0].body["bootstrap_port"] is None


@in_fleet
async def test_each_of_a_chats_answers_has_a_room_up_to_a_limit(fleet):
    await start(fleet, [None], [None])
    assert [await fleet.chat(n=10**12), await fleet.chat(n=3)] == [400, WORDS]
    assert len(set(fleet.engines[1].seen[0].body["bootstrap_room"])) == 3


@in_fleet
async def test_embeddings_are_refused(fleet):
    await start(fleet, [None], [None])
    status, text = await fleet.post("/v1/embeddings", {"input": "hi"})
    assert (status, "regular workers" in text, fleet.counts()) == (400, True, [0, 0])
