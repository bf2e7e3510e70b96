from typing import Self, final

@final
class DecLockRefParams:
    """Names the lock to release. One that is built by hand stands for any lock with that `swa_uuid_for_lock`."""
    def __new__(cls, swa_uuid_for_lock: int | None = None) -> Self: ...
    @property
    def swa_uuid_for_lock(self) -> int | None: ...

@final
class IncLockRefResult:
    """A lock. `delta` is the change in `evictable_size`.

    `swa_uuid_for_lock` is the depth, in tokens, at which the window KV that it holds begins. It is None without a
    window, and for a prefix shorter than one.
    """
    @property
    def delta(self) -> int: ...
    @property
    def swa_uuid_for_lock(self) -> int | None: ...
    def to_dec_params(self) -> DecLockRefParams:
        """What `dec_lock_ref` needs to release this very lock. However often it is asked for, it works once."""

@final
class DecLockRefResult:
    """A release. `delta` is the change in `evictable_size`."""
    @property
    def delta(self) -> int: ...
