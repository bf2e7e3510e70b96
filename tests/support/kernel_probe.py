"""Run as a program: checks each kernel through the public calls, and prints what both paths must agree on."""

import json
import random

import numpy as np

from radixlib import PrefixIndex, RadixCache, Router
from radixlib._core import kernels

LENGTHS = [*range(1, 73), 127, 128, 129, 200]


def placed(values, dtype, offset):
    """At `offset` items from a 32-byte boundary, between values that no kernel may take in."""
    room = np.full(len(values) + 24, -1).astype(dtype)
    start = -room.ctypes.data % 32 // room.itemsize + offset + 8
    room[start : start + len(values)] = values
    return room[start : start + len(values)]


def check_comparison():
    for length in LENGTHS:
        cache = RadixCache()
        cache.insert(range(length), range(length))
        for dtype, offsets in (np.int32, 8), (np.int64, 4):
            for offset in range(offsets):
                tokens = placed(range(length), dtype, offset)
                assert cache.peek(tokens) == length
                for position in range(length):
                    tokens[position] ^= 1 << position % 31
                    assert cache.peek(tokens) == position
                    tokens[position] = position


def refuses(call, ids):
    try:
        call(ids)
    except ValueError:
        return True
    return False


def check_ranges():
    cache = RadixCache()
    for length in LENGTHS:
        for dtype, bad in (np.int32, -1), (np.int64, 2**32):
            for position in range(length):
                ids = placed(range(length), dtype, position % 8)
                ids[position] = bad
                assert refuses(cache.peek, ids)
                assert refuses(lambda slots: cache.insert(range(len(slots)), slots), ids)
            copied = RadixCache()
            copied.insert(range(length), placed(range(length), dtype, length % 8))
            assert copied.match_prefix(range(length)).slots.tolist() == list(range(length))


def check_digests_and_text():
    for length in LENGTHS:
        for letter in "a", "é", "你", "😀":
            text = letter * 2 * length
            for block in 1, length:
                index = PrefixIndex(block_size=block)
                index.insert(text, "worker")
                assert index.match(text + "😀") == {"worker": 2 * length}
                for position in range(length, 2 * length):
                    found = index.match(text[:position] + "b" + text[position + 1 :])
                    assert found == {"worker": position - position % block}


def choices(policy, workers):
    """These depend on the very bits of the digests, and on which of equal workers a scan finds."""
    rng, router = random.Random(0), Router(policy, seed=0, clock=lambda: 0.0)
    for number in range(workers):
        router.add_worker(f"http://worker-{number}")
    prompts = [[rng.randrange(2**32) for _ in range(length)] for length in range(1, 600, 3)]
    prompts += [letter * length for length in LENGTHS for letter in "a你😀"]
    routes = [router.route(prompt) for prompt in prompts]
    return [route.worker.url for route in routes]


if __name__ == "__main__":
    check_comparison()
    check_ranges()
    check_digests_and_text()
    chosen = [choices(policy, workers) for policy in ("prefix_hash", "least_delay") for workers in (7, 65, 200)]
    print(json.dumps({"path": kernels.PATH, "choices": chosen}))
