"""RADIXLIB_TEST_EFFORT=50 runs the property tests with fifty times the examples, from other seeds."""

import os

EFFORT = int(os.environ.get("RADIXLIB_TEST_EFFORT", "1"))


def seeds(count, *case):
    for number in range(count * EFFORT):
        seed = " ".join(map(str, (*case, EFFORT, number)))
        print("seed:", seed)  # the last one shown is the one that failed
        yield seed
