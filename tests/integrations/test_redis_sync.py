"""`RedisSync` on a real server."""

import itertools
import logging
import re
import signal
import threading
import time
from contextlib import ExitStack

import pytest

from tests.support.manual import ROOT, samples_titled
from tests.support.redis_server import PATIENCE, RedisServer, until
from tests.support.routing.fleets import fleet, matches, tokens, warm
from tests.support.routing.stored import SAMPLES

redis_sync = pytest.importorskip("radixlib.integrations.redis_sync")
stream, store = redis_sync._stream, redis_sync._store

STREAM, SNAPSHOT = "{radixlib}:updates", "{radixlib}:snapshot"


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(stream, "RETRY_INTERVAL", 0.02)
    with RedisServer() as server:
        yield server


@pytest.fixture
def join(server):
    """Makes a router with its `RedisSync`, and waits until it is warm."""
    with ExitStack() as stack:

        def make(name, urls="abc", capacity=None, url=server.url, is_up=True, **options):
            router = fleet(urls=urls, capacity=capacity, replica=name)
            sync = stack.enter_context(redis_sync.RedisSync(router, url, **options))
            assert sync.wait_until_warm(PATIENCE if is_up else 0) == is_up
            return router, sync

        yield make


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def test_routes_reach_every_replica_of_the_same_key(join):
    (one, sync), (two, _), (three, _), (stranger, _) = join("1"), join("2"), join("3"), join("4", key="another")
    with one.route(tokens(1, 640), worker="b"):
        until(lambda: two.worker("b").load == three.worker("b").load == 1)
    until(lambda: two.stats().load == three.stats().load == 0)
    assert [matches(router, tokens(1, 640)) for router in (two, three, stranger)] == [{"b": 640}, {"b": 640}, {}]
    assert sync.stats()["connected"] == 1
    assert sync.stats()["sent_bytes"] > 0
    assert repr(sync) == "<RedisSync of replica '1', connected>"


def test_closing_sends_the_last_updates_and_a_newcomer_warms_up_from_them(join):
    one, sync = join("1", interval=1)
    warm(one, "c", tokens(1, 640))
    sync.close()
    sync.close()
    two, _ = join("2")
    assert (matches(two, tokens(1, 640)), two.stats().load) == ({"c": 640}, 0)


def test_what_is_stored_is_bounded_and_still_warms_a_newcomer(server, join, monkeypatch):
    monkeypatch.setattr(stream, "SNAPSHOT_AFTER_BYTES", 4000)
    (one, sync), (_, other) = join("1", capacity=6400, interval=0.001), join("2", capacity=6400, interval=0.001)
    warm(one, "a", tokens(0, 640))
    for number in range(1, 200):
        sent = sync.stats()["sent_bytes"]
        warm(one, "b", tokens(number, 640))
        until(lambda sent=sent: sent < sync.stats()["sent_bytes"] <= sync.stats()["read_bytes"])
    stored = [fields[b"updates"] for _, fields in server.client.xrange(STREAM)]
    assert sum(map(len, stored + server.client.hvals(SNAPSHOT))) < sync.stats()["sent_bytes"] / 3
    assert sync.stats()["snapshots"] + other.stats()["snapshots"] > 3
    three, _ = join("3", capacity=6400)
    for number in (0, 150, 190, 199):
        assert matches(three, tokens(number, 640)) == matches(one, tokens(number, 640))


def test_without_redis_it_routes_alone_says_so_once_and_catches_up(server, join, caplog):
    (one, sync), (two, other) = join("1"), join("2")
    ends_meanwhile = one.route(tokens(1, 640), worker="a")
    until(lambda: two.stats().load == 1)
    server.kill()
    ends_meanwhile.release()
    until(lambda: sync.stats()["connected"] == other.stats()["connected"] == 0)
    warm(one, "b", tokens(2, 640))
    warm(two, "c", tokens(3, 640))
    late, _ = join("3", is_up=False)
    server.start()
    until(lambda: matches(two, tokens(2, 640)) and matches(one, tokens(3, 640)) and matches(late, tokens(2, 640)))
    until(lambda: two.stats().load == 0 and sync.stats()["connected"] == 1)
    assert sync.stats()["outages"] == 1
    assert sum("replica '1' routes alone" in message for message in warnings_in(caplog)) == 1


