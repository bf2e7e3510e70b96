from typing import final

@final
class DecLockRefParams:
    def __init__(self, swa_uuid_for_lock: int | None = None) -> None: ...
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
