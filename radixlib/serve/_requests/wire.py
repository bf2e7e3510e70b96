"""What a request needs of the network. `_http` provides it."""

from collections.abc import Mapping
from typing import Protocol

from radixlib.serve._messages import Headers, Reply
from radixlib.serve._requests.memory import Holding


class Client(Protocol):
    """One request of a client, and the way back to it. Writing to a client that has gone raises `ConnectionError`."""

    method: str
    path: str
    target: str  # the path and the query, as the client wrote them
    headers: Mapping[str, str]  # in any letter case; `items` gives repeated ones too
    has_answer: bool  # it has been sent a status
    own_headers: Headers  # for whatever answer it gets

    async def read_body(self, limit: int, holding: Holding) -> bytes:
        """Decompressed. Raises `HttpError` if it is damaged, too slow, longer than `limit`, or has no room."""

    async def send(self, reply: Reply, *, then_close: bool = False) -> None:
        """Returns once the client has taken it."""

    async def start_stream(self, headers: Headers, status: int = 200) -> None: ...

    async def write(self, chunk: bytes) -> None:
        """Waits while the client is slow to read."""

    def idle_socket(self) -> int | None:
        """Its descriptor, if a begun stream's HTTP chunks can be written there as they are, and none is waiting to."""

    def write_chunks(self, chunks: bytes) -> None:
        """What is left of chunks that were to be written there."""

    async def end_stream(self, chunk: bytes) -> None: ...

    def hang_up(self, *, at_once: bool) -> None:
        """Closes the connection in mid-body, so that half an answer does not look whole."""


class WorkerConnection(Protocol):
    """It carries one request at a time. Its calls raise `WorkerConnectionError`. End it with `release` or `abort`."""

    relayed_chunks: int  # of this answer, which went straight to the client

    @property
    def relayed_at(self) -> float:
        """When the relay last read from it, by the loop's clock."""

    def send(self, method: str, target: str, headers: Headers, data: bytes) -> None: ...

    async def read_head(self) -> tuple[int, Headers]:
        """The answer's status, and those of its headers that a client may see."""

    async def read_some(self, client: Client | None = None, has_stop_reason: bool = False) -> bytes:
        """Empty at the body's end.

        Until it returns, events that `AnswerWatcher` would pass over may go straight to `client`. Give one only if it
        has been written all that was read, and that ended with an event.
        """

    def time_out(self) -> None:
        """Makes the wait for the answer's head, or for its body, raise `TimeoutError`."""

    def release(self) -> None:
        """The answer is whole."""

    def abort(self) -> None:
        """This also stops a worker that is still generating."""


class WorkerConnections(Protocol):
    async def connect(self, base_url: str) -> WorkerConnection: ...
