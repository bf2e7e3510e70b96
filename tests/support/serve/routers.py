"""Starts `radixlib serve` and the real gateways as processes, on loopback, and reads what they use."""

import asyncio
import logging
import os
import subprocess
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import aiohttp

from tests.support.serve.process import free_port

ROOT = Path(__file__).resolve().parents[3]
GATEWAY_PYTHON = os.environ.get("RADIXLIB_GATEWAY_PYTHON") or str(ROOT / ".venv-gateways/bin/python")
OURS, SGLANG_ROUTER, SMG = "radixlib serve", "sglang-router 0.3.2", "smg 1.13.0"
VLLM_ROUTER = "vllm-router 0.1.17"
COMMANDS = {
    OURS: [sys.executable, "-m", "radixlib", "serve"],
    SGLANG_ROUTER: [GATEWAY_PYTHON, "-m", "sglang_router.launch_router"],
    SMG: [GATEWAY_PYTHON, "-m", "smg.launch_router"],
    VLLM_ROUTER: [GATEWAY_PYTHON, "-m", "vllm_router.launch_router"],
}


def sglang_pages(capacity: int = 1_000_000) -> dict[str, Any]:
    """What the gateways and `serve` ask of an SGLang server before they use it."""
    model = {"model_path": "m", "served_model_name": "m", "is_generation": True}
    server = {**model, "dp_size": 1, "tp_size": 1, "max_total_num_tokens": capacity, "version": "1.0.1"}
    return {
        "/v1/models": {"object": "list", "data": [{"id": "m", "object": "model", "owned_by": "sglang"}]},
        "/v1/loads": {"loads": [{"dp_rank": 0, "max_total_num_tokens": capacity, "token_usage": 0.0}]},
        **dict.fromkeys(["/model_info", "/get_model_info"], model),
        **dict.fromkeys(["/server_info", "/get_server_info"], server),
    }


class RouterProcess:
    def __init__(self, pid: int, http: aiohttp.ClientSession) -> None:
        self.pid, self.http = pid, http

    def resident_bytes(self) -> int:
        return int(Path(f"/proc/{self.pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    async def workers(self) -> list[dict[str, Any]]:
        async with self.http.get("/workers", raise_for_status=True) as response:
            return list((await response.json())["workers"])


@asynccontextmanager
async def running(
    name: str, flags: Sequence[str], workers: int, *, command: Sequence[str] | None = None
) -> AsyncIterator[RouterProcess]:
    """The router of that name, once it has that many healthy workers."""
    port = free_port()
    flags = [*flags, "--host", "127.0.0.1", "--port", str(port), "--log-level", "error"]
    if name != OURS:  # the gateways would bind every address
        flags += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())]
        flags += ["--worker-startup-check-interval", "1"]
        logging.getLogger("aiohttp.server").disabled = True  # they also try gRPC on each worker, which would log that
    process = await asyncio.create_subprocess_exec(
        *(command or COMMANDS[name]), *flags, cwd=ROOT, stdout=subprocess.DEVNULL
    )
    try:
        connector, patient = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
        async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", connector=connector, timeout=patient) as http:
            router = RouterProcess(process.pid, http)
            async with asyncio.timeout(300):
                while await healthy_workers(router) < workers:
                    if process.returncode is not None:
                        raise RuntimeError(f"{name} ended with status {process.returncode}")
                    await asyncio.sleep(0.2)
            yield router
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


async def healthy_workers(router: RouterProcess) -> int:
    try:
        return sum(row.get("is_healthy", row.get("state") == "ready") for row in await router.workers())
    except aiohttp.ClientError:
        return 0
