"""The cache-aware rule of SGLang's gateway."""

from dataclasses import dataclass
from typing import ClassVar

from radixlib._core.arguments import check_number
from radixlib._types import Role
from radixlib.routing._fleet.pool import Selector
from radixlib.routing._selectors import affinity
from radixlib.routing.policies._indexed import IndexedPolicy
from radixlib.routing.policy import register_routing_policy


@register_routing_policy("cache_aware")
@dataclass(frozen=True, kw_only=True)
class CacheAware(IndexedPolicy):
    """The longest match above `cache_threshold` of the prompt, else the fewest open routes, among workers not hot.

    A worker is hot when its open routes exceed the lightest worker's by both balance thresholds, when its KV usage
    exceeds the lowest by `balance_token_usage_threshold`, or when that is above `overload_token_usage_threshold`.
    While a worker with too many routes holds a prefix that many prompts share, only what follows that prefix is judged.
    """

    cache_threshold: float = 0.3
    balance_abs_threshold: float = 64
    balance_rel_threshold: float = 1.5
    balance_token_usage_threshold: float = 1.0
    overload_token_usage_threshold: float = 1.0

    _peer_options: ClassVar = {"eviction_interval_secs": None}

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number(self.cache_threshold, "cache_threshold", 0, 1)
        check_number(self.balance_abs_threshold, "balance_abs_threshold")
        check_number(self.balance_rel_threshold, "balance_rel_threshold", 1)
        check_number(self.balance_token_usage_threshold, "balance_token_usage_threshold")
        check_number(self.overload_token_usage_threshold, "overload_token_usage_threshold")

    def _selector(self, role: Role) -> Selector:
        return affinity.CacheAware(self.block_size, self._max_size, self)
