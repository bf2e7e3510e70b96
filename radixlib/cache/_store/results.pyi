from typing import final

from radixlib._types import Slots
from radixlib.cache._store.node import Node

@final
class MatchResult:
    """The longest usable prefix: `length` tokens in `slots`, ending at `node`.

    `state` is the recurrent state at that end, or None. `branch_len` is where the match of KV alone ended.
    `host_length` further tokens, up to `host_node`, become usable once they are loaded back.
    """
    @property
    def length(self) -> int: ...
    @property
    def slots(self) -> Slots: ...
    @property
    def node(self) -> Node: ...
    @property
    def window_slots(self) -> Slots:
        """The window KV of the match's last window, one slot a page."""
    @property
    def state(self) -> int | None: ...
    @property
    def branch_len(self) -> int: ...
    @property
    def host_length(self) -> int: ...
    @property
    def host_node(self) -> Node: ...

@final
class InsertResult:
    """`prefix_len` of the given tokens were cached already, and all their whole pages now end at `node`.

    `duplicate_state` is the given state if the cache had another, and is then the caller's to free.
    """
    @property
    def prefix_len(self) -> int: ...
    @property
    def slots(self) -> Slots:
        """The cache's slots for the first `prefix_len` tokens: the ones to read from now on."""
    @property
    def duplicates(self) -> Slots:
        """The given slots that the cache did not take because it had others. The caller frees them."""
    @property
    def node(self) -> Node: ...
    @property
    def window_slots(self) -> Slots:
        """The cache's window slots for the whole pages that `window_slots` were given for."""
    @property
    def window_duplicates(self) -> Slots:
        """The given window slots that the cache did not take. The caller frees them."""
    @property
    def duplicate_state(self) -> int | None: ...

@final
class EvictResult:
    """Everything that a call gave back: `num_tokens` of KV, `window_tokens` of window KV, and states."""
    @property
    def num_tokens(self) -> int: ...
    @property
    def slots(self) -> Slots:
        """The freed device slots."""
    @property
    def window_tokens(self) -> int: ...
    @property
    def window_slots(self) -> Slots:
        """The freed window slots."""
    @property
    def states(self) -> Slots:
        """The freed state slots."""
