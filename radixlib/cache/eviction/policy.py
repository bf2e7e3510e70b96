"""The base class of eviction policies, and their names."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from radixlib._specs import PolicyCatalog, PolicyClass
from radixlib.cache._store.node import Node
from radixlib.cache._store.store import Order
from radixlib.cache.eviction._orders.scored import ScoredOrder


class EvictionPolicy:
    """Subclass this and define `priority` to decide what a cache evicts."""

    def priority(self, node: Node) -> float | tuple[float, ...]:
        """A number or a tuple of numbers. The unlocked leaf with the smallest goes first; on a tie, the older access.

        It must depend on the node alone: the cache asks again only after the node has changed, at the start of the
        next call that evicts. It must not call the cache.
        """
        raise NotImplementedError

    def _new_order(self) -> Order:
        if type(self).priority is EvictionPolicy.priority:
            raise TypeError(f"{type(self).__name__} must define priority(self, node)")
        return ScoredOrder(self)


EvictionSpec: TypeAlias = str | Mapping[str, Any] | EvictionPolicy

_CATALOG = PolicyCatalog("eviction policy", EvictionPolicy)


def register_eviction_policy(name: str) -> Callable[[PolicyClass], PolicyClass]:
    """A class decorator that lets policy specs refer to an `EvictionPolicy` subclass as `name`."""
    return _CATALOG.register(name)


def order_for(spec: EvictionSpec) -> Order:
    return _CATALOG.build(spec)._new_order()
