"""Pods as workers, by a real kube-apiserver and the manifests' own service account: `make test-kubernetes`."""

import asyncio
import itertools
import json
import signal
from pathlib import Path

import pytest

from radixlib.serve._workers.discovery import kubernetes
from tests.support.kubernetes import Namespace, running_cluster
from tests.support.serve.mocks import WORDS, in_fleet, until

MANIFESTS = Path(__file__).parents[3] / "docs/examples/kubernetes.yaml"
NUMBERS = itertools.count()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with running_cluster(tmp_path_factory.mktemp("cluster")) as running:
        yield running


@pytest.fixture
def pods(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(cluster.port))
    return Namespace(cluster, f"test-{next(NUMBERS)}", MANIFESTS, tmp_path)


@pytest.fixture
def short_watches(monkeypatch):
    for name, seconds in {"WATCH_SECONDS": 1, "ANSWER_SECONDS": 2, "LONGEST_PAUSE": 0.25}.items():
        monkeypatch.setattr(kubernetes, name, seconds)


async def serve(fleet, pods, *flags):
    """With the Deployment's own arguments, but on loopback."""
    deployment = json.loads(await pods.kubectl("get", "deployment", "radixlib", "--output=json"))
    arguments = deployment["spec"]["template"]["spec"]["containers"][0]["args"]
    loopback = "--host=127.0.0.1", "--prometheus-host=127.0.0.1", "--prometheus-port=0"
    await fleet.serve(*arguments, *loopback, f"--kube-service-account={pods.account}", *flags)


async def until_states(fleet, states):
    await until(lambda: {row.worker.url: row.state for row in fleet.router.worker_stats()} == states)


@in_fleet
async def test_a_rolling_restart_under_load_loses_no_request(fleet, pods):
    engines = [await fleet.add() for _ in range(4)]
    old, new = engines[:2], engines[2:]
    for number, engine in enumerate(old):
        await pods.start_pod(f"old-{number}", engine)
    await serve(fleet, pods, "--disable-retries", "--policy=round_robin")
    answers, is_rolling = [], True

    async def chat_on():
        while is_rolling:
            answers.append(await fleet.chat())

    async with asyncio.TaskGroup() as clients:
        for _ in range(8):
            clients.create_task(chat_on())
        for number, (leaving, joining) in enumerate(zip(old, new, strict=True)):
            await pods.start_pod(f"new-{number}", joining)
            await pods.terminate(f"old-{number}")
            await until(lambda url=leaving.url: all(row.worker.url != url for row in fleet.router.worker_stats()))
            await fleet.take_down(leaving)
            await pods.delete(f"old-{number}")
        await until(lambda: all(fleet.counts()))
        is_rolling = False
    assert answers == [WORDS] * sum(fleet.counts())


@in_fleet
async def test_with_the_queue_a_request_waits_for_the_first_pod(fleet, pods):
    engine = await fleet.add()
    await serve(fleet, pods, "--queue", f"--service-discovery-port={engine.port}")
    chat = asyncio.create_task(fleet.chat())
    await until(lambda: fleet.server.waiting == 1)
    await pods.start_pod("other", labels={"app": "other"})
    await pods.start_pod("first", ready=False, annotations={"filler": "x" * 200_000})
    assert ((await fleet.get("/readiness"))[0], chat.done(), len(fleet.router.workers)) == (200, False, 0)
    await pods.set_status("first")
    assert await chat == WORDS


@pytest.mark.parametrize("end", ["terminates", "loses its label", "fails"])
@in_fleet
async def test_a_pod_drains_though_it_is_still_ready_if_it(fleet, pods, end):
    await pods.start_pod("pod", engine := await fleet.add(("stall", 1)))
    await serve(fleet, pods)
    chat = asyncio.create_task(fleet.chat())
    await until(lambda: engine.busy)
    if end == "fails":
        await pods.set_status("pod", phase="Failed")
    else:
        await (pods.terminate("pod") if end == "terminates" else pods.kubectl("label", "pod", "pod", "app-"))
    await until_states(fleet, {engine.url: "draining"})
    assert await fleet.chat() == 503
    engine.go_on.set()
    assert await chat == WORDS
    await until_states(fleet, {})


