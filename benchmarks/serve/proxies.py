"""The proxies that `cpu.py` compares, each as a process in front of the lock-step workers."""

import json
import os
import select
import signal
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.serve.lockstep import FIRST_WRITE, PATIENCE, Workers, chat_request, finish, send_all, without_delay
from tests.support.serve.process import free_port
from tests.support.serve.routers import COMMANDS, OURS, ROOT, SGLANG_ROUTER, SMG, VLLM_ROUTER

NO_RELAY, NGINX = f"{OURS}, no relay", "nginx"
WITH_EVENTS, WITH_LOG = f"{OURS}, following events", f"{OURS}, logging requests"
NAMES = [OURS, WITH_EVENTS, WITH_LOG, NO_RELAY, SGLANG_ROUTER, SMG, VLLM_ROUTER, NGINX]
NGINX_PROGRAM = os.environ.get("RADIXLIB_NGINX") or str(ROOT / ".venv-nginx/sbin/nginx")
NGINX_CONFIG = """user {user} {group}; daemon off; master_process off; pid pid; events {{ worker_connections 8192; }}
http {{
    access_log off; keepalive_requests 1000000; client_body_buffer_size 1m; {folders}
    upstream workers {{ {servers} keepalive 64; }}
    server {{
        listen 127.0.0.1:{port};
        location / {{
            proxy_pass http://workers; proxy_http_version 1.1; proxy_set_header Connection ""; proxy_buffering off;
        }}
    }}
}}"""


def command_for(name: str, workers: Workers, port: int, folder: Path) -> list[str]:
    """With no polls, whose cost goes by the second and not by the request."""
    if name == NGINX:
        servers = " ".join(f"server {address};" for address in workers.addresses)
        folders = " ".join(f"{use}_temp_path {use};" for use in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
        owner = {"user": folder.owner(), "group": folder.group()}  # its default group is not on every system
        (folder / "nginx.conf").write_text(NGINX_CONFIG.format(servers=servers, port=port, folders=folders, **owner))
        return [NGINX_PROGRAM, "-p", str(folder), "-c", "nginx.conf", "-e", "stderr"]
    flags = ["--worker-urls", *(f"http://{address}" for address in workers.addresses)]
    flags += f"--host 127.0.0.1 --port {port} --log-level error".split()
    flags += ["--health-check-interval-secs", "3600"] if name == VLLM_ROUTER else ["--disable-health-check"]
    if name.startswith(OURS):
        flags += {NO_RELAY: ["--relay-threads=0"], WITH_LOG: [f"--request-log={folder}/requests.jsonl"]}.get(name, [])
        return [*COMMANDS[OURS], *flags, "--load-monitor-interval", "3600"]
    flags += f"--prometheus-host 127.0.0.1 --prometheus-port {free_port()} --worker-startup-check-interval 1".split()
    return [*COMMANDS[name], *flags, "--policy", "cache_aware"]


class Proxy:
    def __init__(self, name: str, pid: int, port: int, workers: Workers) -> None:
        self.name, self.pid, self.port, self.workers = name, pid, port, workers

    def connect(self) -> socket.socket:
        return without_delay(socket.create_connection(("127.0.0.1", self.port)))

    def cpu_seconds(self) -> float:
        """Of all its threads, in the kernel and out. Each of them is one process."""
        return time.clock_gettime(~self.pid << 3 | 2)  # what clock_getcpuclockid(3) gives on Linux

    def resident_bytes(self) -> int:
        return int(Path(f"/proc/{self.pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    def linked_routes(self) -> int:
        with urllib.request.urlopen(f"http://127.0.0.1:{self.port}/workers") as reply:
            return sum(worker["linked_routes"] for worker in json.load(reply)["workers"])

    def passes_a_chat(self) -> bool:
        workers = self.workers
        with suppress(ConnectionError), self.connect() as client:
            client.sendall(chat_request(["Are you there?"]))
            while not (workers.chats or select.select([client], [], [], 0)[0]):
                workers.serve(0.05)
            if workers.chats:
                answers = [workers.chats.pop()]
                finish(send_all(answers, FIRST_WRITE, [client]), answers)
                return True
        return False


@contextmanager
def started(name: str, workers: Workers) -> Iterator[Proxy]:
    with TemporaryDirectory() as folder:
        port = free_port()
        command = command_for(name, workers, port, Path(folder))
        env = os.environ | {"XDG_STATE_HOME": folder}  # for the log's secret
        process = subprocess.Popen(command, cwd=ROOT, env=env, stdout=subprocess.DEVNULL, start_new_session=True)
        try:
            proxy, end = Proxy(name, process.pid, port, workers), time.monotonic() + PATIENCE
            while not proxy.passes_a_chat():
                if process.poll() is not None or time.monotonic() > end:
                    raise RuntimeError(f"{name} did not start")
                workers.serve(0.2)
            workers.serve(1.5)  # for it to find the other workers
            if any(children.read_text() for children in Path(f"/proc/{process.pid}/task").glob("*/children")):
                raise RuntimeError(f"{name} has child processes, whose time would not count")
            yield proxy
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
