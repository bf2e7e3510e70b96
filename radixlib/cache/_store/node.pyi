from typing import final

from radixlib._types import Slots

@final
class Node:
    """A read-only handle on the end of a cached prefix.

    It survives splits. Once that end is evicted or the cache is reset, any use raises `StaleNodeError`.
    """
    @property
    def depth(self) -> int:
        """Tokens from the root to this end."""
    @property
    def hit_count(self) -> int:
        """The number of requests that used this node."""
    @property
    def locked(self) -> bool:
        """Whether a lock, lease or transfer covers this node."""
    @property
    def priority(self) -> int:
        """The highest priority that an insert through this node had."""
    @property
    def last_access(self) -> int:
        """The logical time of the last match or insert that used this node."""
    @property
    def created(self) -> int:
        """The logical time of the insert that stored this node."""
    @property
    def slots(self) -> Slots:
        """The device slots from the root to this end, one a page, as far as they are on the device. A copy."""
    @property
    def path(self) -> tuple[Node, ...]:
        """The nodes from below the root down to this one. A later split adds nodes to it."""
