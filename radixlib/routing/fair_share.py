"""A limit that tenants share."""

import math
import threading
from collections.abc import Hashable

from radixlib._core.arguments import check_int

# Nothing that has begun is cut off for another tenant's sake. So room for that tenant is lent beyond the limit.
_MOST = 1.5


class FairShare:
    """Shares `limit` places, or bytes, among tenants. One tenant may take them all while no other wants any.

    At the limit, a tenant that holds less than an equal share still gets room, up to one and a half times the limit in
    all. The others get none until the total is under the limit again. So a single tenant never passes the limit.
    """

    def __init__(self, limit: int) -> None:
        self._limit = check_int(limit, "limit", 1)
        self._used = 0
        self._held: dict[Hashable, int] = {}
        self._lock = threading.Lock()

    def __repr__(self) -> str:
        return f"<FairShare: {self._used:,} of {self._limit:,} held by {len(self._held):,} tenant(s)>"

    @property
    def limit(self) -> int:
        """As it was given."""
        return self._limit

    @property
    def used(self) -> int:
        """What all tenants hold together."""
        return self._used

    def has_room(self, tenant: Hashable, amount: int = 1) -> bool:
        """Whether the tenant may take so much more now."""
        if (total := self._used + amount) <= self._limit:
            return True
        held = self._held.get(tenant, 0)
        share = max(self._limit // (len(self._held) + (not held)), 1)
        return held + amount <= share and total <= math.ceil(_MOST * self._limit)

    def add(self, tenant: Hashable, amount: int = 1) -> None:
        """Count so much more as the tenant's, with room or without. A negative `amount` gives some back."""
        with self._lock:
            if (held := self._held.get(tenant, 0) + check_int(amount, "amount", -(2**63))) < 0:
                raise ValueError(f"the tenant holds {held - amount:,}, and cannot give back {-amount:,}")
            self._used += amount
            self._held[tenant] = held
            if not held:
                del self._held[tenant]
