"""KV events exactly as SGLang's own cache publishes them.

A router may compute a prompt's block hashes itself and look them up, so radixlib's own hashes would not do.
"""

from collections.abc import Iterator
from hashlib import sha256
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray
from sglang.srt.disaggregation.kv_events import BlockRemoved, BlockStored, StorageMedium, namespaced_block_hash
from sglang.srt.mem_cache.events import KVCacheEventRecorder, mm_routing_spans

from radixlib.integrations.sglang._pages import Slots

_SALT_PREFIX = b"sglang-cache-salt-v1\0"
_WIDE_PAGE_PREFIX = b"\xff"


class EventWriter:
    """Remembers each slot's hash, and queues events in SGLang's `recorder`."""

    def __init__(self, params: Any, capacity: int) -> None:
        self.recorder = KVCacheEventRecorder(
            enabled=True,
            page_size=params.page_size,
            dynamo_format=params.dynamo_kv_event_format,
            lora_names=params.kv_event_lora_names,
        )
        self._page_size: int = params.page_size
        self._in_pairs: bool = params.is_eagle
        self._digests = np.zeros(capacity, "V32")  # from which a later page's hash continues
        self._hashes = np.zeros(capacity, np.int64)  # as published

    def stored(self, key: Any, path: Slots, new_pages: int, session_id: str | None) -> None:
        """The last `new_pages` of `path`, the slots of a prefix of `key`, have just been stored."""
        recorder, first = self.recorder, len(path) - new_pages
        start, end = first * self._page_size, len(path) * self._page_size
        ids = np.frombuffer(key.token_ids, np.int64)
        tokens = np.column_stack((ids[start:end], ids[start + 1 : end + 1])) if self._in_pairs else ids[start:end]

        if first:
            previous = self._digests[path[first - 1]].tobytes()
        else:
            previous = b"" if key.cache_salt is None else sha256(_SALT_PREFIX + key.cache_salt.encode()).digest()
        digests = b"".join(_chain(previous, tokens.reshape(new_pages, -1)))
        hashes = np.frombuffer(digests, ">i8")[::4].tolist()
        if (seed := recorder.namespace_seed(key.extra_key, key.cache_salt)) is not None:
            hashes = [namespaced_block_hash(block_hash, namespace_seed=seed) for block_hash in hashes]
        self._digests[path[first:]] = np.frombuffer(digests, "V32")
        self._hashes[path[first:]] = hashes

        token_ids = list(map(tuple, tokens.tolist())) if self._in_pairs else tokens.tolist()
        dynamo, names = recorder.dynamo_format, recorder.lora_names
        other_salt = dynamo and key.request_cache_salt != key.cache_salt
        event = BlockStored(
            block_hashes=hashes,
            parent_block_hash=int(self._hashes[path[first - 1]]) if first else None,
            token_ids=token_ids,
            block_size=self._page_size,
            lora_id=None,
            medium=StorageMedium.GPU,
            cache_salt=key.cache_salt,
            request_cache_salt=key.request_cache_salt if other_salt else msgspec.UNSET,
            session_id=session_id,
            lora_name=names.resolve(key.extra_key) if dynamo else names.get(key.extra_key),
            mm_routing_spans=mm_routing_spans(token_ids, self._page_size, new_pages) if dynamo else None,
        )
        recorder.enqueue(event)

    def removed(self, slots: Slots) -> None:
        """These slots have just been evicted."""
        self.recorder.enqueue(BlockRemoved(block_hashes=self._hashes[slots].tolist(), medium=StorageMedium.GPU))


def _chain(digest: bytes, pages: NDArray[np.int64]) -> Iterator[bytes]:
    """Each page's SHA-256 over the digest before it and its ids: in 32 bits each if they all fit, or else in 64."""
    encoded = pages.astype("<u4").view(f"V{4 * pages.shape[1]}").ravel().tolist()
    for index in np.flatnonzero(pages.max(axis=1) >= 2**32):
        encoded[index] = _WIDE_PAGE_PREFIX + pages[index].astype("<u8").tobytes()
    for page in encoded:
        digest = sha256(digest + page).digest()
        yield digest
