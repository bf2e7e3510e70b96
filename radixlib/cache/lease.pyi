from types import TracebackType
from typing import Self, final

from radixlib._types import Outcome, Slots, Tokens

@final
class Lease:
    """The slots of one request, from `CacheManager.acquire` until it is released or its `with` block ends.

    The first `cached_len` tokens have their KV already. `branch_len` is where the match of KV alone ended: with
    recurrent state, a checkpoint there serves the next request that branches at the same place.
    """
    @property
    def cached_len(self) -> int: ...
    @property
    def branch_len(self) -> int: ...
    @property
    def slots(self) -> Slots:
        """A slot for each page that has room, the last partial one included. A copy."""
    @property
    def window_slots(self) -> Slots:
        """The window slots of the last pages of `slots`: the last committed window and all after it. A copy."""
    @property
    def state(self) -> int | None:
        """The request's own slot for its recurrent state, or None if the cache is not recurrent."""
    @property
    def source_state(self) -> int | None:
        """A cached state to copy into `state` before the next step, or None. It stays valid until the next commit."""
    @property
    def length(self) -> int:
        """The tokens whose ids are known: the prompt and all extensions."""
    @property
    def room(self) -> int:
        """The tokens that have a slot."""
    @property
    def committed(self) -> int:
        """The tokens that have their KV."""
    def commit(self, n: int, *, checkpoint: bool = False) -> Slots:
        """The first `n` tokens have their KV, so their whole pages become shareable.

        Returns the positions in `slots` that changed. That is none unless the manager has `stable_slots=False`: then
        a page that another request stored first takes that request's slot.

        `checkpoint=True` says that `state` stands exactly after token `n`, the end of a page. The cache keeps that
        slot as `source_state`, and the lease gets a new `state`.
        """
    def extend(self, tokens: Tokens) -> Slots:
        """Append tokens, using reserved room first. Returns only the new slots."""
    def reserve(self, n: int, headroom: int = 0) -> Slots:
        """Add room for `n` more tokens: the prompt's next chunk, or tokens not known yet. Returns the new slots.

        Raises `CapacityError` unless `headroom` tokens stay available afterwards.
        """
    def truncate(self, n: int) -> None:
        """Roll back to `n` tokens, and give up the room after them. What is committed cannot be rolled back.

        The pages stay in `slots`, and the lease grows into them again. With `stable_slots=False` they are freed.
        """
    def release(self, outcome: Outcome | None = None, *, answer_len: int | None = None, finished: bool = True) -> None:
        """Unlock the shared pages and free the rest, unless a session keeps them. A second release does nothing.

        The `adaptive` policy learns from how the turn ended. `outcome` is "tool_call", "end_of_turn" or
        "end_of_conversation". `answer_len`, in tokens, defaults to what `extend` added. Pass `finished=False` for a
        request that was preempted or aborted. The lease is released even if these raise an error.
        """
    def __enter__(self) -> Self: ...
    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None: ...
