from typing import Self, final

@final
class DecLockRefParams:
    def __new__(cls, swa_uuid_for_lock: int | None = None) -> Self: ...
    @property
    def swa_uuid_for_lock(self) -> int | None: ...

@final
class IncLockRefResult:
    @property
    def delta(self) -> int: ...
    @property
    def swa_uuid_for_lock(self) -> int | None: ...
    def to_dec_params(self) -> DecLockRefParams: ...

@final
class DecLockRefResult:
    @property
    def delta(self) -> int: ...
