"""Lends the middle of streams to compiled threads, and takes them back."""

import asyncio
import os
import resource
import select
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

MOST_THREADS = 8  # by default. One deciding thread cannot start streams fast enough for more.
MOST_DESCRIPTORS = 2**17


class Loan(NamedTuple):
    """The descriptors are duplicates. A transport closes its own when it likes, and the number is soon another's."""

    worker: int
    client: int
    thread: int
    on_stop: Callable[[], None]


def default_threads() -> int:
    """One core is left to the deciding thread."""
    return min(max(len(os.sched_getaffinity(0)) - 1, 1), MOST_THREADS) if sys.platform == "linux" else 0


class Relay:
    """All its methods are for the event loop's thread."""

    def __init__(self, threads: int) -> None:
        from radixlib.serve._http.passage import Passage  # it is built only on Linux

        # The upper half of the descriptors is left for connections, which have no other way.
        self._limit = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2, MOST_DESCRIPTORS)
        self._passage = Passage(self._limit)
        self._loans: dict[int, Loan] = {}
        self._counts = [0] * threads
        self._stopped, self._stopped_writer = os.pipe()
        self._epolls = [select.epoll() for _ in range(threads)]
        self._threads = []
        for epoll in self._epolls:
            epoll.register(self._stopped_writer, 0)  # its one event is the error when the other end closes
            arguments = epoll.fileno(), self._stopped_writer
            self._threads.append(threading.Thread(target=self._passage.run, args=arguments, name="relay", daemon=True))
            self._threads[-1].start()
        asyncio.get_running_loop().add_reader(self._stopped, self._report_stops)

    def __len__(self) -> int:
        return len(self._loans)

    def lend(self, worker: int, client: int, has_stop_reason: bool, on_stop: Callable[[], None]) -> Loan | None:
        """None if there is no room. `on_stop` is called when the stream should be taken back, or at times before."""
        thread, copies = self._counts.index(min(self._counts)), []
        with suppress(OSError):
            copies.append(os.dup(worker))
            copies.append(os.dup(client))
            if max(copies) < self._limit:
                self._passage.open(copies[0], copies[1], self._epolls[thread].fileno(), has_stop_reason)
                self._counts[thread] += 1
                loan = self._loans[copies[0]] = Loan(copies[0], copies[1], thread, on_stop)
                return loan
        for copy in copies:
            os.close(copy)
        return None

    def read_at(self, loan: Loan) -> float:
        return self._passage.read_at(loan.worker)

    def take_back(self, loan: Loan) -> tuple[bytes, bytes, float, int]:
        """What the client must be sent next, what the worker sent after that, `read_at`, and the chunks passed."""
        del self._loans[loan.worker]
        self._counts[loan.thread] -= 1
        try:
            return self._passage.close(loan.worker)
        finally:
            os.close(loan.worker)
            os.close(loan.client)

    def close(self) -> None:
        for loan in list(self._loans.values()):
            loan.on_stop()
        asyncio.get_running_loop().remove_reader(self._stopped)
        os.close(self._stopped)
        for thread, epoll in zip(self._threads, self._epolls, strict=True):
            thread.join()
            epoll.close()
        os.close(self._stopped_writer)
        self._limit = 0

    def _report_stops(self) -> None:
        """A number may be a later stream's by now. Taking that one back early only costs time."""
        for worker in memoryview(os.read(self._stopped, 4096)).cast("i"):
            if (loan := self._loans.get(worker)) is not None:
                loan.on_stop()
