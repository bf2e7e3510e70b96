"""What the cache-aware policies have in common."""

from dataclasses import dataclass

from radixlib._core.arguments import check_int
from radixlib.routing.policy import RoutingPolicy

MAX_BLOCK_SIZE = 65536


@dataclass(frozen=True, kw_only=True)
class IndexedPolicy(RoutingPolicy):
    """A policy that keeps an index of what it sent where.

    `block_size` is in tokens. 1 matches exactly until the router takes in a replica's prompts or a snapshot, which come
    in blocks of 64. `max_tree_size` bounds a pool's whole index, in tokens or characters. Without it, each worker is
    bounded by its capacity, and those without one share 2**26.
    """

    block_size: int = 1
    max_tree_size: int | None = None

    def __post_init__(self) -> None:
        check_int(self.block_size, "block_size", 1, MAX_BLOCK_SIZE)
        if self.max_tree_size is not None:
            check_int(self.max_tree_size, "max_tree_size")

    @property
    def _max_size(self) -> int:
        return -1 if self.max_tree_size is None else self.max_tree_size
