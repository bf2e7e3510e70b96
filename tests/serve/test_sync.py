"""`--sync` without a Redis server. test_replicas.py has real ones."""

import socket

import pytest

from radixlib import ConfigError
from radixlib.serve import _server
from tests.support.serve.mocks import WORDS, in_fleet


@in_fleet
async def test_the_server_works_alone_while_redis_is_down(fleet, monkeypatch, caplog):
    monkeypatch.setattr(_server, "WARM_UP_SECONDS", 0.1)
    closed = fleet.enter_context(socket.socket())
    closed.bind(("127.0.0.1", 0))
    await fleet.start(None, flags=f"--sync redis://:s3cret@127.0.0.1:{closed.getsockname()[1]}/0")
    assert await fleet.chat() == WORDS
    assert "radixlib_serve_sync_connected 0.0" in (await fleet.get("/metrics"))[1]
    assert "s3cret" not in caplog.text


@in_fleet
async def test_a_wrong_url_is_refused(fleet):
    with pytest.raises(ConfigError, match="--sync must be a URL"):
        await fleet.start(None, flags="--sync 127.0.0.1:6379")
    fleet.router = None
