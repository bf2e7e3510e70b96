"""Three `radixlib serve --sync` processes in front of one fleet, on a real Redis."""

import asyncio
import json

import pytest

from tests.support.redis_server import RedisServer
from tests.support.serve.mocks import WORDS, Fleet, chat_body, in_fleet, until
from tests.support.serve.process import launch


@pytest.fixture
def redis():
    with RedisServer() as server:
        yield server


async def start_front(fleet, redis):
    front = await fleet.enter_async_context(Fleet())
    front.process = await launch(front, "--sync", redis.url, "--worker-urls", *(one.url for one in fleet.engines))
    return front


async def until_load_is(load, fronts):
    for front in fronts:
        while sum(row["load"] for row in (await front.get("/workers"))[1]["workers"]) != load:
            await asyncio.sleep(0.02)


async def until_connected(is_connected, fronts):
    for front in fronts:
        while f"radixlib_serve_sync_connected {is_connected:d}" not in (await front.get("/metrics"))[1]:
            await asyncio.sleep(0.02)


def turns(topic, count):
    """Mostly the first, or a worker that seems faster on a busy machine would rightly get the conversation."""
    return [f"{topic}, turn {turn}. " * (30 if turn else 1500) for turn in range(count)]


def homes_of(fleet, topic):
    opening = turns(topic, 1)[0]
    return {one.url for one in fleet.engines for seen in one.seen if opening in json.dumps(seen.body)}


async def stalled_chat(fleet, front, texts):
    """An answer that has begun, and goes no further. Close it."""
    for engine in fleet.engines:
        engine.fault = ("stall", 1)
    response = await front.http.post("/v1/chat/completions", json=chat_body(*texts))
    await until(lambda: any(engine.busy for engine in fleet.engines))
    for engine in fleet.engines:
        engine.fault = None
    return response


async def converse(fleet, fronts, topics, first_turn, last_turn):
    """Each turn reaches another front. All of them must see its load, which also shows that they have heard of it."""
    for turn in range(first_turn, last_turn + 1):
        for number, topic in enumerate(topics):
            response = await stalled_chat(fleet, fronts[(turn + number) % len(fronts)], turns(topic, turn))
            await until_load_is(1, fronts)
            response.close()
            await until_load_is(0, fronts)
            await until(lambda: not any(engine.busy for engine in fleet.engines))
    assert [len(homes_of(fleet, topic)) for topic in topics] == [1] * len(topics)


@in_fleet(patience=600)
async def test_three_servers_decide_like_one_and_outlive_each_other_and_redis(fleet, redis):
    for _ in range(4):
        await fleet.add()
    fronts = await asyncio.gather(*(start_front(fleet, redis) for _ in range(3)))
    topics = [f"{number} of many" for number in range(8)]
    await converse(fleet, fronts, topics, 1, 3)
    assert len(set.union(*(homes_of(fleet, topic) for topic in topics))) > 1

    stored = json.loads((await fronts[0].post("/v1/responses", {"model": "m", "input": "hi"}))[1])["id"]
    await converse(fleet, fronts, ["after the response"], 3, 3)  # through the same front, so the id has arrived too
    for front in fronts[1:] * 4:
        assert (await front.post("/v1/responses", {"model": "m", "input": "on", "previous_response_id": stored}))[
            0
        ] == 200
    await until_load_is(0, fronts)

    killed = fronts.pop()
    orphan = await stalled_chat(fleet, killed, ["orphan"])
    await until_load_is(1, fronts)
    killed.process.kill()
    orphan.close()
    assert [await front.chat("meanwhile") for front in fronts] == [WORDS] * 2
    fronts.append(await start_front(fleet, redis))  # it warms up from Redis
    await until_load_is(0, fronts)
    await converse(fleet, fronts, topics, 4, 5)

    ends_unheard = await stalled_chat(fleet, fronts[0], ["unheard"])
    await until_load_is(1, fronts)
    redis.kill()
    ends_unheard.close()
    await until_connected(False, fronts)
    assert [await front.chat(*turns(f"outage {n}", 1)) for n, front in enumerate(fronts)] == [WORDS] * 3
    await until_load_is(0, fronts)
    redis.start()
    await until_connected(True, fronts)
    await converse(fleet, fronts, ["a", "b", "c"], 1, 1)  # each front has now sent what it had kept
    await converse(fleet, fronts, [*(f"outage {n}" for n in range(3)), *topics], 7, 7)
