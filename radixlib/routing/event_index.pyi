from collections.abc import Hashable, Iterable
from typing import Any, Self, final

from radixlib._types import Namespace, Tokens
from radixlib.events import KVEvent, Tier

@final
class EventIndex:
    """What each worker holds in each tier, by its own KV events. A data-parallel rank is a worker of its own.

    One removal removes a block however often it was stored, except where events decoded from vLLM show a second copy,
    since vLLM removes each copy on its own. `count_copies=True` counts every store as a copy, and False none.
    """
    def __new__(cls, *, count_copies: bool | None = None) -> Self: ...
    def apply(self, worker: Hashable, events: Iterable[KVEvent]) -> None:
        """Take in a worker's events, in order. `worker` is any hashable.

        Repeats, removals of unknown blocks, blocks with an unknown parent and blocks that contradict what is known are
        counted in `stats()`, and change nothing else.
        """
    def match(
        self, tokens: Tokens, namespace: Namespace = None, *, tier: Tier | tuple[Tier, ...] = "gpu"
    ) -> dict[Any, int]:
        """`{worker: tokens held}` for each worker that holds the first block of `tokens`, in whole blocks.

        `tier` is "gpu", "cpu", "disk" or "external", or a tuple of them: then each block may be in any of those.
        """
    def remove_worker(self, worker: Hashable) -> None:
        """Forget a worker and all that it holds. An unknown worker is no error."""
    def stats(self) -> dict[str, int]:
        """A dict of counts.

        Now: `workers`, `blocks` and tree `nodes`. In blocks since the start: `stored`, `removed`, `repeats`,
        `unknown_removals`, `orphans`, `refused`, and `other_groups` (of a hybrid model's layers that are not followed).
        """
    def check(self) -> None:
        """Recompute every counter and link, and raise RadixError on a mismatch. It is slow, and meant for tests."""
