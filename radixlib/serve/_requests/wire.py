"""What a request needs of the network. `_http` provides it."""

from collections.abc import Mapping
from typing import Protocol

from radixlib.serve._messages import Headers, Reply


class Client(Protocol):
    """One request of a client, and the way back to it. Writing to a client that has gone raises `ConnectionError`."""

    method: str
    path: str
    target: str  # the path and the query, as the client wrote them
    headers: Mapping[str, str]  # in any letter case; `items` gives repeated ones too
    has_answer: bool  # it has been sent a status
    own_headers: Headers  # for whatever answer it gets

    async def read_body(self, limit: int) -> bytes:
        """Decompressed. Raises `HttpError` if it is damaged, too slow, or longer than `limit`."""

    async def send(self, reply: Reply, *, then_close: bool = False) -> None:
        """Returns once the client has taken it."""

    async def start_stream(self, headers: Headers) -> None: ...

    async def write(self, chunk: bytes) -> None:
        """Waits while the client is slow to read."""

    async def end_stream(self, chunk: bytes) -> None: ...

    def hang_up(self, *, at_once: bool) -> None:
        """Closes the connection in mid-body, so that half an answer does not look whole."""


class WorkerConnection(Protocol):
    """It carries one request at a time. Its calls raise `WorkerConnectionError`. End it with `release` or `abort`."""

    async def send(self, method: str, target: str, headers: Headers, data: bytes) -> tuple[int, Headers]:
        """The answer's status, and those of its headers that a client may see."""

    async def read_some(self) -> bytes:
        """Empty at the body's end."""

    async def read_all(self) -> bytes: ...

    def time_out(self) -> None:
        """Makes the wait for the answer's head, or for its body, raise `TimeoutError`."""

    def release(self) -> None:
        """The answer is whole."""

    def abort(self) -> None:
        """This also stops a worker that is still generating."""


class WorkerConnections(Protocol):
    async def connect(self, base_url: str) -> WorkerConnection: ...