@in_fleet
async def test_an_unready_pod_keeps_its_prefixes_and_a_new_one_at_its_address_has_none(fleet, pods):
    await pods.start_pod("old", engine := await fleet.add())
    await serve(fleet, pods)
    await fleet.chat("long " * 500)
    size, monitor = fleet.router.stats().index_size, fleet.server.roster.monitors[engine.url]
    await pods.set_status("old", ready=False)
    await until_states(fleet, {engine.url: "unhealthy"})
    assert (await fleet.chat(), fleet.router.stats().index_size, size > 0) == (503, size, True)

    await pods.start_pod("new", engine)
    await until_states(fleet, {engine.url: "ready"})
    assert (fleet.router.stats().index_size, fleet.server.roster.monitors[engine.url] is monitor) == (0, False)
    (successor,) = fleet.router.workers
    await pods.delete("old")
    await pods.start_pod("later", later := await fleet.add())
    await until_states(fleet, {engine.url: "ready", later.url: "ready"})
    assert successor in fleet.router.workers


@in_fleet
async def test_split_pools_have_their_roles_and_ports(fleet, pods):
    first, second, decode = [await fleet.add() for _ in range(3)]
    ports = {"sglang.ai/bootstrap-port": "9001,9002"}
    await pods.start_pod("prefill", first, second, labels={"app": "sglang", "role": "prefill"}, annotations=ports)
    await pods.start_pod("decode", decode, labels={"app": "sglang", "role": "decode"})
    await serve(fleet, pods, "--prefill-selector", "app=sglang role=prefill", "--decode-selector", "role=decode")
    found = {worker.url: (worker.role, worker.bootstrap_port) for worker in fleet.router.workers}
    assert found == {first.url: ("prefill", 9001), second.url: ("prefill", 9002), decode.url: ("decode", None)}
    assert await fleet.chat() == WORDS


@pytest.mark.usefixtures("short_watches")
@in_fleet
async def test_a_deletion_that_no_watch_saw_is_found_with_the_next_token(fleet, pods, caplog):
    await pods.start_pod("pod", await fleet.add())
    await serve(fleet, pods)
    (pods.account / "token").write_text("expired")
    await until(lambda: "it refuses the token" in caplog.text)
    await pods.delete("pod")
    assert await fleet.chat() == WORDS
    (pods.account / "token").write_text(pods.token)
    await until_states(fleet, {})


@pytest.mark.usefixtures("short_watches")
@in_fleet
async def test_the_workers_stay_while_the_api_server_is_silent(fleet, pods, caplog):
    await pods.start_pod("pod", await fleet.add())
    await serve(fleet, pods)
    pods.cluster.process.send_signal(signal.SIGSTOP)
    try:
        await until(lambda: "TimeoutError" in caplog.text)
        assert (await fleet.chat(), (await fleet.get("/readiness"))[0]) == (WORDS, 200)
    finally:
        pods.cluster.process.send_signal(signal.SIGCONT)
    await pods.terminate("pod")
    await until_states(fleet, {})


@in_fleet
async def test_an_expired_watch_ends_and_changes_nothing(fleet, pods):
    await pods.start_pod("pod", engine := await fleet.add())
    await serve(fleet, pods)
    pods.cluster.forget_old_versions()
    async with asyncio.timeout(kubernetes.WATCH_SECONDS / 2):
        await fleet.server.watches[0].watch("1")
    assert [worker.url for worker in fleet.router.workers] == [engine.url]


@in_fleet
async def test_a_server_that_may_not_list_the_pods_says_so_and_is_not_ready(fleet, pods, caplog):
    await serve(fleet, pods, "--service-discovery-namespace=default")
    assert "must be allowed to list and watch Pods" in caplog.text
    assert [(await fleet.get(path))[0] for path in ("/liveness", "/readiness")] == [200, 503]
