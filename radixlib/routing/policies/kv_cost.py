"""The cost function of Dynamo's KV router."""

from dataclasses import dataclass
from typing import ClassVar

from radixlib._core.arguments import check_number
from radixlib._types import Role
from radixlib.routing._fleet.pool import Selector
from radixlib.routing._selectors import affinity
from radixlib.routing.policies._indexed import IndexedPolicy
from radixlib.routing.policy import register_routing_policy


@register_routing_policy("kv_cost")
@dataclass(frozen=True, kw_only=True)
class KvCost(IndexedPolicy):
    """The least `prefill_load_scale * prefill blocks + decode blocks + decode_active_request_weight * open routes`.

    Prefill blocks are the worker's pending work and this prompt, less `overlap_score_credit` for each matched block.
    `overlap_score_credit_decay` shrinks that credit on a worker with a longer queue. Decode blocks are the prompts of
    its open routes. A `router_temperature` above 0 samples a softmax of the costs.
    """

    block_size: int = 64
    overlap_score_credit: float = 1.0
    overlap_score_credit_decay: float = 0.0
    prefill_load_scale: float = 1.0
    decode_active_request_weight: float = 0.0
    router_temperature: float = 0.0

    _peer_options: ClassVar = {"overlap_score_weight": "prefill_load_scale", "router_ttl_secs": None}

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number(self.overlap_score_credit, "overlap_score_credit")
        check_number(self.overlap_score_credit_decay, "overlap_score_credit_decay")
        check_number(self.prefill_load_scale, "prefill_load_scale")
        check_number(self.decode_active_request_weight, "decode_active_request_weight")
        check_number(self.router_temperature, "router_temperature")

    def _selector(self, role: Role) -> Selector:
        return affinity.KvCost(0 if role == "decode" else self.block_size, self._max_size, self)
