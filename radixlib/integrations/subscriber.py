"""Follows engines' KV events over ZeroMQ. Needs the `events` extra."""

import math
import socket
import threading
import time
from contextlib import ExitStack, suppress
from typing import Any, Self

from radixlib._core.arguments import brief, check_flag, check_int, check_number
from radixlib.errors import RadixError
from radixlib.integrations._extras import needs_extra
from radixlib.integrations._feed import Address, EndpointInUseError, Feed
from radixlib.integrations._sequence import Sequence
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
    that has been silent for `idle_check` seconds is asked whether anything was missed. `context` is needed only for
    `inproc://` endpoints. Call `close()`, or use a `with` block.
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
        url: str,
        endpoint: str,
        *,
        replay_endpoint: str | None = None,
        topic: str = "",
        ranks: int | None = None,
        bind: bool = False,
    ) -> None:
        """Follow the worker `url`, whose engine publishes at `endpoint`, such as `tcp://10.0.0.1:5557`.

        With `ranks=n`, follow the workers `url@0` to `url@{n-1}`, each on the ports plus its rank. `bind` is for an
        engine that connects to us. A router must have the workers already; after adding one again, subscribe again.
        """
        texts = {"url": url, "endpoint": endpoint, "replay_endpoint": replay_endpoint, "topic": topic}
        for name, value in texts.items():
            if not isinstance(value, str) and (name, value) != ("replay_endpoint", None):
                raise TypeError(f"{name} must be a str, not {brief(value)}")
        base = Address(endpoint, replay_endpoint, topic, check_flag(bind, "bind"))
        addresses = {url: base}
        if ranks is not None:
            ranks = check_int(ranks, "ranks", 1, _MAX_RANKS)
            addresses = {f"{url}@{rank}": base.at_rank(rank) for rank in range(ranks)}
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

    def unsubscribe(self, url: str) -> None:
        """Stop following `url` and its ranks. No event of theirs is applied after this returns."""
        with self._lock:
            for worker in list(self._feeds):
                base, _, rank = worker.rpartition("@")
                if worker == url or (base == url and rank.isdigit()):
                    self._retire(worker)
            self._wake()

    def stats(self) -> dict[str, dict[str, int]]:
        """A dict for each worker.

        It has `next_sequence`, and counts of `batches` applied, `gaps` seen, batches `replayed`, `losses` (gaps that
        could not be filled), `restarts` and `errors`.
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
                # Sockets that stay the same are kept: a bound one could not be opened twice.
                if name not in self._feeds or self._feeds[name].address != address:
                    opened[name] = Feed(self._context, address, sequences[name], self._replay_timeout, self._idle_check)
                    undo.callback(opened[name].close)
            undo.pop_all()
            for name, sequence in sequences.items():
                if name in opened:
                    self._retire(name)
                    self._feeds[name] = opened[name]
                else:
                    self._feeds[name].follow(sequence)
            self._wake()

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
                    sockets = [one for feed in self._feeds.values() for one in feed.step(ready)]
                    due = min((feed.due for feed in self._feeds.values()), default=math.inf)
                wait_ms = -1 if due == math.inf else max(0, math.ceil(1000 * (due - time.monotonic())))
                ready = dict(zmq.zmq_poll([(one, zmq.POLLIN) for one in [waker, *sockets]], wait_ms))
                if waker in ready:
                    self._wake_reader.recv(4096)
        finally:
            self._shut_down()

    def _close_retired(self) -> None:
        while self._retired:
            self._retired.pop().close()

    def _shut_down(self) -> None:
        with self._lock:
            self._closed = True
            self._close_retired()
            for feed in self._feeds.values():
                feed.close()
            self._wake_reader.close()
            self._wake_writer.close()
            if self._owns_context:
                self._context.term()
