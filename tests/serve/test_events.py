"""The server finds its engines' KV events, and tags what it sends them."""

import asyncio
import json

import pytest
import zmq

from radixlib.events import BlockRemoved, BlockStored
from tests.support.publisher import Publisher
from tests.support.serve import pages
from tests.support.serve.mocks import WORDS, chat_body, in_fleet, until
from tests.support.serve.recording import recorded

LONG = "A long question about bicycles. " * 40
QUICK = "--load-monitor-interval 0.02"


def tag_of(seen):
    return seen.body.get("session_id") or seen.headers.get("X-Session-ID")


def port_of(publisher):
    return int(publisher.endpoint.rpartition(":")[2])


def pages_with_events(name, *ports, **settings):
    """The real engine's own page, with other ports and no replay socket."""
    path = {"vllm": "/kv_event_sources", "sglang": "/server_info"}[name]
    page = json.loads(recorded(name)[path]["body"])
    if name == "vllm":
        sources = [page["0"] | {"endpoint": f"tcp://*:{port}", "replay_endpoint": None} for port in ports]
        return pages.vllm(ranks=len(ports)) | {path: dict(enumerate(sources))}
    page["kv_events"]["endpoint_port_base"] = ports[0]
    del page["kv_events"]["replay_endpoint_port_base"]
    return pages.sglang() | {path: page | settings}


def new_publisher(fleet):
    fleet.callback((context := zmq.Context()).destroy, 0)
    return Publisher(context, topic="")


async def start(fleet, name, flags="", **settings):
    publisher = new_publisher(fleet)
    engine = await fleet.add(pages=pages_with_events(name, port_of(publisher), **settings))
    await fleet.start(flags=flags)
    if "--disable-kv-events" not in flags:
        await asyncio.to_thread(publisher.await_subscriber)
    return engine, publisher


def linked(fleet):
    return sum(stats.linked_routes for stats in fleet.router.worker_stats())


async def predicted(fleet):
    before = fleet.router.stats().matched_tokens
    assert await fleet.chat(LONG) == WORDS
    return fleet.router.stats().matched_tokens - before


@pytest.mark.parametrize("name", ["vllm", "sglang"])
@in_fleet
async def test_a_chat_is_forgotten_when_its_engine_evicts_it(fleet, name):
    engine, publisher = await start(fleet, name)
    await fleet.chat(LONG)
    (seen,) = engine.seen
    assert ("session_id" in seen.body) == (name == "sglang") != ("X-Session-ID" in seen.headers)
    assert seen.body | {"session_id": None} == chat_body(LONG, session_id=None)
    publisher.publish([BlockStored([1, 2], None, range(8), 4, session_id=tag_of(seen))])
    publisher.publish([BlockRemoved([2, 1])])
    publisher.publish([BlockStored([9], None, [7] * 4, 4)])
    await until(lambda: fleet.router.explain([7] * 4)[0].matched)
    assert (linked(fleet), await predicted(fleet)) == (1, 0)


@in_fleet
async def test_the_first_batch_and_a_lost_one_leave_a_chat_that_they_do_not_speak_for(fleet):
    _, publisher = await start(fleet, "vllm")
    await fleet.chat(LONG)
    for number, is_lost in enumerate([False, True, False]):
        publisher.publish([BlockStored([number], None, [number] * 4, 4)], lose=is_lost)
    await until(lambda: fleet.router.explain([2] * 4)[0].matched)
    assert await predicted(fleet) > 0


@pytest.mark.parametrize("name", ["vllm", "sglang"])
@pytest.mark.parametrize(
    ("fields", "headers"),
    [({"session_id": "mine"}, {}), ({}, {"X-Session-ID": "mine"}), ({"vllm_xargs": {"session_id": "mine"}}, {})],
)
@in_fleet
async def test_a_clients_own_session_id_is_never_replaced(fleet, name, fields, headers):
    engine, publisher = await start(fleet, name)
    await fleet.post("/v1/chat/completions", chat_body(LONG, **fields), headers=headers)
    (seen,) = engine.seen
    assert tag_of(seen) in ("mine", None) and fields.items() <= seen.body.items()
    assert name == "vllm" or seen.body["session_id"] == "mine"
    publisher.publish([BlockStored([1, 2], None, range(8), 4, session_id="mine")])
    await until(lambda: linked(fleet) == 1)


