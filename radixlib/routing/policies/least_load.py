"""The shortest queue, as SGLang's gateway reckons it."""

from dataclasses import dataclass

from radixlib._core.arguments import check_number
from radixlib._types import Role
from radixlib.routing._fleet.pool import Selector
from radixlib.routing._selectors import load
from radixlib.routing.policy import RoutingPolicy, register_routing_policy


@register_routing_policy("least_load")
@dataclass(frozen=True, kw_only=True)
class LeastLoad(RoutingPolicy):
    """The least `queued tokens / default_throughput + kv_pressure_weight * usage / (1 - usage)`.

    A worker with no fresh report of tokens is taken to have `mean_prefill_tokens` queued for each open route.
    """

    kv_pressure_weight: float = 0.15
    default_throughput: float = 2000
    mean_prefill_tokens: float = 1024

    def __post_init__(self) -> None:
        check_number(self.kv_pressure_weight, "kv_pressure_weight")
        check_number(self.default_throughput, "default_throughput", 0.001)
        check_number(self.mean_prefill_tokens, "mean_prefill_tokens", 1)

    def _selector(self, role: Role) -> Selector:
        return load.LeastLoad(self.kv_pressure_weight, self.default_throughput, self.mean_prefill_tokens)
