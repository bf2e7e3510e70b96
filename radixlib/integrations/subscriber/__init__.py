"""Follows engines' KV events over ZeroMQ. Needs the `events` extra."""

import math
import socket
import threading
import time
from collections.abc import Collection
from contextlib import ExitStack, suppress
from typing import Any, Self

from radixlib import Worker
from radixlib._core.arguments import brief, check_flag, check_int, check_number
from radixlib._extras import needs_extra
from radixlib.errors import RadixError
from radixlib.integrations.subscriber._feed import Address, Feed
from radixlib.integrations.subscriber._sequence import Sequence
from radixlib.integrations.subscriber._sockets import EndpointInUseError, Inlet, Socket
from radixlib.routing.event_index import EventIndex
from radixlib.routing.router import Router

with needs_extra("events"):
    import zmq

__all__ = ["EventSubscriber"]

_MAX_RANKS = 4096
_BIND_PATIENCE = 1.0  # seconds


class EventSubscriber:
    """A thread that feeds a `Router` or an `EventIndex` with the KV events of the workers that it subscribes to.

    A missed batch is fetched from the engine's replay socket. If the engine no longer has it, does not answer within
    `replay_timeout` seconds, or has restarted, the worker's blocks are forgotten and a warning is logged. An engine
    that has been silent for `idle_check` seconds is asked whether anything was missed, and its blocks are forgotten
    if it does not answer. `context` is needed only for `inproc://` endpoints. Call `close()`, or use a `with` block.
    """

    def __init__(
        self,
        target: Router | EventIndex,
        *,
        replay_timeout: float = 5.0,
        idle_check: float = 5.0,
        context: "zmq.Context[zmq.Socket[bytes]] | None" = None,
    ) -> None:
        if not isinstance(target, Router | EventIndex):
            raise TypeError(f"target must be a Router or an EventIndex, not {brief(target)}")
        self._apply = target.apply if isinstance(target, EventIndex) else target.apply_events
        self._target = target
        self._replay_timeout = check_number(replay_timeout, "replay_timeout", 0.001, 86400)
        self._idle_check = check_number(idle_check, "idle_check", 0.001, 86400)
        self._owns_context = context is None
        self._context = zmq.Context() if context is None else context
        if self._owns_context:
            self._context.set(zmq.MAX_SOCKETS, self._context.get(zmq.SOCKET_LIMIT))
        self._lock = threading.Lock()  # the thread holds it except while it polls
        self._feeds: dict[str, Feed] = {}
        self._retired: list[Feed] = []
        self._closed = False
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._wake_writer.setblocking(False)
        self._thread = threading.Thread(target=self._run, name="radixlib-events", daemon=True)
        self._thread.start()

    def subscribe(
        self,
        url: str | Worker,
        endpoint: str,
        *,
        replay_endpoint: str | None = None,
        topic: str = "",
        ranks: int | None = None,
        bind: bool = False,
    ) -> None:
        """Follow the worker `url`, whose engine publishes at `endpoint`, such as `tcp://10.0.0.1:5557`.

        With `ranks=n`, follow the workers `url@0` to `url@{n-1}`, each on the ports plus its rank, or at the path
        plus `_dp{rank}`. `bind` is for an engine that connects to us; workers with different topics may share one such
        endpoint. A router must have the workers already; after adding one again, subscribe again.
        """
        url = url.url if isinstance(url, Worker) else url
        texts = {"url": url, "endpoint": endpoint, "replay_endpoint": replay_endpoint, "topic": topic}
        for name, value in texts.items():
            if not isinstance(value, str) and (name, value) != ("replay_endpoint", None):
                raise TypeError(f"{name} must be a str, not {brief(value)}")
        base = Address(endpoint, replay_endpoint, topic, check_flag(bind, "bind"))
        addresses = {url: base}
        if ranks is not None:
            ranks = check_int(ranks, "ranks", 1, _MAX_RANKS)
            addresses = {f"{url}@{rank}": base.at_rank(rank) for rank in range(ranks)}
            live = {address.endpoint for address in addresses.values()}
            for clash in live & {address.replay_endpoint for address in addresses.values()}:
                raise ValueError(
                    f"with {ranks} ranks, {clash!r} would be for both events and replays; set them further apart"
                )
        if isinstance(self._target, Router):
            for name in addresses:
                self._target.worker(name)  # raises if it is unknown: what it announced till it was added would be lost
        # A port that `unsubscribe` gave up is freed a moment later, by our thread and then by ZeroMQ's.
        deadline = time.monotonic() + _BIND_PATIENCE
        while time.monotonic() < deadline:
            with suppress(EndpointInUseError):
                return self._follow(addresses)
            time.sleep(0.01)
        return self._follow(addresses)

    def unsubscribe(self, url: str | Worker) -> None:
        """Stop following `url` and its ranks. No event of theirs is applied after this returns."""
        url = url.url if isinstance(url, Worker) else url
        with self._lock:
            for worker in list(self._feeds):
                base, _, rank = worker.rpartition("@")
                if worker == url or (base == url and rank.isdigit()):
                    self._retire(worker)
            self._wake()

    def stats(self) -> dict[str, dict[str, int]]:
        """A dict for each worker.

        It has `next_sequence`, and counts of `batches` applied, `gaps` seen, batches `replayed`, `losses` (gaps that
        could not be filled), `restarts`, `silences`, `errors`, and events skipped for `unknown_media`.
        """
        with self._lock:
            sequences = {worker: feed.sequence for worker, feed in self._feeds.items()}
            return {worker: {"next_sequence": one.expected, **one.counts} for worker, one in sequences.items()}

    def close(self) -> None:
        """Stop the thread and close the sockets. Closing again does nothing."""
        with self._lock:
            self._closed = True
            self._wake()
        self._thread.join()

    def __repr__(self) -> str:
        return f"<EventSubscriber {'closed' if self._closed else f'of {len(self._feeds)} workers'}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _follow(self, addresses: dict[str, Address]) -> None:
        sequences = {
            name: Sequence(name, self._apply, can_replay=address.replay_endpoint is not None)
            for name, address in addresses.items()
        }
        with self._lock, ExitStack() as undo:
            if self._closed:
                raise RadixError("the subscriber is closed")
            opened = {}
            for name, address in addresses.items():
                if name not in self._feeds or self._feeds[name].address != address:
                    inlet = self._inlet_for(name, address, undo)
                    timing = self._replay_timeout, self._idle_check
                    opened[name] = Feed(self._context, address, inlet, sequences[name], *timing)
                    undo.callback(opened[name].close)
            undo.pop_all()
            for name, sequence in sequences.items():
                if name in opened:
                    self._retire(name)
                    self._feeds[name] = opened[name]
                else:
                    self._feeds[name].follow(sequence)
                sequence.begin()
            self._wake()

    def _inlet_for(self, worker: str, address: Address, undo: ExitStack) -> Inlet:
        """Workers that name one bound endpoint share its socket, and are told apart by their topics."""
        sharers = {
            name: feed
            for name, feed in (self._feeds.items() if address.bind else ())
            if feed.address.bind and feed.address.endpoint == address.endpoint
        }
        for name, feed in sharers.items():
            if name != worker and feed.address.topic == address.topic:
                raise ValueError(f"cannot bind endpoint {address.endpoint!r} again with the topic that {name!r} has")
        if sharers:
            return next(iter(sharers.values())).inlet
        watch_peers = address.bind or address.replay_endpoint is None
        inlet = Inlet(self._context, address.endpoint, address.topic, bind=address.bind, watch_peers=watch_peers)
        undo.callback(inlet.close)
        return inlet

    def _retire(self, worker: str) -> None:
        """The thread closes the sockets, since it may be polling them."""
        if worker in self._feeds:
            self._retired.append(self._feeds.pop(worker))

    def _wake(self) -> None:
        with suppress(OSError):  # it has been woken already, or has ended
            self._wake_writer.send(b"\0")

    def _run(self) -> None:
        ready: dict[object, int] = {}
        waker: Any = self._wake_reader.fileno()  # pyzmq polls file descriptors too, though its stubs do not say so
        try:
            while True:
                with self._lock:
                    if self._closed:
                        return
                    self._close_retired()
                    sockets = self._step(ready)
                    due = min((feed.due for feed in self._feeds.values()), default=math.inf)
                wait_ms = -1 if due == math.inf else max(0, math.ceil(1000 * (due - time.monotonic())))
                ready = dict(zmq.zmq_poll([(one, zmq.POLLIN) for one in [waker, *sockets]], wait_ms))
                if waker in ready:
                    self._wake_reader.recv(4096)
        finally:
            self._shut_down()

    def _step(self, ready: dict[object, int]) -> list[Socket]:
        """Hands each live message to the feed whose topic it has. Returns what to poll."""
        topics: dict[Inlet, dict[bytes, list[list[bytes]]]] = {}
        for feed in self._feeds.values():
            topics.setdefault(feed.inlet, {})[feed.topic] = []
        for inlet, inboxes in topics.items():
            for frames in inlet.messages(ready):
                if (topic := inlet.topic_of(frames[0], inboxes)) is not None:
                    inboxes[topic].append(frames)
        sockets = [one for feed in self._feeds.values() for one in feed.step(ready, topics[feed.inlet][feed.topic])]
        return sockets + [one for inlet in topics for one in inlet.sockets()]

    def _close_retired(self) -> None:
        if self._retired:
            _close_feeds(self._retired, staying=self._feeds.values())
            self._retired.clear()

    def _shut_down(self) -> None:
        with self._lock:
            self._closed = True
            self._close_retired()
            _close_feeds(self._feeds.values())
            self._wake_reader.close()
            self._wake_writer.close()
            if self._owns_context:
                self._context.term()


def _close_feeds(feeds: Collection[Feed], staying: Collection[Feed] = ()) -> None:
    """With their inlets, except those that a feed which is `staying` shares."""
    for feed in feeds:
        feed.close()
    for inlet in {feed.inlet for feed in feeds} - {feed.inlet for feed in staying}:
        inlet.close()
