"""Routing rules that the library does not ship, for `least_delay` to be measured against."""

from radixlib import RoutingPolicy


class LMetric(RoutingPolicy):
    """The least product of a worker's prefill tokens and its batch size, both with this request added."""

    index_block_size = 64

    def __init__(self):
        self._turn = 0

    def select(self, workers, request):
        def score(worker):
            return (worker.pending_tokens + request.num_tokens - request.matched(worker)) * (worker.load + 1)

        self._turn = (self._turn + 1) % len(workers)  # equals take turns
        return min([*workers[self._turn :], *workers[: self._turn]], key=score)
