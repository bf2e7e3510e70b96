"""The cache-aware rule of LightLLM's prefill master."""

from dataclasses import dataclass
from typing import ClassVar

from radixlib._core.arguments import check_int, check_number
from radixlib._types import Role
from radixlib.routing._fleet.pool import Selector
from radixlib.routing._selectors import affinity
from radixlib.routing.policies._indexed import IndexedPolicy
from radixlib.routing.policy import register_routing_policy


@register_routing_policy("load_balanced_cache_aware")
@dataclass(frozen=True, kw_only=True)
class LoadBalancedCacheAware(IndexedPolicy):
    """Idle workers first; among equals, the longest match above `cache_threshold`, else the fewest tokens in prefill.

    A busy worker loses its match if, with this prompt, it would have over `balance_rel_threshold` times the tokens of
    the lightest. After each window of hit counts from `first_token`, that threshold takes one step: up if the mean hit
    rate rose, down if it fell. Between workers that this leaves equal, the one that decodes fewer requests wins.
    """

    cache_threshold: float = 0.5
    balance_rel_threshold: float = 1.5
    min_balance_rel_threshold: float = 1.0
    max_balance_rel_threshold: float = 2.0
    balance_rel_threshold_step: float = 0.05
    cache_hit_rate_window_size: int = 1000

    _peer_options: ClassVar = {"sample_stride": None, "max_node_count": None}

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number(self.cache_threshold, "cache_threshold", 0, 1)
        check_number(self.balance_rel_threshold, "balance_rel_threshold", 1)
        lowest = check_number(self.min_balance_rel_threshold, "min_balance_rel_threshold", 1)
        check_number(self.max_balance_rel_threshold, "max_balance_rel_threshold", lowest)
        check_number(self.balance_rel_threshold_step, "balance_rel_threshold_step")
        check_int(self.cache_hit_rate_window_size, "cache_hit_rate_window_size", 1)

    def _selector(self, role: Role) -> Selector:
        return affinity.LoadBalancedCacheAware(self.block_size, self._max_size, self)
