"""The command: its flags, its configuration file and its signals."""

import asyncio
import json
import signal
import subprocess

import aiohttp
import pytest

from radixlib.serve import main
from radixlib.serve._command import reload
from tests.support.serve import pages
from tests.support.serve.mocks import WORDS, chat_body, in_fleet, until
from tests.support.serve.process import launch

GATEWAY_LINE = """smg launch --host=127.0.0.1 --policy cache_aware --cache-threshold 0.5 --router-api-key key
--request_timeout_secs 600 --retry-max-retries 3 --retry-initial-backoff-ms 10 --max-payload-size 1000 --dp-aware
--max-concurrent-requests -1 --health-check-interval-secs 30 --health-failure-threshold 2 --log-level warn
--eviction-interval 60 --history-backend none --tokenizer-path /models/m --cb-failure-threshold 5"""


@in_fleet
async def test_a_gateways_launch_line_then_sighup_then_sigterm(fleet, tmp_path):
    first, second = await fleet.add(None, pages.vllm()), await fleet.add(("stall", 1), pages.vllm())
    config, key = tmp_path / "fleet.json", {"Authorization": "Bearer key"}
    config.write_text(json.dumps({"workers": [first.url]}))
    process = await launch(fleet, *GATEWAY_LINE.split(), "--config", config, stderr=subprocess.PIPE)
    assert fleet.url.startswith("http://127.0.0.1:")
    warning = (await process.stderr.readline()).decode().split()
    assert warning[-3:] == ["--eviction-interval", "--history-backend", "--tokenizer-path"]
    assert (await fleet.post("/v1/chat/completions", chat_body(), headers=key))[0] == 200
    assert (await fleet.post("/v1/chat/completions", chat_body("x" * 1000), headers=key))[0] == 413

    config.write_text(json.dumps({"workers": [second.url]}))
    process.send_signal(signal.SIGHUP)
    while (await fleet.get("/workers", headers=key))[1]["workers"][0]["url"] != second.url:
        await asyncio.sleep(0.01)

    async with fleet.http.post("/v1/chat/completions", json=chat_body(), headers=key) as open_stream:
        process.terminate()
        with pytest.raises(aiohttp.ClientError):
            while True:
                await fleet.get("/health", raise_for_status=True)
        second.go_on.set()
        assert (await open_stream.text()).endswith("data: [DONE]\n\n")
    assert (await process.wait(), await process.stderr.read()) == (0, b"")


@in_fleet
async def test_the_grace_period_ends_a_stream_that_does_not(fleet):
    engine = await fleet.add(("stall", 1))
    process = await launch(fleet, "--worker-urls", engine.url, "--shutdown-grace-period-secs", "0.1")
    assert fleet.url.startswith("http://127.0.0.1:")
    async with fleet.http.post("/v1/chat/completions", json=chat_body()) as open_stream:
        process.terminate()
        with pytest.raises(aiohttp.ClientPayloadError):
            await open_stream.read()
    assert await process.wait() == 0


@in_fleet
async def test_a_reload_keeps_what_stays_and_drains_what_goes(fleet, tmp_path, caplog):
    stays, goes, comes = await fleet.add(), await fleet.add(("stall", 1)), await fleet.add()
    config = tmp_path / "fleet.json"
    config.write_text(json.dumps({"workers": [{"url": stays.url, "model": "a"}, {"url": goes.url, "model": "b"}]}))
    await fleet.serve("--config", str(config))
    await fleet.chat("x" * 4000, model="a")
    draining = asyncio.create_task(fleet.chat(model="b"))
    await until(lambda: goes.busy)
    before = fleet.router.workers

    for wrong in ["{", "{}", json.dumps({"workers": ["ftp://a"]}), json.dumps({"policy": "x", "workers": [comes.url]})]:
        config.write_text(wrong)
        reload(fleet.server, fleet.options)
        assert fleet.router.workers == before
    assert caplog.text.count("was not reloaded") == 4

    workers = [{"url": stays.url, "model": "a", "capacity": 9000, "max_load": 3}, {"url": comes.url, "model": "c"}]
    config.write_text(json.dumps({"workers": workers, "models": {"c": {"policy": "random"}}}))
    reload(fleet.server, fleet.options)
    goes.go_on.set()
    assert await draining == WORDS
    assert [await fleet.chat("x" * 4000, model=model) for model in "abc"] == [WORDS, 404, WORDS]
    assert (before[0].capacity, before[0].max_load, fleet.router.policies.get_policy("c").name) == (9000, 3, "random")
    assert fleet.router.worker_stats()[0].matched_tokens > 900
    assert [card["id"] for card in sorted((await fleet.get("/v1/models"))[1]["data"], key=str)] == ["a", "c", "m"]


