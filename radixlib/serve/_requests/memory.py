"""Bounds the bytes of bodies and answers that all open requests hold together."""

from radixlib.serve._messages import HttpError


class Budget:
    def __init__(self, limit: int) -> None:
        self.limit, self.used = limit, 0


class Holding:
    """One request's part of a budget."""

    def __init__(self, budget: Budget) -> None:
        self._budget, self.size = budget, 0

    def resize(self, size: int) -> None:
        self._budget.used += size - self.size
        self.size = size

    def check(self, more: int = 0) -> None:
        """Raises `HttpError` if there is no room for so many more."""
        if self._budget.used + more > self._budget.limit:
            raise HttpError(429, f"open requests hold the limit of {self._budget.limit:,} bytes")

    def grow(self, more: int) -> None:
        self.check(more)
        self.resize(self.size + more)
