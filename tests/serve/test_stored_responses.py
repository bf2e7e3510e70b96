"""Responses that one worker alone has stored."""

import pytest

from tests.support.serve import pages
from tests.support.serve.mocks import in_fleet


async def respond(fleet, *, stream=False, **fields):
    """The id of a new response."""
    answer = await fleet.openai().responses.create(**{"model": "m", "input": "hi", **fields}, stream=stream)
    return [event async for event in answer][-1].response.id if stream else answer.id


@pytest.mark.parametrize("stream, flags", [(False, ""), (True, ""), (True, "--queue")])
@in_fleet
async def test_a_follow_up_goes_straight_to_the_worker_that_has_the_history(fleet, stream, flags):
    await fleet.start(None, None, None, flags=f"--policy round_robin {flags}")
    latest = [await respond(fleet, stream=stream) for _ in range(3)]
    for _ in range(2):
        latest = [await respond(fleet, stream=stream, previous_response_id=name) for name in reversed(latest)]
    assert fleet.counts() == [3, 3, 3]


@in_fleet
async def test_a_response_is_fetched_cancelled_and_deleted_where_it_is(fleet, tmp_path):
    for model in "ab":
        await fleet.add(pages=pages.vllm(model=model))
    config = tmp_path / "fleet.toml"
    config.write_text(
        f'workers = [{{url="{fleet.engines[0].url}",model="a"}},{{url="{fleet.engines[1].url}",model="b"}}]'
    )
    await fleet.serve("--config", str(config))
    client, name = fleet.openai(), await respond(fleet, model="b")
    assert (await client.responses.retrieve(name)).id == (await client.responses.cancel(name)).id == name
    await client.responses.delete(name)
    assert fleet.router.worker_stats()[0].routes == 0


@in_fleet
async def test_an_id_that_the_server_never_saw_is_looked_for_on_each_worker_and_nobody_is_blamed(fleet):
    await fleet.start(*[None] * 7)
    fleet.engines[-1].stored.add("resp_old")
    for name, status in [("resp_old", 200), ("resp_none", 404)]:
        assert (await fleet.post("/v1/responses", {"input": "hi", "previous_response_id": name}))[0] == status
    assert (fleet.counts(), fleet.router.stats().failures) == ([2] * 7, 0)


@in_fleet
async def test_a_follow_up_whose_worker_is_down_fails_and_troubles_no_other(fleet):
    await fleet.start(None, None)
    name = await respond(fleet)
    await fleet.engines[0].stop()
    assert (await fleet.post("/v1/responses", {"input": "hi", "previous_response_id": name}))[0] == 502
    assert fleet.counts() == [1, 0]
