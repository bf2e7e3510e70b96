"""Which workers some Pods are."""

import logging
from collections.abc import Iterable, Iterator
from functools import lru_cache

import msgspec
from yarl import URL

from radixlib import Role
from radixlib.serve._workers.discovery.listed import Entry, event_endpoints
from radixlib.serve.options import Options

logger = logging.getLogger("radixlib.serve")

PORTS = ("smg.ai/worker-ports", "llm-d.ai/active-ports", "inference.networking.k8s.io/active-ports")
BOOTSTRAP_PORTS = ("sglang.ai/bootstrap-port", "vllm.ai/bootstrap-port")


class Metadata(msgspec.Struct, rename="camel"):
    name: str = ""
    uid: str = ""
    resource_version: str = ""
    creation_timestamp: str = ""
    deletion_timestamp: str | None = None
    annotations: dict[str, str] = {}


class Condition(msgspec.Struct):
    type: str
    status: str


class Status(msgspec.Struct):
    phase: str = ""
    address: str = msgspec.field(default="", name="podIP")
    conditions: list[Condition] = []


class Pod(msgspec.Struct):
    metadata: Metadata
    status: Status = msgspec.field(default_factory=Status)

    @property
    def is_ready(self) -> bool:
        return Condition("Ready", "True") in self.status.conditions


class PodEntries:
    """A Pod joins when it is first ready. It then stays while it is unready, so that it keeps its prefixes."""

    def __init__(self, role: Role, options: Options) -> None:
        self._role, self._options = role, options
        self._joined: set[str] = set()

    def of(self, pods: Iterable[Pod]) -> list[Entry]:
        """A terminating Pod can still be ready, and its address can be another's before it is deleted."""
        members = [
            pod
            for pod in pods
            if (pod.is_ready or pod.metadata.uid in self._joined)
            and (pod.status.phase == "Running" and pod.status.address and pod.metadata.deletion_timestamp is None)
        ]
        self._joined = {pod.metadata.uid for pod in members}
        members.sort(key=lambda pod: (pod.is_ready, pod.metadata.creation_timestamp))
        return list({entry.url: entry for pod in members for entry in self._entries_of(pod)}.values())

    def _entries_of(self, pod: Pod) -> Iterator[Entry]:
        options = self._options
        try:
            ports = ports_in(pod, PORTS)
            ports = [options.service_discovery_port] if ports is None else ports
            bootstrap = ports_in(pod, BOOTSTRAP_PORTS) if self._role == "prefill" else None
            if bootstrap and len(bootstrap) not in (1, len(ports)):
                raise ValueError("it must have one bootstrap port, or one for each worker port")
        except ValueError as error:
            warn_once(pod.metadata.name, str(error))
            return
        address = URL.build(scheme="http", host=pod.status.address)
        for place, port in enumerate(ports):
            url, bootstrap_port = f"{address}:{port}", bootstrap[place % len(bootstrap)] if bootstrap else None
            metadata = event_endpoints(address, 0, options) if len(ports) == 1 else {}
            identity = url, url, None, self._role, None, bootstrap_port, metadata
            yield Entry(*identity, options.capacity, None, pod=pod.metadata.uid, is_ready=pod.is_ready)


def ports_in(pod: Pod, annotations: Iterable[str]) -> list[int] | None:
    """By the first of these annotations that it has."""
    for name in annotations:
        if (text := pod.metadata.annotations.get(name)) is not None:
            words = text.replace(",", " ").split()
            if not all(word.isdecimal() and len(word) < 6 and 0 < int(word) < 2**16 for word in words):
                raise ValueError(f"its annotation {name} must be ports with commas, not {text[:80]!r}")
            return list(map(int, words))
    return None


@lru_cache(maxsize=4096)
def warn_once(pod: str, reason: str) -> None:
    logger.warning("the Pod %s is not used: %s", pod, reason)
