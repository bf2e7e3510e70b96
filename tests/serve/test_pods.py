"""What needs no API server. `make test-kubernetes` has a real one."""

import asyncio
import json
from unittest.mock import Mock

import msgspec
import pytest

from radixlib.serve import main
from radixlib.serve._workers.discovery.pods import Pod, PodEntries
from radixlib.serve.options import Options
from tests.support.serve.mocks import in_fleet, until


def workers_of(annotations, address="10.0.0.1"):
    status = {"phase": "Running", "podIP": address, "conditions": [{"type": "Ready", "status": "True"}]}
    pod = msgspec.convert({"metadata": {"name": "pod", "uid": "1", "annotations": annotations}, "status": status}, Pod)
    return [(entry.url, entry.bootstrap_port) for entry in PodEntries("prefill", Options()).of([pod])]


def test_annotations_give_the_ports():
    assert workers_of({}, "fd00::1") == [("http://[fd00::1]:80", None)]
    assert workers_of({"llm-d.ai/active-ports": ""}) == []
    annotations = {"inference.networking.k8s.io/active-ports": "81, 82", "vllm.ai/bootstrap-port": "9"}
    assert workers_of(annotations) == [("http://10.0.0.1:81", 9), ("http://10.0.0.1:82", 9)]


@pytest.mark.parametrize(
    "annotations", [{"smg.ai/worker-ports": "80,web"}, {"smg.ai/worker-ports": "0"}, {"vllm.ai/bootstrap-port": "1,2"}]
)
def test_a_pod_with_a_bad_annotation_is_named_once_and_not_used(annotations, caplog):
    assert workers_of(annotations) == workers_of(annotations) == []
    assert caplog.text.count("the Pod pod is not used") == 1


@pytest.mark.parametrize(
    ("flags", "host", "cause"),
    [
        ("", "", "needs --selector"),
        ("--prefill-selector a=b", "", "and --decode-selector"),
        ("--selector app", "", "labels such as"),
        ("--selector a=b --service-discovery-namespace ../x", "", "the name of a namespace"),
        ("--selector a=b", "", "KUBERNETES_SERVICE_HOST"),
        ("--selector a=b", "127.0.0.1", "cannot read the service account"),
    ],
)
def test_discovery_that_cannot_work_is_refused(flags, host, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", host)
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", "1")
    monkeypatch.setattr("radixlib.serve._command.gc", Mock())
    try:
        status = main(["--service-discovery", "--kube-service-account", str(tmp_path), *flags.split()])
    except SystemExit as refusal:
        status = refusal.code
    assert (status, cause in capsys.readouterr().err) == (2, True)


@in_fleet
async def test_discoverys_flags_are_named_in_a_warning_while_it_is_off(fleet):
    with pytest.warns(UserWarning, match="--selector --service-discovery-port"):
        await fleet.start(None, flags="--selector a=b --service-discovery-port 8000")


@in_fleet
async def test_the_wait_for_a_first_worker_has_the_queues_limits(fleet, tmp_path):
    (config := tmp_path / "router.json").write_text(json.dumps({"workers": []}))
    await fleet.serve("--config", str(config), "--queue", "--queue-size", "1", "--queue-timeout-secs", "1")
    first = asyncio.create_task(fleet.chat())
    await until(lambda: fleet.server.waiting)
    assert (await fleet.chat(), await first, fleet.server.waiting) == (429, 503, 0)
