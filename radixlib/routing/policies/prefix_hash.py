"""A hash ring over the prompt's beginning, with bounded load."""

from dataclasses import dataclass

from radixlib._core.arguments import check_int, check_number
from radixlib._core.ids import MAX_PROMPT_LENGTH
from radixlib._types import Role
from radixlib.routing._fleet.pool import Selector
from radixlib.routing._selectors import keyed
from radixlib.routing.policy import RoutingPolicy, register_routing_policy


@register_routing_policy("prefix_hash")
@dataclass(frozen=True, kw_only=True)
class PrefixHash(RoutingPolicy):
    """The worker that the first `prefix_token_count` tokens hash to, unless it is overloaded; then the lightest.

    It is overloaded with more open routes than `load_factor` times the mean, this request included in the mean.
    """

    prefix_token_count: int = 256
    load_factor: float = 1.25

    def __post_init__(self) -> None:
        check_int(self.prefix_token_count, "prefix_token_count", 1, MAX_PROMPT_LENGTH)
        check_number(self.load_factor, "load_factor", 1)

    def _selector(self, role: Role) -> Selector:
        return keyed.PrefixHash(self.prefix_token_count, self.load_factor)
