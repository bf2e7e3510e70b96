"""The callback in LiteLLM's real `Router`, in front of mock engines. `make test-litellm` runs it."""

import asyncio
import os
from contextlib import suppress

import pytest

for table in ["MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES"]:
    os.environ[f"LITELLM_LOCAL_{table}"] = "True"  # or LiteLLM would fetch it

import litellm  # noqa: E402

from radixlib import Router  # noqa: E402
from radixlib.integrations.litellm import RoutingCallback  # noqa: E402
from tests.support.manual import samples_titled  # noqa: E402
from tests.support.serve.mocks import CACHED_TOKENS, WORDS, in_fleet, until  # noqa: E402


async def start(fleet, *faults, policy=None, **options):
    """LiteLLM's router over one deployment for each fault, and ours, whose clock `fleet.skipped` moves on."""
    deployments = []
    for number, fault in enumerate(faults):
        settings = {"model": "hosted_vllm/m", "api_base": f"{(await fleet.add(fault)).url}/v1", "api_key": "key"}
        deployments.append({"model_name": "chat", "litellm_params": settings, "model_info": {"id": f"d{number}"}})
    ours = Router(policy, clock=fleet.clock)
    litellm.logging_callback_manager._reset_all_callbacks()
    litellm.callbacks = [RoutingCallback(ours)]
    return litellm.Router(deployments, **{"num_retries": 0, "disable_cooldowns": True, **options}), ours


def say(*texts):
    return [{"role": "user", "content": text} for text in texts]


pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")  # LiteLLM's own


async def idle(ours):
    await until(lambda: ours.stats().load == 0)


@pytest.mark.parametrize("stream", [False, True])
@in_fleet
async def test_conversations_stay_with_their_deployments(fleet, stream):
    theirs, ours = await start(fleet, None, None, None)
    shared = {"team": "a"}  # LiteLLM writes into it, and makes no copy

    async def chat(topic, turns):
        answer = await theirs.acompletion("chat", say(*[f"{topic} " * 2000] * turns), stream=stream, metadata=shared)
        if stream:
            return "".join([chunk.choices[0].delta.content or "" async for chunk in answer if chunk.choices])
        return answer.choices[0].message.content

    for turns in range(1, 5):
        assert await asyncio.gather(*(chat(topic, turns) for topic in range(6))) == ["".join(WORDS)] * 6
        await idle(ours)
    topics = [{seen.body["messages"][0]["content"] for seen in engine.seen} for engine in fleet.engines]
    assert (sum(map(len, topics)), all(topics)) == (6, True)
    assert sum(stats.cached_tokens for stats in ours.worker_stats()) == 24 * CACHED_TOKENS
    assert all("radixlib" not in str(seen.body) for engine in fleet.engines for seen in engine.seen)


@in_fleet
async def test_any_policy_chooses(fleet):
    theirs, ours = await start(fleet, None, None, None, policy="manual")
    for number in range(9):
        await theirs.acompletion("chat", say(str(number)), user="someone")
    assert sorted(fleet.counts()) == [0, 0, 9]
    await idle(ours)


@in_fleet
async def test_the_other_kinds_of_call_end_their_routes(fleet):
    theirs, ours = await start(fleet, None, None)
    await theirs.aembedding("chat", input=["hi " * 99])
    await theirs.atext_completion("chat", prompt="hi " * 99)
    await theirs.aanthropic_messages(model="chat", messages=say("hi " * 99), max_tokens=9)
    await idle(ours)
    assert ours.stats().routes == 3


@in_fleet
async def test_a_first_token_is_seen_and_a_stream_that_is_given_up_expires(fleet):
    theirs, ours = await start(fleet, ("stall", 2))
    stream = await theirs.acompletion("chat", say("hi " * 99), stream=True)
    assert ours.stats().pending_tokens
    await anext(stream)
    await until(lambda: not ours.stats().pending_tokens)
    assert ours.stats().load == 1
    fleet.engines[0].go_on.set()
    del stream
    fleet.skipped += 601
    await theirs.acompletion("chat", say("hi"))
    await idle(ours)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("fault, failures, refusals", [(500, 1, 0), ("down", 1, 0), (429, 0, 1)])
@in_fleet
async def test_a_retry_goes_elsewhere_and_then_the_failure_counts(fleet, fault, failures, refusals, stream):
    theirs, ours = await start(fleet, fault, None, policy="round_robin", num_retries=1)
    answer = await theirs.acompletion("chat", say("hi"), stream=stream)
    assert not stream or [chunk async for chunk in answer]
    await idle(ours)
    assert [(stats.failures, stats.refusals) for stats in ours.worker_stats()] == [(failures, refusals), (0, 0)]


@in_fleet
async def test_what_fails_everywhere_blames_nobody(fleet):
    theirs, ours = await start(fleet, 500, 500, num_retries=2)
    with pytest.raises(litellm.InternalServerError):
        await theirs.acompletion("chat", say("hi"))
    await idle(ours)
    assert (all(fleet.counts()), ours.stats().failures) == (True, 0)


@in_fleet
async def test_a_stream_that_breaks_off_ends_its_route(fleet):
    theirs, ours = await start(fleet, ("crash", 1))
    with pytest.raises(Exception, match="litellm"):
        _ = [chunk async for chunk in await theirs.acompletion("chat", say("hi"), stream=True)]
    await idle(ours)


@in_fleet
async def test_a_deleted_deployment_gets_nothing_and_is_forgotten(fleet):
    theirs, ours = await start(fleet, None, None, policy="round_robin")
    await theirs.acompletion("chat", say("hi"))
    theirs.delete_deployment("d0")
    for fleet.skipped in (0, 0, 3601):
        await theirs.acompletion("chat", say("hi"))
    assert (fleet.counts(), [worker.url for worker in ours.workers]) == ([1, 3], ["d1"])


@pytest.mark.parametrize("sample", samples_titled("needs LiteLLM"), ids=len)
@in_fleet
async def test_the_manuals_sample(fleet, sample):
    names = {}
    for port in (8000, 8001):
        sample = sample.replace(f"http://127.0.0.1:{port}", (await fleet.add()).url)
    litellm.logging_callback_manager._reset_all_callbacks()
    exec(sample, names)
    assert await names["ask"]("hi") == "".join(WORDS)
    assert [worker.capacity for worker in names["callback"].router.workers] == [500_000] * 2


@in_fleet
async def test_a_sessions_next_call_is_no_retry(fleet):
    theirs, ours = await start(fleet, None, None)
    for number in range(6):
        for engine in fleet.engines:
            engine.fault = None if number % 2 else 500
        with suppress(litellm.InternalServerError):
            await theirs.acompletion("chat", say("word " * 2000, str(number)), litellm_trace_id="one")
        await idle(ours)
    assert (ours.stats().failures, sum(fleet.counts())) == (0, 6)
