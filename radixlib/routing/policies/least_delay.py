"""The default policy: the least expected delay."""

from dataclasses import dataclass

from radixlib._core.arguments import check_number
from radixlib._types import Role
from radixlib.routing._fleet.pool import Selector
from radixlib.routing._selectors import least_delay, load
from radixlib.routing.policies._indexed import IndexedPolicy
from radixlib.routing.policy import register_routing_policy


@register_routing_policy("least_delay")
@dataclass(frozen=True, kw_only=True)
class LeastDelay(IndexedPolicy):
    """The worker where this request adds the least delay, to itself and to others.

    That is the wait for its queue of prefills, plus the time for the prompt's uncached tokens, weighted by how many
    others they would hold up. Where one worker does both jobs, each open route adds `decode_weight` tokens to the wait,
    and more if its prompt is long. `prefill_rate`, in tokens a second, holds until `first_token` has shown each
    worker's speed. A decode pool is ranked by open routes alone.
    """

    block_size: int = 64
    prefill_rate: float = 10_000
    decode_weight: float = 32

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number(self.prefill_rate, "prefill_rate", 1)
        check_number(self.decode_weight, "decode_weight")

    def _selector(self, role: Role) -> Selector:
        if role == "decode":
            return load.FewestRoutes()
        decode_weight = self.decode_weight if role == "regular" else 0
        return least_delay.LeastDelay(self.block_size, self._max_size, self.prefill_rate, decode_weight)
