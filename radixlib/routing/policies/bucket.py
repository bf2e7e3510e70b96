"""Ranges of prompt length, as in SGLang's gateway."""

from dataclasses import dataclass

from radixlib._core.arguments import check_number
from radixlib._types import Role
from radixlib.routing._fleet.pool import Selector
from radixlib.routing._selectors import bucket
from radixlib.routing.policy import RoutingPolicy, register_routing_policy


@register_routing_policy("bucket")
@dataclass(frozen=True, kw_only=True)
class Bucket(RoutingPolicy):
    """Each worker takes one range of prompt lengths, so that short prompts do not wait behind long ones.

    Every `bucket_adjust_interval_secs` the ranges are cut again, to share the latest interval's tokens equally. While
    the tokens sent to two workers within one interval differ by both thresholds, the lightest worker is chosen.
    """

    balance_abs_threshold: float = 64
    balance_rel_threshold: float = 1.5
    bucket_adjust_interval_secs: float = 5

    def __post_init__(self) -> None:
        check_number(self.balance_abs_threshold, "balance_abs_threshold")
        check_number(self.balance_rel_threshold, "balance_rel_threshold", 1)
        check_number(self.bucket_adjust_interval_secs, "bucket_adjust_interval_secs", 0.001)

    def _selector(self, role: Role) -> Selector:
        return bucket.Buckets(self.balance_abs_threshold, self.balance_rel_threshold, self.bucket_adjust_interval_secs)
