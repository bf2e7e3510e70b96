"""ZeroMQ sockets as the subscriber uses them. Nothing here blocks."""

import uuid
from collections.abc import Collection, Container, Iterator
from typing import TypeAlias

from radixlib._extras import needs_extra

with needs_extra("events"):
    import zmq
    from zmq.utils.monitor import parse_monitor_message

Context: TypeAlias = "zmq.Context[zmq.Socket[bytes]]"
Socket: TypeAlias = "zmq.Socket[bytes]"

MESSAGES_PER_TURN = 256  # of one socket, before the others have theirs
_PEER_EVENTS = zmq.EVENT_CONNECTED | zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED


class EndpointInUseError(ValueError):
    """Another socket is bound to it."""


class Inlet:
    """A socket for live batches. Many engines may connect to a bound one, so that takes every topic."""

    def __init__(self, context: Context, endpoint: str, topic: str, *, bind: bool, watch_peers: bool) -> None:
        self.is_cut_off = False  # it has had a connection, and has none now
        self._peers, self._is_bound = 0, bind
        self._monitor: Socket | None = None
        self.socket = new_socket(context, zmq.SUB, endpoint)
        try:
            if watch_peers:
                self._monitor = self.socket.get_monitor_socket(_PEER_EVENTS, f"inproc://radixlib-{uuid.uuid4()}")
            self.socket.subscribe("" if bind else topic)
            attach(self.socket, endpoint, bind)
        except BaseException:
            self.close()
            raise

    def sockets(self) -> list[Socket]:
        return [self.socket] if self._monitor is None else [self.socket, self._monitor]

    def messages(self, ready: Container[object]) -> Iterator[list[bytes]]:
        for frames in messages(self._monitor, ready):
            self._peers += -1 if parse_monitor_message(frames)["event"] == zmq.EVENT_DISCONNECTED else 1
            self.is_cut_off = self._peers <= 0
        return messages(self.socket, ready)

    def topic_of(self, sent: bytes, topics: Collection[bytes]) -> bytes | None:
        """The longest of `topics` that `sent` starts with. Among many engines, `kv@pod-1` must not take pod 11's."""
        for length in sorted(set(map(len, topics)), reverse=True):
            splits_number = self._is_bound and 0 < length < len(sent) and sent[length - 1 : length + 1].isdigit()
            if sent[:length] in topics and not splits_number:
                return sent[:length]
        return None

    def close(self) -> None:
        if self._monitor is not None:
            self.socket.disable_monitor()
            self._monitor.close(0)
        self.socket.close()


def new_socket(context: Context, kind: int, endpoint: str) -> Socket:
    socket = context.socket(kind)
    socket.linger, socket.rcvhwm, socket.ipv6 = 0, 100_000, "[" in endpoint
    socket.heartbeat_ivl, socket.heartbeat_timeout = 10_000, 30_000  # a host that dies closes no connection
    return socket


def attach(socket: Socket, endpoint: str, bind: bool = False) -> None:
    try:
        (socket.bind if bind else socket.connect)(endpoint)
    except zmq.ZMQError as error:
        kind_of_error = EndpointInUseError if error.errno == zmq.EADDRINUSE else ValueError
        raise kind_of_error(f"cannot {'bind' if bind else 'connect to'} endpoint {endpoint!r}: {error}") from None


def messages(socket: "Socket | None", ready: Container[object]) -> Iterator[list[bytes]]:
    if socket is None or socket not in ready:
        return
    for _ in range(MESSAGES_PER_TURN):
        try:
            yield socket.recv_multipart(zmq.DONTWAIT)
        except zmq.Again:
            return
