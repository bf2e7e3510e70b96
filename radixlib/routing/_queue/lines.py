"""Requests that wait for the same thing, in their order: the tenant that has had least, and then the least work."""

import math
from collections.abc import Callable, Hashable
from typing import Any, Generic, NamedTuple, TypeVar

from sortedcontainers import SortedDict

_Ticket = TypeVar("_Ticket")

USAGE_MEMORY = 10  # seconds
REQUEST_COST = 0.001  # seconds; even a cached prompt uses a place
MAX_TENANTS = 10_000


class Rank(NamedTuple):
    aged_work: float
    number: int
    work: float
    tenant: Hashable


class Usage:
    """The seconds of prefill that each tenant has lately been sent."""

    def __init__(self) -> None:
        # As logarithms that grow with the time, so that older ones fade without being touched.
        self._levels: dict[Hashable, float] = {}

    def charge(self, rank: Rank, now: float) -> None:
        before = math.exp(self._levels.pop(rank.tenant, -math.inf) - now / USAGE_MEMORY)
        self._levels[rank.tenant] = math.log(before + rank.work + REQUEST_COST) + now / USAGE_MEMORY
        if len(self._levels) > MAX_TENANTS:
            del self._levels[next(iter(self._levels))]

    def order_of(self, rank: Rank) -> tuple[float, Rank]:
        return self._levels.get(rank.tenant, -math.inf), rank


class Line(Generic[_Ticket]):
    """It is in `lines`, under `key`, for as long as any request is in it."""

    def __init__(self, lines: "dict[Any, Line[_Ticket]]", key: Any) -> None:
        self.lines, self.key = lines, key
        self.work: dict[Hashable, float] = {}  # by tenant, in seconds
        self._tickets: dict[Hashable, SortedDict[Rank, _Ticket]] = {}  # by tenant

    def tickets(self) -> list[_Ticket]:
        return [ticket for own in self._tickets.values() for ticket in own.values()]

    def add(self, rank: Rank, ticket: _Ticket) -> None:
        if rank.tenant not in self._tickets:
            self._tickets[rank.tenant], self.work[rank.tenant] = SortedDict(), 0
        self._tickets[rank.tenant][rank] = ticket
        self.work[rank.tenant] += rank.work + REQUEST_COST
        self.lines[self.key] = self

    def remove(self, rank: Rank) -> None:
        del self._tickets[rank.tenant][rank]
        self.work[rank.tenant] -= rank.work + REQUEST_COST
        if not self._tickets[rank.tenant]:
            del self._tickets[rank.tenant], self.work[rank.tenant]
        if not self._tickets:
            del self.lines[self.key]

    def first(
        self, usage: Usage, may_go: Callable[[Hashable], bool] | None = None
    ) -> tuple[tuple[float, Rank], _Ticket] | None:
        """The first request of the tenants that `may_go`, after its place in the order."""
        heads = [own.peekitem(0) for tenant, own in self._tickets.items() if may_go is None or may_go(tenant)]
        return min(((usage.order_of(rank), ticket) for rank, ticket in heads), default=None)
