"""vLLM's `extra_keys`: for each block, its adapter, then its media as (identity, offset), its salt, its embeddings."""

import hashlib
from typing import Any

import numpy as np

from radixlib._core.arguments import brief


def read_extra_keys(
    extra_keys: list[Any], adapter: str | None, at_root: bool, packed_tokens: bytes, block_size: int
) -> tuple[str | None, bytes]:
    """The salt, and the tokens with the identity of their media in them, so that no other content matches."""
    blocks = np.frombuffer(packed_tokens, np.uint32).reshape(-1, block_size).copy()
    if len(extra_keys) != len(blocks):
        raise ValueError(f"extra_keys has {len(extra_keys)} entries for {len(blocks)} blocks")
    salt = None
    for number, keys in enumerate(extra_keys):
        if keys is None:
            continue
        if not isinstance(keys, list):
            raise TypeError(f"an entry of extra_keys must be a list, not {brief(keys)}")
        keys = keys[1:] if adapter is not None and keys[:1] == [adapter] else keys[:]
        if at_root and number == 0:
            texts = [place for place, key in enumerate(keys) if isinstance(key, str)]
            salt = keys.pop(texts[-1]) if texts else None
        if keys:
            blocks[number, -1] ^= _identity(keys)
    return salt, blocks.tobytes()


def _identity(keys: list[Any]) -> int:
    return int.from_bytes(hashlib.blake2b(ascii(keys).encode(), digest_size=4).digest()) or 1
