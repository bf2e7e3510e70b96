"""Tenants' keys, caches, stored responses and places."""

import asyncio
import logging

import pytest

from radixlib.serve import main
from radixlib.serve._command import reload
from tests.support.serve import pages
from tests.support.serve.mocks import Engine, chat_body, in_fleet, until

CHAT = "/v1/chat/completions"
TENANTS = "--tenant-api-key ann:key-a --tenant-api-key bob:key-b --tenant-api-key ann:key-a2"


def with_key(key):
    return {"headers": {"Authorization": f"Bearer {key}"}}


async def sent(fleet, key, body, path=CHAT):
    """The body that the worker gets."""
    assert (await fleet.post(path, body, **with_key(key)))[0] == 200
    return fleet.engines[0].seen[-1].body


@pytest.mark.parametrize(
    ("flags", "expected"), [("", None), ("--api-key op", "Bearer op"), ("--api-key op --worker-api-key w", "Bearer w")]
)
@in_fleet
async def test_a_tenants_key_never_reaches_a_worker(fleet, flags, expected):
    await fleet.start(None, flags=f"{TENANTS} {flags}")
    assert [(await fleet.post(CHAT, chat_body(), **with_key(key)))[0] for key in ("", "ann", "w")] == [401] * 3
    assert (await fleet.post(CHAT, chat_body(), headers={"Authorization": "key-b", "X-Api-Key": "key-a"}))[0] == 200
    headers = fleet.engines[0].seen[0].headers
    assert (headers.get("Authorization"), "key-" in str(headers)) == (expected, False)


@in_fleet
async def test_only_the_operator_sees_the_workers_and_the_metrics(fleet):
    await fleet.start(None, flags=f"{TENANTS} --api-key op")
    for key, expected in ("key-a", [403, 403, 200]), ("op", [200] * 3), ("", [401] * 3):
        assert [(await fleet.get(p, **with_key(key)))[0] for p in ("/metrics", "/workers", "/v1/models")] == expected


@pytest.mark.parametrize("path", [CHAT, "/v1/completions", "/v1/responses", "/v1/messages", "/v1/embeddings"])
@in_fleet
async def test_each_tenant_has_a_salt_that_no_client_can_forge(fleet, path):
    await fleet.start(None, flags=f"{TENANTS} --api-key op")

    async def salt(key, **fields):
        return (await sent(fleet, key, {"input": "hi", **fields}, path))["cache_salt"]

    anns = await salt("key-a")
    assert await salt("key-a2") == await salt("key-a", cache_salt=None) == anns
    assert await salt("key-a", cache_salt="mine") == await salt("key-a", cache_salt="mine")
    others = [await salt(key, **own) for key in ("key-b", "op") for own in ({}, {"cache_salt": anns})]
    others += [await salt("key-a", cache_salt="mine"), *await salt("key-b", cache_salt=["one", "two"])]
    assert len({anns, *others}) == 8


@in_fleet
async def test_a_salt_that_is_given_twice_or_spelt_with_escapes_is_replaced_too(fleet):
    await fleet.start(None, flags=TENANTS)
    anns = (await sent(fleet, "key-a", chat_body()))["cache_salt"]
    data = f'{{"cache_salt":"x","prompt":"hi","cache\\u005fsalt":"{anns}"}}'
    async with fleet.http.post("/v1/completions", data=data, **with_key("key-b")) as reply:
        assert (reply.status, fleet.engines[0].seen[-1].body["cache_salt"] != anns) == (200, True)


@in_fleet
async def test_the_router_expects_no_hit_on_another_tenants_prompt(fleet):
    await fleet.start(None, flags=TENANTS)
    matched = []
    for key in "key-a", "key-b", "key-a2":
        await sent(fleet, key, chat_body("A secret. " * 100))
        matched.append(fleet.router.stats().matched_tokens)
    assert matched[0] == matched[1] == 0 < matched[2]


@in_fleet
async def test_a_tenant_cannot_name_anothers_image_or_kv(fleet):
    await fleet.start(None, flags=TENANTS)
    body = chat_body([{"type": "image_url", "image_url": None, "uuid": "cat"}], kv_transfer_params={"remote_port": 1})
    bodies = [await sent(fleet, key, body) for key in ("key-a", "key-a2", "key-b")]
    first, again, other = (one["messages"][0]["content"][0]["uuid"] for one in bodies)
    assert "cat" != first == again != other
    assert not any("kv_transfer_params" in one for one in bodies)


class TakesIds(Engine):
    """As vLLM and SGLang do."""

    async def answer(self, request, body):
        self.stored.add(body["request_id"])
        return await super().answer(request, body)


@in_fleet
async def test_a_stored_response_is_only_its_own_tenants(fleet):
    await fleet.start(None, flags=f"{TENANTS} --api-key op")
    await sent(fleet, "key-a", {"input": "hi"}, "/v1/responses")
    (name,) = fleet.engines[0].stored
    for key, status in ("key-b", 404), ("op", 404), ("key-a2", 200):
        assert (await fleet.get(f"/v1/responses/{name}", **with_key(key)))[0] == status
        follow_up = {"input": "more", "previous_response_id": name}
        assert (await fleet.post("/v1/responses", follow_up, **with_key(key)))[0] == status
    assert fleet.counts() == [2]


