"""A real kube-apiserver on loopback. It has no nodes, so the tests play the kubelet."""

import asyncio
import json
import os
import subprocess
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support.serve.process import free_port

ADMIN_TOKEN = "admin-of-this-test"


class Cluster:
    def __init__(self, folder, port, process, store):
        self.folder, self.port, self.process, self.store = folder, port, process, store

    def forget_old_versions(self):
        version = json.loads(self.kubectl("get", "--raw", "/api/v1/namespaces"))["metadata"]["resourceVersion"]
        subprocess.run([program("etcdctl"), f"--endpoints={self.store}", "compact", version], check=True)

    def kubectl(self, *words, given=None, check=True):
        access = [f"--server=https://127.0.0.1:{self.port}", f"--certificate-authority={self.folder}/ca.crt"]
        access += [f"--token={ADMIN_TOKEN}", f"--kubeconfig={os.devnull}", f"--cache-dir={self.folder}/cache"]
        done = subprocess.run([program("kubectl"), *access, *words], input=given, capture_output=True, text=True)
        assert not (check and done.returncode), done.stderr
        return done.stdout


class Namespace:
    """With the manifests applied, and their service account in `account` as a Pod would have it."""

    def __init__(self, cluster, name, manifests, account):
        self.cluster, self.name, self.account = cluster, name, account
        cluster.kubectl("create", "namespace", name)
        cluster.kubectl("apply", "--namespace", name, "--validate=strict", "--filename", str(manifests))
        self.token = cluster.kubectl("create", "token", "--namespace", name, "radixlib")
        files = {"token": self.token, "namespace": name, "ca.crt": (cluster.folder / "ca.crt").read_text()}
        for file, text in files.items():
            (account / file).write_text(text)

    async def kubectl(self, *words, given=None):
        return await asyncio.to_thread(self.cluster.kubectl, "--namespace", self.name, *words, given=given)

    async def start_pod(self, name, *engines, labels=None, annotations=None, ready=True):
        """Without a node's name, a Pod would be deleted without terminating first."""
        ports = {"smg.ai/worker-ports": ",".join(str(engine.port) for engine in engines)} if engines else {}
        metadata = {"name": name, "labels": labels or {"app": "vllm"}, "annotations": ports | (annotations or {})}
        spec = {"nodeName": "node", "containers": [{"name": "engine", "image": "engine"}]}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
        await self.kubectl("create", "--filename=-", given=json.dumps(pod))
        await self.set_status(name, ready=ready)

    async def set_status(self, name, *, ready=True, phase="Running"):
        conditions = [{"type": "Ready", "status": str(ready)}]
        status = {"phase": phase, "podIP": "127.0.0.1", "podIPs": [{"ip": "127.0.0.1"}], "conditions": conditions}
        await self.kubectl("patch", "pod", name, "--subresource=status", "--patch", json.dumps({"status": status}))

    async def terminate(self, name):
        await self.kubectl("delete", "pod", name, "--wait=false")

    async def delete(self, name):
        await self.kubectl("delete", "pod", name, "--force", "--grace-period=0", "--wait=false")


def program(name):
    return Path(os.environ["RADIXLIB_KUBERNETES"], name)


@contextmanager
def running_cluster(folder):
    """Its one key is self-signed, and also signs the accounts' tokens."""
    key = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1 -keyout key -out ca.crt"
    subprocess.run(["openssl", *key.split()], cwd=folder, check=True, capture_output=True)
    (folder / "users").write_text(f"{ADMIN_TOKEN},admin,admin,system:masters\n")
    port, (store, peers) = free_port(), (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    flags = {
        "etcd": f"""--data-dir=etcd --listen-client-urls={store} --advertise-client-urls={store}
            --listen-peer-urls={peers} --initial-advertise-peer-urls={peers} --initial-cluster=default={peers}""",
        "kube-apiserver": f"""--etcd-servers={store} --secure-port={port} --bind-address=127.0.0.1
            --advertise-address=127.0.0.1 --endpoint-reconciler-type=none --service-cluster-ip-range=192.0.2.0/24
            --cert-dir=. --tls-cert-file=ca.crt --tls-private-key-file=key --token-auth-file=users
            --authorization-mode=RBAC --disable-admission-plugins=ServiceAccount --service-account-issuer=test
            --service-account-key-file=key --service-account-signing-key-file=key --watch-cache=false""",
    }
    with ExitStack() as started:
        log = started.enter_context((folder / "log").open("w"))
        for name, words in flags.items():
            process = subprocess.Popen([program(name), *words.split()], cwd=folder, stdout=log, stderr=log)
            started.enter_context(process)
            started.callback(process.kill)
        cluster, deadline = Cluster(folder, port, process, store), time.monotonic() + 300
        while cluster.kubectl("get", "--raw", "/readyz", check=False) != "ok":
            assert process.poll() is None, (folder / "log").read_text()[-3000:]
            assert time.monotonic() < deadline
            time.sleep(0.5)
        yield cluster
