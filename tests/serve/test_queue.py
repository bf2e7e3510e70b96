"""`--queue`: requests wait in the server, and not in an engine."""

import asyncio

from tests.support.serve.mocks import WORDS, in_fleet, until

LONG = "a long prompt " * 400_000  # minutes of prefill, so that its worker is not taken to be free meanwhile


async def start_behind_a_long_prefill(fleet, flags=""):
    await fleet.start(("stall", 0), flags=f"--queue {flags}")
    first = asyncio.create_task(fleet.chat(LONG))
    await until(lambda: fleet.engines[0].busy)
    return first


async def join(fleet, text):
    before = fleet.server.waiting
    chat = asyncio.create_task(fleet.chat(text))
    await until(lambda: fleet.server.waiting > before)
    return chat


@in_fleet
async def test_requests_wait_for_the_first_token_before_them_and_the_least_work_goes_first(fleet):
    chats = [await start_behind_a_long_prefill(fleet), await join(fleet, "b" * 900_000), await join(fleet, "short")]
    assert fleet.counts() == [1]
    assert "radixlib_serve_requests_waiting 2.0" in (await fleet.get("/metrics"))[1]
    fleet.engines[0].go_on.set()
    assert await asyncio.gather(*chats) == [WORDS] * 3
    assert [seen.body["messages"][0]["content"][0] for seen in fleet.engines[0].seen] == ["a", "s", "b"]


@in_fleet
async def test_a_full_queue_gives_429_and_a_client_that_hangs_up_frees_its_place(fleet):
    first = await start_behind_a_long_prefill(fleet, "--queue-size 1")
    leaves = await join(fleet, "leaves")
    assert await fleet.chat("refused") == 429
    leaves.cancel()
    await until(lambda: not fleet.server.waiting)
    stays = await join(fleet, "stays")
    first.cancel()
    await until(lambda: fleet.counts() == [2])
    fleet.engines[0].go_on.set()
    assert (await stays, fleet.router.stats().routes) == (WORDS, 2)


@in_fleet
async def test_a_request_is_sent_once_it_has_waited_its_longest(fleet):
    first = await start_behind_a_long_prefill(fleet, "--queue-timeout-secs 50")
    second = await join(fleet, "waits")
    fleet.skipped += 50
    await until(lambda: fleet.counts() == [2])
    fleet.engines[0].go_on.set()
    assert await asyncio.gather(first, second) == [WORDS] * 2


@in_fleet
async def test_a_request_waits_for_a_worker_that_is_at_its_max_load(fleet):
    await fleet.start(("stall", 1), flags="--queue")
    fleet.router.set_max_load(fleet.engines[0].url, 1)
    first = asyncio.create_task(fleet.chat())
    await until(lambda: fleet.engines[0].busy)
    second = await join(fleet, "waits")
    fleet.engines[0].go_on.set()
    assert await asyncio.gather(first, second) == [WORDS] * 2


@in_fleet
async def test_a_failed_attempt_is_retried_and_errors_are_as_without_the_queue(fleet):
    await fleet.start(500, None, flags="--queue --policy round_robin")
    assert [await fleet.chat(), await fleet.chat(model="m" * 5000)] == [WORDS, 400]
    for engine in fleet.engines:
        fleet.router.set_healthy(engine.url, False)
    assert await fleet.chat() == 503


@in_fleet
async def test_requests_that_wait_take_no_place_of_those_in_flight(fleet):
    await fleet.start(("stall", 1), flags="--queue --max-concurrent-requests 2 --queue-size 5")
    chats = []
    for count in range(1, 8):
        chats.append(asyncio.create_task(fleet.chat()))
        await until(lambda count=count: fleet.server.waiting + fleet.engines[0].busy == count)
    assert (fleet.engines[0].busy, await fleet.chat()) == (2, 429)
    chats.pop(0).cancel()
    await until(lambda: fleet.counts() == [3])
    fleet.engines[0].go_on.set()
    assert await asyncio.gather(*chats) == [WORDS] * 6


@in_fleet
async def test_only_a_client_that_gets_keep_alives_waits_past_its_own_timeout(fleet):
    chats = [await start_behind_a_long_prefill(fleet)]
    fleet.router.set_max_load(fleet.engines[0].url, 1)
    chats.append(await join(fleet, "streamed"))
    whole = asyncio.create_task(fleet.chat(stream=False))
    await until(lambda: fleet.server.waiting == 2)
    fleet.skipped += 540
    assert (await whole, fleet.server.waiting) == (429, 1)
    fleet.engines[0].go_on.set()
    assert await asyncio.gather(*chats) == [WORDS] * 2
