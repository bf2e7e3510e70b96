"""`radixlib serve`, and other servers, as processes of their own."""

import asyncio
import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import radixlib

COMMAND = [sys.executable, "-m", "radixlib", "serve"]
# Below the ports that the kernel hands out, so that no connection takes one before its server binds it.
PORTS = iter(range(20_000, 30_000))


def free_port():
    for port in PORTS:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("no port is free")


async def spawn(stack, *command, **options):
    """Starts a process, and kills it when `stack` closes."""
    process = await asyncio.create_subprocess_exec(*map(str, command), **options)

    async def stop():
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()

    stack.push_async_callback(stop)
    return process


async def launch(fleet, *argv, command=COMMAND, **options):
    """Starts `radixlib serve` on a free port, and connects `fleet` to it."""
    environment = {**os.environ, "PYTHONPATH": str(Path(radixlib.__file__).parents[1])}
    process = await spawn(fleet, *command, *argv, "--port", 0, stdout=subprocess.PIPE, env=environment, **options)
    (url,) = [word for word in (await process.stdout.readline()).decode().split() if "://" in word]
    await fleet.connect(url)
    return process
