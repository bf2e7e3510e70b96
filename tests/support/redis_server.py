"""A real Redis on loopback. `RADIXLIB_REDIS_SERVER` names another program, such as `valkey-server`."""

import os
import shutil
import socket
import subprocess
import time

import pytest

PATIENCE = 120


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class RedisServer:
    """It stores nothing on disk, so it comes back empty after `kill` and `start`."""

    def __init__(self):
        redis = pytest.importorskip("redis")
        self._program = shutil.which(os.environ.get("RADIXLIB_REDIS_SERVER", "redis-server"))
        if self._program is None:
            pytest.skip("redis-server is not installed; on Debian, run: apt-get install redis-server")
        with socket.create_server(("127.0.0.1", 0)) as placeholder:
            self.port = placeholder.getsockname()[1]
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.client = redis.Redis.from_url(self.url, protocol=2)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.kill()

    def start(self):
        command = [self._program, "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        until(self._is_listening)

    def kill(self):
        self.client.close()
        self.process.kill()
        self.process.wait()

    def _is_listening(self):
        assert self.process.poll() is None, f"{self._program} has exited"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0
