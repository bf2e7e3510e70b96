"""Long measurements that take short turns, so that a machine whose speed drifts is the same machine for all."""

import multiprocessing
import os
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection

Pause = Callable[[], None]


def in_turns(jobs: Sequence[Callable[[Pause], float]]) -> list[float]:
    """Each job runs in a process of its own, with its own garbage, until it calls its argument. All use one core."""
    fork, core = multiprocessing.get_context("fork"), max(os.sched_getaffinity(0))

    def work(job: Callable[[Pause], float], line: Connection) -> None:
        os.sched_setaffinity(0, {core})
        line.recv()
        line.send(job(lambda: line.send(None) or line.recv()))

    results: dict[Connection, float | None] = {}
    for job in jobs:
        ours, theirs = fork.Pipe()
        fork.Process(target=work, args=(job, theirs), daemon=True).start()
        theirs.close()
        results[ours] = None
    while unfinished := [line for line, result in results.items() if result is None]:
        for line in unfinished:
            line.send(None)
            results[line] = line.recv()
    return list(results.values())
