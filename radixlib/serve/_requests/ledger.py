"""Where requests that have ended go: into the metrics, and into the request log."""

from radixlib.serve._delay import Delay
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
        self._delay = Delay(LONGEST_DELAY)

    def add(self, record: Record) -> None:
        if not self._ended:
            self._delay.start(self.settle)
        self._ended.append(record)
        if len(self._ended) >= BATCH:
            self.settle()

    def settle(self) -> None:
        self._delay.cancel(self.settle)
        ended, self._ended = self._ended, []
        for record in ended:
            self._metrics.note_end(record)
        if self.log is not None:
            self.log.write(ended)
