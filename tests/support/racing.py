"""Ways to make threads collide. They run side by side on a free-threaded build, and take short turns on any other."""

import contextlib
import os
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

# For a long hunt: RADIXLIB_RACE_ROUNDS=100000 pytest tests/threads
ROUNDS = int(os.environ.get("RADIXLIB_RACE_ROUNDS", "500"))


def race(*steps, rounds=ROUNDS):
    """Repeat each step in a thread of its own, all from the same moment. A step gets its thread's generator."""
    start = threading.Barrier(len(steps))

    def repeat(seed, step):
        rng = random.Random(seed)
        start.wait()
        for _ in range(rounds):
            step(rng)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(len(steps)) as threads:
            list(threads.map(repeat, range(len(steps)), steps))
    finally:
        sys.setswitchinterval(interval)


@contextlib.contextmanager
def meddling(change):
    """Another thread repeats `change` for as long as the block runs."""
    stop = threading.Event()

    def repeat():
        while not stop.is_set():
            change()

    with ThreadPoolExecutor(1) as threads:
        meddler = threads.submit(repeat)
        try:
            yield
        finally:
            stop.set()
        meddler.result()


def some_tokens(rng):
    return [rng.randrange(2) for _ in range(rng.randint(1, 12))]
