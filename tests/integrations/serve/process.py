"""`radixlib serve` as a process of its own."""

import asyncio
import contextlib
import os
import subprocess
import sys
from pathlib import Path

import radixlib

COMMAND = [sys.executable, "-m", "radixlib", "serve"]


async def launch(fleet, *argv, command=COMMAND, **options):
    """Starts it on a free port, connects `fleet` to it, and kills it when the fleet closes."""
    environment = {**os.environ, "PYTHONPATH": str(Path(radixlib.__file__).parents[1])}
    process = await asyncio.create_subprocess_exec(
        *command, *map(str, argv), "--port", "0", stdout=subprocess.PIPE, env=environment, **options
    )

    async def stop():
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()

    fleet.push_async_callback(stop)
    (url,) = [word for word in (await process.stdout.readline()).decode().split() if "://" in word]
    await fleet.connect(url)
    return process
