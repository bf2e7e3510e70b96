"""`simulate` with replicas whose updates are late or lost, or with a lone router that restarts."""

import math
import random
from functools import partial
from unittest.mock import patch

from radixlib import Router
from radixlib.replay import simulate
from radixlib.replay._simulation.proxies import Proxy


class UnreliableProxy(Proxy):
    """It sends each update at once, and each peer gets it `delay` seconds later, or never."""

    def __init__(self, *arguments, delay, loss, restart_at, keeps_snapshot, **options):
        super().__init__(*arguments, **options)
        self._delay, self._loss, self._restart_at, self._keeps_snapshot = delay, loss, restart_at, keeps_snapshot
        self._random = random.Random(self.router.replica or "")

    def receive(self, index):
        if self._timeline.now >= self._restart_at:
            old, self.router, self._restart_at = self.router, Router(seed=1, clock=self._timeline.clock), math.inf
            for worker in old.workers:
                self.router.add_worker(worker.url, capacity=worker.capacity)
            self.router.apply_updates(old.snapshot() if self._keeps_snapshot else b"")
        super().receive(index)

    def _note_change(self):
        if updates := self.router.take_updates():
            for peer in self.peers:
                if self._random.random() >= self._loss:
                    self._timeline.after(self._delay, peer.apply_updates, updates)


def run(trace, *, delay=0.01, loss=0, restart_at=math.inf, keeps_snapshot=True, **options):
    proxy = partial(UnreliableProxy, delay=delay, loss=loss, restart_at=restart_at, keeps_snapshot=keeps_snapshot)
    with patch("radixlib.replay.simulator.Proxy", proxy):
        return simulate(trace, **options)


def after_restart(trace, how, *, speedup, seconds=120, **options):
    """The figures of one router for the `seconds` from the middle of the trace. `how` is None, "cold" or "snapshot"."""
    middle = trace.times[len(trace) // 2]
    return run(
        trace[: int(trace.times.searchsorted(middle + seconds * speedup))],
        restart_at=middle / speedup if how else math.inf,
        keeps_snapshot=how == "snapshot",
        warmup=len(trace) // 2,
        speedup=speedup,
        **options,
    )
