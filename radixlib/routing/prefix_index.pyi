from collections.abc import Hashable
from typing import Any, NoReturn

from typing_extensions import disjoint_base

from radixlib._types import Namespace, Tokens

@disjoint_base
class PrefixIndex:
    """Remembers which prompts were sent to which workers, within `max_size` tokens or characters in all.

    Room is made by trimming the tails of the prompts that were inserted longest ago. That also keeps the tree's nodes
    within two bytes for each unit of `max_size`, or 16 MiB if that is more. With `block_size` 1, matching is exact.
    Above 1, the first block is matched exactly, and after it only whole blocks count, each as a 64-bit digest.
    """
    def __init__(self, max_size: int = ..., block_size: int = 1) -> None: ...
    def __reduce__(self) -> NoReturn: ...
    def insert(self, prompt: str | Tokens, worker: Hashable, namespace: Namespace = None) -> None:
        """Record that `worker`, any hashable, was sent `prompt`, a str or tokens."""
    def match(self, prompt: str | Tokens, namespace: Namespace = None) -> dict[Any, int]:
        """The matched length, in tokens or characters, for every worker with a match. Changes nothing."""
    def remove_worker(self, worker: Hashable) -> None:
        """Forget all that `worker` was sent. An unknown worker is no error."""
    def check(self) -> None:
        """Recompute every counter and invariant from the nodes, and raise `RadixError` on a mismatch."""
    @property
    def size(self) -> int:
        """The tokens and characters held, a shared prefix counted once."""
    @property
    def node_count(self) -> int:
        """The nodes in the tree."""