@pytest.mark.parametrize(
    "line, complaint",
    [
        ("", "there are no workers"),
        ("--worker-urls 127.0.0.1:8000", "must look like http://host:port"),
        ("--worker-urls http://user:s3cret@127.0.0.1:8000", "holds a password"),
        ("--config missing.toml", "missing.toml: it cannot be read"),
        ("--polcy random", "--policy"),
        ("--port 70000", "must be a whole number from 0 to 65,535"),
        ("--request-timeout-secs nan", "must be a number of at least"),
        ("--queue --queue-size 0", "--queue-size of at least 1"),
        ("--capacity 1MM", "must be a number from 1"),
        ("--api-key=", "the API key is empty"),
        ("--worker-api-key=", "the API key is empty"),
        ("--router-tls_cert_path=cert.pem", "--tls-cert-path and --tls-key-path go together"),
        ("--api-key s3cret --api-key=", "the API key is empty"),
        ("--model-alias a", "must be ALIAS=MODEL"),
        ("--model-alias a=b --model-alias a=c", "one name to two models"),
    ],
)
def test_a_wrong_launch_line_is_refused_with_its_cause(line, complaint, capsys):
    try:
        status = main(line.split())
    except SystemExit as exit:
        status = exit.code
    error = capsys.readouterr().err
    assert (status, complaint in error, "s3cret" in error) == (2, True, False), error


@pytest.mark.parametrize("program", ["", "smg launch", "python -m sglang_router.launch_server"])
@pytest.mark.parametrize(
    "flags",
    [
        "--client-cert-path cert.pem --client-key-path key.pem",
        "--router-ca_cert_paths=cert.pem",
        "--ca-cert-paths ca.pem",
        "--jwt-issuer https://login.invalid",
        "--control-plane-api-keys 1:me:admin:s3cret",
        "--rate-limit-tokens-per-second 5",
        "--tenant-rate-limit-enabled",
        "--trust-tenant-header",
        "--header-read-timeout-secs 5",
        "--mm-allowed-media-domains images.invalid",
        "--history-backend postgres",
        "--guard-of-a-later-release=s3cret",
    ],
)
def test_a_flag_that_protects_is_obeyed_or_stops_the_server_in_one_line(program, flags, capsys):
    status = main(f"{program} --worker-urls http://127.0.0.1:1 {flags}".split())
    (line,) = capsys.readouterr().err.splitlines()
    named = flags.split()[0].partition("=")[0].replace("router-", "").replace("_", "-")
    assert (status, named in line, "s3cret" in line) == (2, True, False), line


@in_fleet
async def test_flags_win_over_the_file(fleet, tmp_path):
    engine, config = await fleet.add(), tmp_path / "fleet.json"
    config.write_text(json.dumps({"report_ttl": 1000, "workers": [{"url": engine.url, "capacity": 1000}]}))
    await fleet.serve(*f"--config {config} --capacity 5k --cache-threshold 0.9 --load-monitor-interval 5".split())
    (worker,), policy = fleet.router.workers, fleet.router.policies.default_policy
    assert (worker.capacity, policy.name, policy.cache_threshold) == (5000, "cache_aware", 0.9)
    fleet.router.report_load(worker, kv_usage=0.5)
    fleet.skipped += 16
    assert fleet.router.worker_stats()[0].worker.kv_usage is None
