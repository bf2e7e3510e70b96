from collections.abc import Hashable
from typing import Self, final

@final
class FairShare:
    """Shares `limit` places, or bytes, among tenants. One tenant may take them all while no other wants any.

    At the limit, a tenant that holds less than an equal share still gets room, up to one and a half times the limit in
    all. The others get none until the total is under the limit again. So a single tenant never passes the limit.
    """
    def __new__(cls, limit: int) -> Self: ...
    @property
    def limit(self) -> int:
        """As it was given."""
    @property
    def used(self) -> int:
        """What all tenants hold together."""
    def has_room(self, tenant: Hashable, amount: int = 1) -> bool:
        """Whether the tenant may take so much more now."""
    def add(self, tenant: Hashable, amount: int = 1) -> None:
        """Count so much more as the tenant's, with room or without. A negative `amount` gives some back."""
