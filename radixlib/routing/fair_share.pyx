"""A limit that tenants share."""

import threading
from math import ceil

cimport cython
from libc.stdint cimport INT64_MIN

from radixlib._core.arguments import check_int

# Nothing that has begun is cut off for another tenant's sake. So room for that tenant is lent beyond the limit.
cdef double MOST = 1.5


@cython.final
cdef class FairShare:
    """Shares `limit` places, or bytes, among tenants. One tenant may take them all while no other wants any.

    At the limit, a tenant that holds less than an equal share still gets room, up to one and a half times the limit in
    all. The others get none until the total is under the limit again. So a single tenant never passes the limit.
    """

    cdef object _limit
    cdef object _used
    cdef dict _held  # by tenant
    cdef object _lock  # a critical section would let other threads in while a tenant is hashed

    def __cinit__(self, limit):
        self._limit, self._used, self._held = check_int(limit, "limit", 1), 0, {}
        self._lock = threading.Lock()

    def __repr__(self):
        return f"<FairShare: {self._used:,} of {self._limit:,} held by {len(self._held):,} tenant(s)>"

    @property
    def limit(self):
        """As it was given."""
        return self._limit

    @property
    def used(self):
        """What all tenants hold together."""
        return self._used

    def has_room(self, tenant, amount=1):
        """Whether the tenant may take so much more now."""
        total = self._used + amount
        if total <= self._limit:
            return True
        held = self._held.get(tenant, 0)
        share = max(self._limit // (len(self._held) + (not held)), 1)
        return held + amount <= share and total <= ceil(MOST * self._limit)

    def add(self, tenant, amount=1):
        """Count so much more as the tenant's, with room or without. A negative `amount` gives some back."""
        amount = check_int(amount, "amount", INT64_MIN)
        with self._lock:
            held = self._held.get(tenant, 0) + amount
            if held < 0:
                raise ValueError(f"the tenant holds {held - amount:,}, and cannot give back {-amount:,}")
            self._used += amount
            self._held[tenant] = held
            if not held:
                del self._held[tenant]
