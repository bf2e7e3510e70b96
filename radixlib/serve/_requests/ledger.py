"""Where requests that have ended go: into the metrics, and into the request log."""

import asyncio

from radixlib.serve._requests.metrics import Metrics
from radixlib.serve._requests.record import Record
from radixlib.serve._requests.request_log import RequestLog

BATCH, LONGEST_DELAY = 32, 0.05


class Ledger:
    """It takes them in batches. Between two requests this code leaves the processor's caches, and costs far more."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self.log: RequestLog | None = None
        self._ended: list[Record] = []
        self._timer: asyncio.TimerHandle | None = None

    def add(self, record: Record) -> None:
        self._ended.append(record)
        if len(self._ended) >= BATCH:
            self.settle()
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(LONGEST_DELAY, self.settle)

    def settle(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        ended, self._ended, self._timer = self._ended, [], None
        for record in ended:
            self._metrics.note_end(record)
        if self.log is not None:
            self.log.write(ended)