@in_fleet
async def test_that_holds_after_a_restart_and_for_a_client_that_chooses_the_id(fleet):
    await fleet.add(kind=TakesIds)
    await fleet.start(flags=TENANTS)
    name = (await sent(fleet, "key-a", {"input": "hi"}, "/v1/responses"))["request_id"]
    assert (await sent(fleet, "key-b", {"input": "hi", "request_id": name}, "/v1/responses"))["request_id"] != name
    await fleet.start(flags=f"{TENANTS} --worker-api-key new")
    assert [(await fleet.get(f"/v1/responses/{name}", **with_key(key)))[0] for key in ("key-a", "key-b")] == [200, 404]


@pytest.mark.parametrize("flags", ["", "--queue --queue-size 4"])
@in_fleet
async def test_while_one_tenant_floods_another_is_served_and_nothing_is_cut_off(fleet, flags):
    await fleet.start(("stall", 1), flags=f"{TENANTS} --max-concurrent-requests 4 {flags}")
    engine, flood = fleet.engines[0], []
    for count in range(1, 9 if flags else 5):
        flood.append(asyncio.create_task(fleet.post(CHAT, chat_body(), **with_key("key-a"))))
        await until(lambda count=count: engine.busy + fleet.server.waiting == count)
    assert (engine.busy, (await fleet.post(CHAT, chat_body(), **with_key("key-a")))[0]) == (4, 429)
    engine.fault = None
    assert (await fleet.post(CHAT, chat_body(), **with_key("key-b")))[0] == 200
    engine.go_on.set()
    assert all(status == 200 and "[DONE]" in text[-10:] for status, text in await asyncio.gather(*flood))


@in_fleet
async def test_nor_can_a_tenant_take_all_the_memory(fleet):
    await fleet.start(("stall", 0), flags=f"{TENANTS} --max-payload-size 10000 --max-buffered-size 10000")
    large = asyncio.create_task(fleet.post(CHAT, chat_body("x" * 9900), **with_key("key-a")))
    await until(lambda: fleet.engines[0].busy)
    fleet.engines[0].fault = None
    assert [(await fleet.post(CHAT, chat_body(), **with_key(key)))[0] for key in ("key-a", "key-b")] == [429, 200]
    large.cancel()


@in_fleet
async def test_an_engine_that_cannot_keep_caches_apart_is_named_at_the_start(fleet, caplog):
    caplog.set_level(logging.WARNING)
    await fleet.add(pages=pages.llama_cpp())
    await fleet.start(flags=TENANTS)
    assert f"llamacpp at {fleet.engines[0].url} cannot keep tenants' caches apart for any request" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@in_fleet
async def test_keys_come_from_the_environment_and_a_file_that_is_read_again(fleet, tmp_path, monkeypatch, encoding):
    monkeypatch.setenv("RADIXLIB_TENANT_API_KEYS", "ann:key-a, bob:key-b\n")
    (file := tmp_path / "keys").write_text("# Teams\r\n\r\ncyd : old:key \r\n", encoding)
    await fleet.start(None, flags=f"--tenant-api-key-file {file}")
    for text, valid in (None, "old:key"), ("cyd:new", "new"), ("", "new"), ("cyd:third\nbroken", "new"):
        if text is not None:
            file.write_text(text)
            reload(fleet.server, fleet.options)
        for key in "key-a", "key-b", "old:key", "new", "third":
            assert ((await fleet.get("/v1/models", **with_key(key)))[0] == 200) == (key in ("key-a", "key-b", valid))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--tenant-api-key s3cret", "tenant key 1 must be NAME:KEY"),
        ("--tenant-api-key a:s3cret --tenant-api-key b:", "tenant key 2 must be NAME:KEY"),
        ("--tenant-api-key a:s3cret --tenant-api-key b:s3cret", "also another tenant's"),
        ("--tenant-api-key a:s3cret --api-key s3cret", "also another tenant's"),
        ("--tenant-api-key a:s3cret --worker-api-key s3cret", "or the workers'"),
        ("--tenant-api-key-file /dev/null", "has no NAME:KEY line"),
        ("--tenant-api-key-file /no/such/file", "No such file"),
        ("--tls-cert-path /dev/null --tls-key-path /dev/null", "must be a PEM certificate"),
        ("--request-log /no/such/folder/log", "cannot be written"),
    ],
)
def test_a_wrong_key_or_file_stops_the_start_and_no_key_is_shown(flags, cause, capsys):
    assert main(["--worker-urls", "http://127.0.0.1:9", "--port", "0", *flags.split()]) == 2
    error = capsys.readouterr().err
    assert cause in error and "s3cret" not in error
