"""Routing rules that the library does not ship, for `least_delay` to be measured against."""

import importlib
import sys
from functools import cache
from pathlib import Path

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


@cache
def router_of(checkout: Path) -> type:
    """The `Router` class of another built checkout, loaded beside this one's."""

    def unload() -> dict:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] == "radixlib"}

    ours = unload()
    sys.path.insert(0, str(checkout))
    try:
        theirs = importlib.import_module("radixlib")
        if checkout.resolve() not in Path(theirs.__file__).resolve().parents:
            raise ValueError(f"{checkout} is not a checkout of radixlib")
        return theirs.Router
    finally:
        sys.path.remove(str(checkout))
        unload()
        sys.modules.update(ours)