def test_routing_does_not_wait_for_a_redis_that_hangs(server, join):
    patient = f"{server.url}?socket_timeout={10 * PATIENCE}"  # so that a call that waited would outlast the test
    (one, sync), (two, _) = join("1", url=patient), join("2")
    server.process.send_signal(signal.SIGSTOP)

    def route():
        for number in range(100):
            warm(one, "a", tokens(number, 640))
            time.sleep(0.001)  # the sender gets its turn, and is stuck

    routing = threading.Thread(target=route)
    routing.start()
    routing.join(PATIENCE)
    was_done, sent = not routing.is_alive(), sync.stats()["sent_bytes"]
    server.process.send_signal(signal.SIGCONT)
    assert (was_done, sent) == (True, 0)
    until(lambda: matches(two, tokens(99, 640)) and two.stats().load == 0)


def test_damaged_entries_are_skipped_counted_and_logged_once(server, join, caplog):
    server.client.hset(SNAPSHOT, mapping={"position": "0-0", "updates": "not a snapshot"})
    server.client.xadd(STREAM, {"updates": "not an update"})
    server.client.xadd(STREAM, {"another": "field"})
    (one, _), (two, sync) = join("1"), join("2")
    warm(one, "a", tokens(1, 640))
    until(lambda: matches(two, tokens(1, 640)))
    assert sync.stats()["damaged"] == 2
    assert sum("replica '2' skips" in message for message in warnings_in(caplog)) == 1


def test_workers_that_are_added_just_after_the_start_are_warmed_too(join):
    one, sync = join("1")
    warm(one, "c", tokens(1, 640))
    sync.close()
    two, _ = join("2", urls="a")
    two.add_worker("c")
    until(lambda: matches(two, tokens(1, 640)))


def test_a_snapshot_is_stored_at_once_when_redis_comes_back_empty(server, join, monkeypatch):
    monkeypatch.setattr(stream, "SNAPSHOT_INTERVAL", 10 * PATIENCE)
    one, sync = join("1")
    warm(one, "c", tokens(1, 640))
    until(lambda: 0 < sync.stats()["sent_bytes"] == sync.stats()["read_bytes"])
    server.kill()
    server.start()
    until(lambda: server.client.exists(SNAPSHOT))
    assert matches(join("2")[0], tokens(1, 640)) == {"c": 640}


def test_two_fleets_on_one_key_each_keep_what_they_stored(server, join, monkeypatch):
    monkeypatch.setattr(stream, "SNAPSHOT_AFTER_BYTES", 1)
    (one, sync), (other, other_sync) = join("1", urls="ab"), join("2", urls="xy")
    warm(one, "a", tokens(1, 640))
    one.remember("resp_1", "b")
    sync.close()
    for number in range(2, 8):  # each snapshot trims the stream
        stored = other_sync.stats()["snapshots"]
        warm(other, "x", tokens(number, 640))
        until(lambda stored=stored: other_sync.stats()["snapshots"] > stored)
    other_sync.close()
    server.client.delete(STREAM)
    (again, _), (other_again, _) = join("3", urls="ab"), join("4", urls="xy")
    assert (matches(again, tokens(1, 640)), again.recall("resp_1")) == ({"a": 640}, "b")
    assert matches(other_again, tokens(7, 640)) == {"x": 640}


def test_a_fleet_whose_workers_change_keeps_one_snapshot(server, join):
    for number, urls in enumerate(["ab", "abc", "abc"]):
        router, sync = join("1", urls=urls)
        warm(router, "b", tokens(number, 640))
        if number == 2:
            router.remove_worker("a")
        sync.close()
        server.client.delete(STREAM)
    assert server.client.hlen(SNAPSHOT) == 3  # its position, updates and workers
    assert [matches(join("2", urls="bz")[0], tokens(number, 640)) for number in range(3)] == [{"b": 640}] * 3


def test_a_snapshot_that_no_fleet_has_renewed_is_dropped(server, join):
    old = {"position:old": "1000-0", "updates:old": fleet().snapshot(), "workers:old": b"12345678"}
    server.client.hset(SNAPSHOT, mapping=old)
    router, sync = join("1")
    warm(router, "a", tokens(1, 640))
    sync.close()
    assert server.client.hmget(SNAPSHOT, list(old)) == [None] * 3


def test_no_key_lasts_for_ever_and_none_holds_a_prompt(server):
    router = fleet("cache_aware", replica="1")
    with redis_sync.RedisSync(router, server.url) as sync:
        assert sync.wait_until_warm(PATIENCE)
        warm(router, "a", "my private words " * 100)
    assert sorted(server.client.keys()) == [SNAPSHOT.encode(), STREAM.encode()]
    assert all(0 < server.client.ttl(key) <= store.LIFETIME for key in (SNAPSHOT, STREAM))
    assert "private" not in str([server.client.xrange(STREAM), server.client.hgetall(SNAPSHOT)])


