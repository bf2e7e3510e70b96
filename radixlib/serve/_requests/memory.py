"""Bounds the bytes of bodies and answers that all open requests hold together."""

from radixlib import FairShare
from radixlib.serve._messages import HttpError


class Holding:
    """One request's part of the `budget` that all tenants share."""

    def __init__(self, budget: FairShare, tenant: str) -> None:
        self._budget, self._tenant, self.size = budget, tenant, 0

    def resize(self, size: int) -> None:
        if size != self.size:
            self._budget.add(self._tenant, size - self.size)
            self.size = size

    def check(self, more: int = 0) -> None:
        """Raises `HttpError` if there is no room for so many more."""
        if not self._budget.has_room(self._tenant, more):
            raise HttpError(429, f"open requests hold the limit of {self._budget.limit:,} bytes")

    def grow(self, more: int) -> None:
        self.check(more)
        self.resize(self.size + more)
