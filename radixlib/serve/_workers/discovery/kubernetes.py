"""Follows the Pods that match a selector. It needs only `list` and `watch`.

Kubernetes' client libraries lose a deletion that falls between two watches. Here each watch is short, and starts from a
whole new list.
"""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing
from typing import TypeAlias

import msgspec

from radixlib import Role
from radixlib.serve._workers.discovery.listed import Entry
from radixlib.serve._workers.discovery.pods import Metadata, Pod, PodEntries
from radixlib.serve.options import Options

logger = logging.getLogger("radixlib.serve")

WATCH_SECONDS = 60
ANSWER_SECONDS = 10  # for a list, and past a watch's end, since a connection can go silent
SHORTEST_PAUSE, LONGEST_PAUSE = 0.25, 8

# The body of the API server's answer to a query, within so many seconds. Raises `OSError` or `ValueError`.
GetPods: TypeAlias = Callable[[Mapping[str, str], float], AsyncGenerator[bytes, None]]


class PodList(msgspec.Struct):
    metadata: Metadata
    items: list[Pod]


class Event(msgspec.Struct):
    type: str
    object: msgspec.Raw


class PodWatch:
    """`on_change` is called when `entries` has changed. They stay as they are while the API server is away."""

    def __init__(self, role: Role, get_pods: GetPods, options: Options, on_change: Callable[[], None]) -> None:
        self._get_pods, self._on_change, self._pod_entries = get_pods, on_change, PodEntries(role, options)
        self._selector = ",".join(options.selectors[role])
        self._pods: dict[str, Pod] = {}  # by uid
        self._trouble: str | None = None
        self.entries: list[Entry] = []
        self.has_listed = False
        self.asked = asyncio.Event()  # set once the first list has come or failed

    async def run(self) -> None:
        pause = SHORTEST_PAUSE
        while True:
            try:
                await self.watch(await self._list())
                pause = SHORTEST_PAUSE
                self._report(None)
            except (OSError, ValueError, msgspec.DecodeError) as error:
                self._report(str(error))
            self.asked.set()
            await asyncio.sleep(pause)
            pause = min(2 * pause, LONGEST_PAUSE)

    async def watch(self, version: str) -> None:
        """Until its time is up, or the API server no longer has that version."""
        query = {"labelSelector": self._selector, "resourceVersion": version, "timeoutSeconds": str(WATCH_SECONDS)}
        unfinished = b""
        async with aclosing(self._get_pods(query | {"watch": "1"}, WATCH_SECONDS + ANSWER_SECONDS)) as chunks:
            async for chunk in chunks:
                *lines, unfinished = (unfinished + chunk).split(b"\n")
                for event in (msgspec.json.decode(line, type=Event) for line in lines):
                    if event.type == "ERROR":
                        return
                    pod = msgspec.json.decode(event.object, type=Pod)
                    self._pods[pod.metadata.uid] = pod
                    if event.type == "DELETED":
                        del self._pods[pod.metadata.uid]
                self._renew_entries()

    async def _list(self) -> str:
        chunks = [chunk async for chunk in self._get_pods({"labelSelector": self._selector}, ANSWER_SECONDS)]
        listed = msgspec.json.decode(b"".join(chunks), type=PodList)
        self._pods, self.has_listed = {pod.metadata.uid: pod for pod in listed.items}, True
        self._renew_entries()
        self.asked.set()
        return listed.metadata.resource_version

    def _renew_entries(self) -> None:
        earlier, self.entries = self.entries, self._pod_entries.of(self._pods.values())
        if [(one, one.is_ready) for one in earlier] != [(one, one.is_ready) for one in self.entries]:
            self._on_change()

    def _report(self, trouble: str | None) -> None:
        if trouble is not None and trouble != self._trouble:
            logger.warning("cannot follow the Pods with %s, so the known workers stay: %s", self._selector, trouble)
        self._trouble = trouble
