"""Vectorised 64-bit hashes that are the same in every process."""

import hashlib
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray


def scramble(values: NDArray[Any]) -> NDArray[np.uint64]:
    """SplitMix64's output function: one-to-one, and neighbouring values end far apart."""
    mixed = values.astype(np.uint64)
    mixed += np.uint64(0x9E3779B97F4A7C15)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(multiplier)
    mixed ^= mixed >> np.uint64(31)
    return mixed


def digest(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest(), "little")


def hash_blocks(symbols: NDArray[np.uint32], width: int) -> NDArray[np.uint64]:
    """A hash of each whole block of `width` symbols, by its own content alone."""
    if len(symbols) < width:
        return np.zeros(0, np.uint64)
    return symbols[: len(symbols) // width * width].reshape(-1, width) @ _multipliers(width)


@lru_cache(maxsize=4)
def _multipliers(width: int) -> NDArray[np.uint64]:
    return scramble(np.arange(width)) | np.uint64(1)
