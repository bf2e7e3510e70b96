"""A request's key in the tree. It tells apart exactly what vLLM's block hashes do."""

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from vllm.v1.core.kv_cache_utils import generate_block_hash_extra_keys

from radixlib import Namespace, Tokens

_IN_NAMESPACE = ("lora", "cache_salt")
_NOT_TEXT = np.uint32(2**31)


def namespace_of(request: Any) -> Namespace:
    """With the adapter's path, since its name can be given to other weights."""
    adapter, salt = request.lora_request, request.cache_salt or None
    if adapter:
        return adapter.lora_name, adapter.lora_path, salt
    return salt


def is_text(request: Any) -> bool:
    return not request.mm_features and request.prompt_embeds is None


def key_of(request: Any, block_size: int, start: int = 0, end: int | None = None) -> Tokens:
    """The tokens from `start` to `end`. Those in a block with media or embeddings are masked by their identity.

    The whole block is, so that an image whose first token ends a block is told apart by more than one token's bits.
    """
    tokens = request._all_token_ids if start == 0 and end is None else request._all_token_ids[start:end]
    if is_text(request):
        return tokens  # type: ignore[no-any-return]
    first, offset = divmod(start, block_size)
    masks = np.zeros((-(-(offset + len(tokens)) // block_size), block_size), np.uint32)
    for mask, keys in zip(masks, extra_keys_of(request, block_size, first, first + len(masks)), strict=True):
        if content := [key for key in keys or () if key[0] not in _IN_NAMESPACE]:
            digest = hashlib.shake_256(ascii(content).encode()).digest(mask.nbytes)
            mask[:] = np.frombuffer(digest, np.uint32) | _NOT_TEXT
    return np.array(tokens, np.int64).astype(np.uint32) ^ masks.ravel()[offset : offset + len(tokens)]


def extra_keys_of(request: Any, block_size: int, first: int, end: int) -> Iterator[tuple[Any, ...] | None]:
    """For each of these blocks, all that vLLM hashes besides the tokens."""
    next_media = 0
    for block in range(first, end):
        start = block * block_size
        keys, next_media = generate_block_hash_extra_keys(request, start, start + block_size, next_media)
        yield keys
