"""`--request-log`: what it holds, what it does not, and that it reads as a trace."""

import asyncio
import base64
import errno
import json
import os
import threading
import time

import pytest

from radixlib import ConfigError, TraceError
from radixlib.gateway._block_ids import BlockIds, sip_hash_of
from radixlib.replay import curve, read_trace
from radixlib.serve._requests import log_file
from radixlib.serve._requests.log_file import LogFile
from radixlib.serve._requests.request_log import SECRET_VARIABLE, read_secret
from tests.support.replay.samples import shared_blocks
from tests.support.serve.mocks import CACHED_TOKENS, chat_body, in_fleet, until

CHAT = "/v1/chat/completions"
STORY = "".join(f"Sentence {number} of a confidential story. " for number in range(200))


@pytest.fixture(autouse=True)
def own_secret(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.delenv(SECRET_VARIABLE, raising=False)
    monkeypatch.setattr(log_file, "INTERVAL", 0.005)


async def rows_of(path, count):
    await until(lambda: path.read_text().count("\n") == count)
    return [json.loads(line) for line in path.read_text().splitlines()]


@in_fleet
async def test_a_line_says_where_a_request_went_and_why(fleet, tmp_path):
    await fleet.start(500, None, flags=f"--queue --request-log {tmp_path}/log")
    fleet.router.report_load(fleet.engines[1].url, tokens=100)  # so that the broken one is tried first
    await fleet.chat(STORY)
    await fleet.post(CHAT, chat_body(STORY, "More."), headers={"X-Request-Id": 'an "id"'})
    await fleet.post(CHAT, {"messages": 5})
    first, second, bad = await rows_of(tmp_path / "log", 3)
    expected = {"radixlib_log": 1, "id": 'an "id"', "model": "m", "status": 200, "worker": fleet.engines[1].url}
    expected |= {"prompt_tokens": 9, "cached_tokens": CACHED_TOKENS, "output_tokens": 3, "stop_reason": "stop"}
    assert expected.items() <= second.items()
    assert (first["attempts"], second["attempts"], bad["attempts"], bad["status"]) == (2, 1, 0, 400)
    assert first["predicted_hits"] == 0 < second["predicted_hits"] <= second["predicted_tokens"]
    assert 0 <= second["queue_wait"] < second["first_token"] < second["duration"] < time.time() - second["time"] < 60


@in_fleet
async def test_it_holds_no_text_and_no_key(fleet, tmp_path):
    flags = "--api-key s3cret-1 --tenant-api-key team:s3cret-2 --worker-api-key s3cret-3"
    await fleet.start(None, flags=f"{flags} --request-log {tmp_path}/log")
    headers = {"X-Api-Key": "s3cret-2", "X-SMG-Routing-Key": "s3cret-4"}
    body = chat_body(STORY, model="s3cret-5", session_id="s3cret-6", cache_salt="s3cret-7", user="s3cret-8")
    await fleet.post(f"{CHAT}?key=s3cret-9", body, headers=headers)
    await fleet.post("/v1/responses", {"input": STORY}, headers=headers)
    await fleet.get("/v1/responses/s3cret-10", headers=headers)
    await fleet.post(CHAT, body, headers={"X-Api-Key": "s3cret-11"})
    rows, text = await rows_of(tmp_path / "log", 4), (tmp_path / "log").read_bytes()
    assert [(row["status"], row.get("tenant")) for row in rows] == [(200, "team")] * 2 + [(404, "team"), (401, None)]
    for held in text, base64.b64decode(rows[0]["blocks"]):
        assert not any(word in held for word in (b"s3cret", b"confid", b"Hello", b"resp_", read_secret()))


def test_a_guess_cannot_be_confirmed_without_the_secret():
    own, guessed = (BlockIds(secret).of(STORY, 0) for secret in (b"the secret", b"a guess"))
    assert len(own) == len(STORY) // 128 * 4 and not set(memoryview(own).cast("I")) & set(memoryview(guessed).cast("I"))
    assert len(set(memoryview(BlockIds(b"s").of("a" * 1280, 0)).cast("I"))) == 10  # nor does a repeated block show
    key, message = bytes(range(16)), bytes(range(16))  # the vector of SipHash's reference code for 16 bytes
    words = [int.from_bytes(part[at : at + 8], "little") for part in (key, message) for at in (0, 8)]
    assert sip_hash_of(*words).to_bytes(8, "little").hex() == "db9bc2577fcc2a3f"


@pytest.mark.parametrize("ending", ["é", "語", "😀"])
def test_ids_agree_as_far_as_the_texts_do(ending):
    ids, text = BlockIds(b"secret"), STORY[:1000] + "語" * 300
    assert ids.of(STORY[:1024] + 200 * ending, 0)[:32] == ids.of(STORY[:1024], 0) != ids.of(STORY[:1024], 1)
    assert ids.of(text + 200 * ending, 0).startswith(ids.of(text, 0))
    for place in range(0, 1280, 37):
        changed = ids.of(text[:place] + "~" + text[place + 1 :], 0)
        same = [
            old == new
            for old, new in zip(*(memoryview(one).cast("I") for one in (ids.of(text, 0), changed)), strict=True)
        ]
        assert same == [block < place // 128 for block in range(10)]


@in_fleet
async def test_the_logs_of_two_replicas_read_as_one_trace(fleet, tmp_path):
    await fleet.add()
    (folder := tmp_path / "logs").mkdir()
    turns = [("one.jsonl.1", "a", STORY), ("two.jsonl", "a", STORY + STORY), ("one.jsonl", "b", STORY)]
    for name, key, prompt in [*turns, ("tokens.jsonl", "a", list(range(100)))]:
        await fleet.start(flags=f"--request-log {folder / name} --tenant-api-key ann:a --tenant-api-key bob:b")
        await fleet.post("/v1/completions", {"prompt": prompt, "stream": True}, headers={"X-Api-Key": key})
        await rows_of(folder / name, 1)
    trace = read_trace(folder)
    assert (trace.format, trace.input_lengths[3], len(set(trace._tenants))) == ("radixlib log", 100, 2)
    assert (shared_blocks(trace, 0, 1), shared_blocks(trace, 0, 2)) == (len(STORY) // 128, 0)
    assert curve(trace, [None])[0].hit_tokens == len(STORY) // 128 * 32


@in_fleet
async def test_replicas_with_different_secrets_are_not_read_together(fleet, tmp_path, monkeypatch):
    await fleet.add()
    for secret in "aba":
        monkeypatch.setenv(SECRET_VARIABLE, 16 * secret)
        await fleet.start(flags=f"--request-log {tmp_path}/log")
        await fleet.chat(STORY)
    await rows_of(tmp_path / "log", 3)
    with pytest.raises(TraceError, match="give all the same RADIXLIB_LOG_SECRET"):
        read_trace(tmp_path / "log")


def test_the_secret_outlasts_the_process_and_only_its_owner_reads_it(tmp_path, monkeypatch):
    assert read_secret() == read_secret()
    assert [path.stat().st_mode & 0o777 for path in (tmp_path / "state/radixlib").iterdir()] == [0o600]
    for name, value in ("XDG_STATE_HOME", "/dev/null"), (SECRET_VARIABLE, "short"):
        monkeypatch.setenv(name, value)
        with pytest.raises(ConfigError, match=SECRET_VARIABLE):
            read_secret()


def opened(path):
    return LogFile(str(path), lambda count: b"lost %d\n" % count)


def wait(condition):
    asyncio.run(until(condition))


@pytest.mark.parametrize("rotate", [lambda path: path.rename(f"{path}.1"), lambda path: os.truncate(path, 0)])
def test_it_survives_rotation(tmp_path, rotate):
    file = opened(path := tmp_path / "log")
    file.add(b"one\n")
    wait(path.read_bytes)
    rotate(path)
    file.add(b"two\n")
    file.close()
    assert path.read_bytes() == b"two\n"


def test_on_a_full_disk_lines_wait_and_those_that_cannot_are_counted(tmp_path, monkeypatch, caplog):
    room, write = [6], os.write

    def write_while_there_is_room(descriptor, data):
        if not room[0]:
            raise OSError(errno.ENOSPC, "No space left on device")
        room[0] -= (written := write(descriptor, data[: room[0]]))
        return written

    monkeypatch.setattr(log_file.os, "write", write_while_there_is_room)
    monkeypatch.setattr(log_file, "MAX_WAITING_BYTES", 12)
    file = opened(path := tmp_path / "log")
    file.add(b"one\n"), file.add(b"two\n")
    wait(lambda: "No space left" in caplog.text)
    for line in b"3rd\n", b"4th\n", b"5th\n", b"6th\n":
        file.add(line)
    room[0] = 1000
    file.close()
    assert (path.read_bytes(), file.dropped) == (b"one\ntw\ntwo\n3rd\n4th\nlost 2\n", 2)
    assert caplog.text.count("lines are dropped") == 1


@in_fleet
async def test_a_disk_that_hangs_holds_up_no_request(fleet, tmp_path, monkeypatch):
    await fleet.start(None, flags=f"--request-log {tmp_path}/log")
    is_back, write = threading.Event(), LogFile._write_waiting
    monkeypatch.setattr(LogFile, "_write_waiting", lambda file: is_back.wait() and write(file))
    for _ in range(20):
        assert await fleet.chat()
    is_back.set()
    await rows_of(tmp_path / "log", 20)


@in_fleet
async def test_standard_output_can_be_the_log(fleet, capfd):
    await fleet.start(None, flags="--request-log -")
    await fleet.chat(STORY)
    await until(lambda: '"radixlib_log":1' in capfd.readouterr().out)
