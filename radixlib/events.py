"""KV events: what an engine says about its cache. A cache emits them, and an `EventIndex` or a router takes them in."""

from typing import Literal, TypeAlias

from radixlib._core.event_types import AllBlocksCleared, BlockRemoved, BlockStored, EventsMissed, KVEvent

__all__ = ["AllBlocksCleared", "BlockRemoved", "BlockStored", "EventsMissed", "KVEvent", "Tier"]

Tier: TypeAlias = Literal["gpu", "cpu", "disk", "external"]
