"""The ZeroMQ sockets of one publisher: its live batches and its replays. Nothing here blocks."""

import math
import time
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace

from radixlib.integrations._extras import needs_extra
from radixlib.integrations._sequence import Replay, Sequence

with needs_extra("events"):
    import zmq

END_OF_REPLAY = b"\xff" * 8
BATCHES_PER_TURN = 256  # of one socket, before the others have theirs


class EndpointInUseError(ValueError):
    """Another socket is bound to it."""


@dataclass(frozen=True)
class Address:
    endpoint: str
    replay_endpoint: str | None
    topic: str
    bind: bool

    def at_rank(self, rank: int) -> "Address":
        """Where the engines put a data-parallel rank's sockets."""
        replay_endpoint = self.replay_endpoint and _offset(self.replay_endpoint, rank)
        return replace(self, endpoint=_offset(self.endpoint, rank), replay_endpoint=replay_endpoint)


def _offset(endpoint: str, rank: int) -> str:
    if rank == 0:
        return endpoint
    if endpoint.startswith("inproc://"):
        return f"{endpoint}_dp{rank}"
    address, _, port = endpoint.rpartition(":")
    if not (address.startswith("tcp://") and port.isdecimal()):
        raise ValueError(f"with ranks, an endpoint must be tcp://host:port or inproc://name, not {endpoint!r}")
    return f"{address}:{int(port) + rank}"


class Feed:
    def __init__(
        self,
        context: "zmq.Context[zmq.Socket[bytes]]",
        address: Address,
        sequence: Sequence,
        replay_timeout: float,
        idle_check: float,
    ) -> None:
        self.address = address
        self.follow(sequence)
        self._context = context
        self._replay_timeout = replay_timeout
        self._idle_check = idle_check
        self._dealer: zmq.Socket[bytes] | None = None
        self._sent: Replay | None = None  # the request whose end marker has not come
        self._live = self._socket(zmq.SUB, address.endpoint, address.bind)
        try:
            self._live.subscribe(address.topic)
            if address.replay_endpoint is not None:
                self._dealer = self._socket(zmq.DEALER, address.replay_endpoint)
        except BaseException:
            self.close()
            raise

    def follow(self, sequence: Sequence) -> None:
        self.sequence = sequence
        # When the replay times out or, without one, the next is asked for.
        self.due = math.inf if self.address.replay_endpoint is None else 0.0
        sequence.ask()

    def close(self) -> None:
        for socket in self._sockets():
            socket.close()

    def step(self, ready: Container[object]) -> "list[zmq.Socket[bytes]]":
        """Take what has arrived at the `ready` sockets, do what is due, and return the sockets to poll."""
        heard = False
        for number, payload in self._messages(self._dealer, ready):
            if self._sent is None or self._sent is not self.sequence.replay:
                continue
            self.due = time.monotonic() + self._replay_timeout
            if number == END_OF_REPLAY:
                self._sent, heard = None, True
                self.sequence.on_replay_end(complete=True)
            else:
                self.sequence.on_replayed(int.from_bytes(number), payload)
        for number, payload in self._messages(self._live, ready):
            self.sequence.on_live(int.from_bytes(number), payload)
            heard = True
        if self.address.replay_endpoint is not None:
            self._keep_time(heard)
        return self._sockets()

    def _keep_time(self, heard: bool) -> None:
        now = time.monotonic()
        if self._sent is None:
            if heard:
                self.due = now + self._idle_check
            elif now >= self.due:
                self.sequence.ask()
        elif self._sent is self.sequence.replay and now >= self.due:
            self.sequence.on_replay_end(complete=False)
        if self.sequence.replay is self._sent:
            return
        if self._sent is not None and self._dealer is not None:
            # Late answers to a request that was given up must not pass for answers to the next.
            self._dealer.close()
            self._dealer = None
        self._sent = self.sequence.replay
        self.due = now + (self._idle_check if self._sent is None else self._replay_timeout)
        if self._sent is not None:
            self._request(self._sent.start)

    def _request(self, start: int) -> None:
        try:
            self._dealer = self._dealer or self._socket(zmq.DEALER, self.address.replay_endpoint or "")
            self._dealer.send_multipart([b"", start.to_bytes(8)], zmq.DONTWAIT)
        except (zmq.ZMQError, ValueError, OverflowError) as error:  # it then times out like any unanswered request
            self.sequence.note_error(f"a replay could not be asked for: {error}")

    def _messages(self, socket: "zmq.Socket[bytes] | None", ready: Container[object]) -> Iterator[tuple[bytes, bytes]]:
        """Every framing ends with the number and the payload. Newer replays have a topic before them."""
        if socket is None or socket not in ready:
            return
        for _ in range(BATCHES_PER_TURN):
            try:
                frames = socket.recv_multipart(zmq.DONTWAIT)
            except zmq.Again:
                return
            if len(frames) >= 3 and len(frames[-2]) == 8:
                yield frames[-2], frames[-1]
            else:
                self.sequence.note_error("a message is not a topic, a sequence number and a payload")

    def _sockets(self) -> "list[zmq.Socket[bytes]]":
        return [socket for socket in (self._live, self._dealer) if socket is not None]

    def _socket(self, kind: int, endpoint: str, bind: bool = False) -> "zmq.Socket[bytes]":
        socket = self._context.socket(kind)
        socket.linger, socket.rcvhwm, socket.ipv6 = 0, 100_000, "[" in endpoint
        socket.heartbeat_ivl, socket.heartbeat_timeout = 10_000, 30_000  # a host that dies closes no connection
        try:
            (socket.bind if bind else socket.connect)(endpoint)
        except zmq.ZMQError as error:
            socket.close()
            kind_of_error = EndpointInUseError if error.errno == zmq.EADDRINUSE else ValueError
            raise kind_of_error(f"cannot {'bind' if bind else 'connect to'} endpoint {endpoint!r}: {error}") from None
        return socket