def test_a_running_replica_keeps_the_keys_alive(server, join, monkeypatch):
    monkeypatch.setattr(stream, "SNAPSHOT_INTERVAL", 0.02)
    warm(join("1")[0], "a", tokens(1, 640))
    until(lambda: server.client.exists(SNAPSHOT))
    for key in SNAPSHOT, STREAM:
        server.client.expire(key, 2 * PATIENCE)
        until(lambda key=key: server.client.ttl(key) > 2 * PATIENCE)


@pytest.mark.parametrize("command", ["xadd", "hset"])
def test_a_refused_write_is_logged_without_what_was_written(server, join, command, caplog, monkeypatch):
    monkeypatch.setattr(stream, "SNAPSHOT_AFTER_BYTES", 1)
    server.client.execute_command("ACL", "SETUSER", "default", f"-{command}")
    router, sync = join("1")
    warm(router, "a", tokens(1, 64_000))
    until(lambda: warnings_in(caplog))
    until(lambda: bool(sync.stats()["outages"]) == (command == "xadd"))  # without a snapshot, it is still in step
    assert f"'{command}'" in warnings_in(caplog)[0]
    assert "RXUP" not in caplog.text


@pytest.mark.parametrize("kind", ["blocks", "exact"])
def test_what_release_0_2_stored_warms_a_newcomer_and_expires(server, join, kind):
    stored = (SAMPLES / f"format-1-{kind}.snapshot").read_bytes()
    server.client.hset(SNAPSHOT, mapping={"position": "0-0", "updates": stored})
    router, _ = join("1")
    assert (matches(router, tokens(1, 256)), router.recall("resp_1")) == ({"a": 256}, "c")
    until(lambda: server.client.ttl(SNAPSHOT) > 0)


@pytest.mark.parametrize("sample", samples_titled("needs Redis"), ids=len)
def test_the_sample_in_the_manual(server, sample):
    exec(sample.replace("redis://127.0.0.1:6379/0", server.url), {})
    assert server.client.xlen(STREAM) > 0


def shares(sender, hearer, name):
    sender.route(tokens(name, 640), worker="b").release()
    time.sleep(0.05)
    return bool(matches(hearer, tokens(name, 640)))


def test_a_redis_that_the_stream_has_filled_is_given_room(server, join):
    (one, _), (two, _) = join("1"), join("2")
    for _ in range(40):
        server.client.xadd(STREAM, {"updates": bytes(100_000)})
    server.client.config_set("maxmemory", server.client.info("memory")["used_memory"] - 2_000_000)
    names = itertools.count(1)
    until(lambda: shares(one, two, next(names)))


def test_after_a_failover_the_address_is_connected_to_again(server, join):
    router, _ = join("1")
    with RedisServer() as primary:
        server.client.execute_command("REPLICAOF", "127.0.0.1", primary.port)
        before = server.client.info("stats")["total_connections_received"]

        def has_connected_again():
            router.route("Hello").release()
            return server.client.info("stats")["total_connections_received"] > before + 5

        until(has_connected_again)


def test_the_commands_in_the_manual_are_all_that_it_needs(server, join, caplog):
    commands = re.findall(r"\+[a-z]+", (ROOT / "docs/deploy.md").read_text(encoding="utf-8"))
    server.client.execute_command("ACL", "SETUSER", "router", "on", ">pass", "~{radixlib}:*", *commands)
    url = server.url.replace("//", "//router:pass@")
    (one, sync), (two, _) = join("1", url=url), join("2", url=url + "?socket_timeout=0.9")
    names = itertools.count(1)
    until(lambda: shares(one, two, next(names)))
    sync.close()
    assert server.client.exists(SNAPSHOT)
    assert not [line for line in warnings_in(caplog) if "permission" in line]


def test_a_wrong_password_is_an_outage_that_does_not_show_it(server, join, caplog):
    _, sync = join("1", url=f"redis://:hunter2@127.0.0.1:{server.port}/0", is_up=False)
    until(lambda: sync.stats()["outages"] == 1)
    assert "routes alone" in caplog.text
    assert "hunter2" not in caplog.text + repr(sync)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((fleet(), "redis://127.0.0.1:1"), {}, ValueError, "must have a name"),
        ((None, "redis://127.0.0.1:1"), {}, TypeError, "must be a Router"),
        ((fleet(replica="1"), "127.0.0.1:1"), {}, ValueError, "redis://"),
        ((fleet(replica="1"), None), {}, TypeError, "must be str"),
        ((fleet(replica="1"), "redis://127.0.0.1:1"), {"interval": 0}, ValueError, "interval"),
    ],
)
def test_bad_arguments(arguments, options, error, message):
    with pytest.raises(error, match=message):
        redis_sync.RedisSync(*arguments, **options)
