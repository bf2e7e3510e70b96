"""Real servers on loopback, and requests to them."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import requests

# Retractions are forced, and the scheduler stops if its pool's pages ever fail to add up.
SETTINGS = {"SGLANG_TEST_RETRACT": "1", "SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_BUSY": "1"}
DEADLINE = 900  # seconds


def wait_until(condition):
    deadline = time.monotonic() + DEADLINE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        return placeholder.getsockname()[1]


@contextmanager
def server(arguments, ready_path, log, settings=SETTINGS):
    """The URL of `python ARGUMENTS`, once it answers. It and its children end with the block."""
    port = free_port()
    url, command = f"http://127.0.0.1:{port}", [sys.executable, *arguments, "--host", "127.0.0.1", "--port", str(port)]

    def ready():
        assert process.poll() is None
        with suppress(requests.ConnectionError):
            return requests.get(url + ready_path, timeout=DEADLINE).ok

    with log.open("w") as output:
        process = subprocess.Popen(
            command, env=os.environ | settings, stdout=output, stderr=output, start_new_session=True
        )
    try:
        wait_until(ready)
        yield url
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        print(log.read_text()[-5000:])  # shown if a test fails


def post(url, body, **options):
    response = requests.post(url, json=body, timeout=DEADLINE, **options)
    response.raise_for_status()
    return response


def greedy(length):
    return {"temperature": 0, "max_new_tokens": length, "ignore_eos": True}
