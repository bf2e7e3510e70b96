"""One publisher's live batches and replays, and the timers that notice its silence. Nothing here blocks."""

import math
import time
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, replace

from radixlib._extras import needs_extra
from radixlib.integrations.subscriber._sequence import Replay, Sequence
from radixlib.integrations.subscriber._sockets import Context, Inlet, Socket, attach, messages, new_socket

with needs_extra("events"):
    import zmq

END_OF_REPLAY = b"\xff" * 8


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
    if endpoint.startswith(("inproc://", "ipc://")):
        return f"{endpoint}_dp{rank}"
    address, _, port = endpoint.rpartition(":")
    if not (address.startswith("tcp://") and port.isdecimal()):
        raise ValueError(f"with ranks, an endpoint must be tcp://host:port, ipc://path or inproc://name: {endpoint!r}")
    return f"{address}:{int(port) + rank}"


class Feed:
    """Its owner hands it the messages of `inlet` that are its own, and closes the inlet."""

    def __init__(
        self,
        context: Context,
        address: Address,
        inlet: Inlet,
        sequence: Sequence,
        replay_timeout: float,
        idle_check: float,
    ) -> None:
        self.address, self.inlet, self.topic = address, inlet, address.topic.encode()
        self.follow(sequence)
        self._context = context
        self._replay_timeout = replay_timeout
        self._idle_check = idle_check
        self._sent: Replay | None = None  # the request whose end marker has not come
        self._heard_since_sent = False
        self._dealer = None if address.replay_endpoint is None else self._new_dealer()

    def follow(self, sequence: Sequence) -> None:
        self.sequence = sequence
        # When the replay times out or the next is asked for. With no replay socket, when a lost engine is given up.
        self.due = math.inf if self.address.replay_endpoint is None else 0.0
        sequence.ask()

    def close(self) -> None:
        if self._dealer is not None:
            self._dealer.close()

    def step(self, ready: Container[object], live: Iterable[list[bytes]]) -> list[Socket]:
        """Take `live` and what has arrived at the `ready` sockets, do what is due, and return the sockets to poll."""
        heard = False
        for number, payload in self._batches(messages(self._dealer, ready)):
            if self._sent is None or self._sent is not self.sequence.replay:
                continue
            self.due = time.monotonic() + self._replay_timeout
            if number == END_OF_REPLAY:
                self._sent, heard = None, True
                self.sequence.on_replay_end(complete=True)
            else:
                self.sequence.on_replayed(int.from_bytes(number), payload)
        for number, payload in self._batches(live):
            self.sequence.on_live(int.from_bytes(number), payload)
            heard = True
        if self.address.replay_endpoint is None:
            self._watch_connection()
        else:
            self._keep_time(heard)
        return [] if self._dealer is None else [self._dealer]

    def _watch_connection(self) -> None:
        """A connection that is back in time has cost nothing, or the next batch's number shows what."""
        if not self.inlet.is_cut_off or self.sequence.is_silent:
            self.due = math.inf
        elif self.due == math.inf:
            self.due = time.monotonic() + self._replay_timeout
        elif time.monotonic() >= self.due:
            self.due = math.inf
            self.sequence.on_silence()

    def _keep_time(self, heard: bool) -> None:
        now = time.monotonic()
        self._heard_since_sent |= heard
        if self._sent is None:
            if heard:
                self.due = now + self._idle_check
            elif now >= self.due:
                self.sequence.ask()
        elif self._sent is self.sequence.replay and now >= self.due:
            self.sequence.on_replay_end(complete=False)
            if not (self._heard_since_sent or self._sent.answered or self._sent.for_gap):
                self.sequence.on_silence()
        if self.sequence.replay is self._sent:
            return
        if self._sent is not None and self._dealer is not None:
            # Late answers to a request that was given up must not pass for answers to the next.
            self._dealer.close()
            self._dealer = None
        self._sent, self._heard_since_sent = self.sequence.replay, False
        self.due = now + (self._idle_check if self._sent is None else self._replay_timeout)
        if self._sent is not None:
            self._request(self._sent.start)

    def _request(self, start: int) -> None:
        try:
            self._dealer = self._dealer or self._new_dealer()
            self._dealer.send_multipart([b"", start.to_bytes(8)], zmq.DONTWAIT)
        except (zmq.ZMQError, ValueError, OverflowError) as error:  # it then times out like any unanswered request
            self.sequence.note_error(f"a replay could not be asked for: {error}")

    def _batches(self, received: Iterable[list[bytes]]) -> Iterator[tuple[bytes, bytes]]:
        """Every framing ends with the number and the payload. Newer replays have a topic before them."""
        for frames in received:
            if len(frames) >= 3 and len(frames[-2]) == 8:
                yield frames[-2], frames[-1]
            else:
                self.sequence.note_error("a message is not a topic, a sequence number and a payload")

    def _new_dealer(self) -> Socket:
        endpoint = self.address.replay_endpoint or ""
        dealer = new_socket(self._context, zmq.DEALER, endpoint)
        try:
            attach(dealer, endpoint)
        except ValueError:
            dealer.close()
            raise
        return dealer