@pytest.mark.parametrize(
    ("path", "fields", "settings", "flags"),
    [
        ("/v1/chat/completions", {}, {"enable_session_radix_cache": True}, ""),
        ("/v1/chat/completions", {}, {}, "--disable-kv-events"),
        ("/v1/messages", {}, {}, ""),
        ("/generate", {"session_params": {"id": "open"}}, {}, ""),
        ("/v1/responses", {"previous_response_id": "resp_0"}, {}, ""),
    ],
)
@in_fleet
async def test_where_a_tag_would_do_harm_none_is_sent(fleet, path, fields, settings, flags):
    engine, _ = await start(fleet, "sglang", flags, **settings)
    await fleet.post(path, chat_body(LONG, **fields))
    assert [tag_of(seen) for seen in engine.seen] == [None]


@in_fleet
async def test_each_rank_has_its_own_events_and_a_restart_may_move_them(fleet):
    first, second, moved = (new_publisher(fleet) for _ in range(3))
    engine = await fleet.add(pages=pages_with_events("vllm", port_of(first), port_of(second)))
    engine.pages["/metrics"] += "process_start_time_seconds 1\n"
    await fleet.start(flags=QUICK)

    async def holder(publisher):
        await asyncio.to_thread(publisher.await_subscriber)
        publisher.publish([BlockStored([1], None, [port_of(publisher)] * 4, 4)])
        await until(lambda: any(row.matched for row in fleet.router.explain([port_of(publisher)] * 4)))
        return max(fleet.router.explain([port_of(publisher)] * 4), key=lambda row: row.matched).worker.rank

    assert [await holder(first), await holder(second)] == [0, 1]
    engine.pages.update(pages_with_events("vllm", port_of(first), port_of(moved)))
    engine.pages["/metrics"] += "process_start_time_seconds 2\n"
    assert await holder(moved) == 1


@in_fleet
async def test_two_engines_that_name_one_endpoint_are_not_followed(fleet, caplog):
    publisher = new_publisher(fleet)
    engines = [await fleet.add(pages=pages_with_events("vllm", port_of(publisher))) for _ in range(2)]
    await fleet.start()
    publisher.publish([BlockStored([1], None, [7] * 4, 4)])
    await asyncio.sleep(0.1)
    assert [row.matched for row in fleet.router.explain([7] * 4)] == [0, 0]
    assert "name one endpoint" in caplog.text and all(engine.url in caplog.text for engine in engines)


VLLM_TIER = 'vllm:kv_offload_config_info{{cpu_kv_cache_size_tokens="{}",engine="0",model_name="m"}} 1.0\n'


@pytest.mark.parametrize(("tokens", "capacity"), [(50_000, 50_000), (100, 4096), (None, 4096)])
@in_fleet
async def test_vllms_host_tier_counts(fleet, tokens, capacity):
    await fleet.add(pages=pages.vllm() | {"/metrics": pages.vllm()["/metrics"] + VLLM_TIER.format(tokens)})
    await fleet.start()
    assert fleet.router.workers[0].capacity == capacity


@pytest.mark.parametrize(
    ("settings", "times"),
    [
        ({}, 2),
        ({"enable_hierarchical_cache": False}, 1),
        ({"hicache_host_memory_mode": "buffer_only"}, 1),
        ({"hicache_size": 100, "internal_states": [{"memory_usage": {"kvcache": 10e9 / 2**30}}]}, 10),
    ],
)
@in_fleet
async def test_and_so_does_sglangs(fleet, settings, times):
    await start(fleet, "sglang", **settings)
    assert fleet.router.workers[0].capacity == pytest.approx(4096 * times, abs=1)
