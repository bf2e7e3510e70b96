"""The example dashboard's queries, on a real Prometheus that scrapes `radixlib serve`: `make test-prometheus`."""

import asyncio
import json
import math
import os
import re
import subprocess
from contextlib import suppress

import aiohttp
import pytest

from tests.support.manual import ROOT
from tests.support.processes import free_port
from tests.support.serve.mocks import chat_body, in_fleet

DASHBOARD = json.loads((ROOT / "docs/examples/grafana.json").read_text("utf-8"))
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]
VARIABLES = {"$__rate_interval": "1m", "$model": ".*", "$tenant": ".*"}


def start_prometheus(fleet, folder):
    job = {"job_name": "radixlib", "static_configs": [{"targets": [fleet.server.metrics_url.removeprefix("http://")]}]}
    (folder / "config").write_text(json.dumps({"global": {"scrape_interval": "500ms"}, "scrape_configs": [job]}))
    address = f"127.0.0.1:{free_port()}"
    flags = ["--config.file=config", f"--web.listen-address={address}", "--log.level=error"]
    process = fleet.enter_context(subprocess.Popen([os.environ["RADIXLIB_PROMETHEUS"], *flags], cwd=folder))
    fleet.callback(process.kill)
    return f"http://{address}"


async def has_data(prometheus, query):
    query = re.sub(r"\$\w+", lambda name: VARIABLES[name[0]], query)
    with suppress(aiohttp.ClientError):  # it is still starting
        async with prometheus.get("/api/v1/query", params={"query": query}) as reply:
            answer = await reply.json()
            assert answer["status"] == "success", answer
            return any(math.isfinite(float(series["value"][1])) for series in answer["data"]["result"])
    return False


@pytest.mark.parametrize("keys", ["", "--tenant-api-key team:key"])
@in_fleet
async def test_every_query_returns_data(fleet, tmp_path, keys):
    await fleet.start(None, None, flags=f"--queue --prometheus-port 0 {keys}")
    prometheus = await fleet.enter_async_context(aiohttp.ClientSession(start_prometheus(fleet, tmp_path)))
    empty = [*QUERIES, *(re.search(r"\((\w+),", one["query"])[1] for one in DASHBOARD["templating"]["list"][1:])]
    for _ in range(120):
        await fleet.post("/v1/chat/completions", chat_body(), headers={"X-Api-Key": "key"})
        if not (empty := [query for query in empty if not await has_data(prometheus, query)]):
            break
        await asyncio.sleep(0.25)
    assert not empty
    assert not await has_data(prometheus, "radixlib_serve_no_such_metric")
