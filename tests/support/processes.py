"""Real servers on loopback, as processes that end with their block. It runs in the engines' environments."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import requests

PATIENCE = 900  # seconds


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        return placeholder.getsockname()[1]


@contextmanager
def running(arguments, log, settings=()):
    """`python ARGUMENTS`, stopped together with the processes that it starts."""
    with log.open("w") as output:
        command, environment = [sys.executable, *arguments], os.environ | dict(settings)
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output, start_new_session=True)
    try:
        yield process
    except BaseException:
        print(log.read_text()[-5000:])
        raise
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextmanager
def serving(arguments, ready_path, log, settings=()):
    """Its URL, once it answers."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"

    def is_ready():
        assert process.poll() is None
        with suppress(requests.ConnectionError):
            return requests.get(url + ready_path, timeout=PATIENCE).ok

    with running([*arguments, "--host", "127.0.0.1", "--port", str(port)], log, settings) as process:
        wait_for(is_ready)
        yield url
