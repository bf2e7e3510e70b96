from collections.abc import Mapping
from typing import Any, Literal, NoReturn, final

from radixlib._types import Role

ROLES: tuple[Role, ...]

@final
class Worker:
    """A live, read-only view of one worker. `Router.add_worker` makes it.

    `url`, `model`, `bootstrap_port` and `metadata` are as they were given. A `url` of the form `base@3` is one
    data-parallel rank: requests go to `base_url`, with `rank`. Otherwise `base_url` is `url` and `rank` is None.
    """
    def __reduce__(self) -> NoReturn: ...
    @property
    def url(self) -> str: ...
    @property
    def base_url(self) -> str: ...
    @property
    def rank(self) -> int | None: ...
    @property
    def role(self) -> Role:
        """ "regular", "prefill" or "decode"."""
    @property
    def model(self) -> str | None: ...
    @property
    def capacity(self) -> int | None:
        """The size of its KV cache in tokens, or None."""
    @property
    def bootstrap_port(self) -> int | None: ...
    @property
    def metadata(self) -> Mapping[str, Any]: ...
    @property
    def healthy(self) -> bool:
        """What `Router.set_healthy` last said; True at first."""
    @property
    def load(self) -> int:
        """Its open routes."""
    @property
    def pending_tokens(self) -> int:
        """The uncached prompt tokens of its routes that have had no first token yet."""
    @property
    def kv_usage(self) -> float | None:
        """The reported share of its KV cache that is in use, or None without a fresh report."""
    @property
    def max_load(self) -> int | None:
        """The number of open routes at which it gets no more, or None."""
    @property
    def adapters(self) -> frozenset[str]:
        """What `Router.set_adapters` last said, as a frozenset."""
    @property
    def speed(self) -> float | None:
        """The prompt tokens that it computes in a second, as learnt from first tokens. None once it is removed."""
    @property
    def expected_wait(self) -> float | None:
        """The seconds until it should be through the prefills that it has now. None once it is removed."""
    @property
    def state(
        self,
    ) -> Literal[
        "ready", "unhealthy", "circuit_open", "circuit_half_open", "full", "busy", "unresponsive", "draining", "removed"
    ]:
        """ "ready", or why it is not.

        That is "unhealthy", "circuit_open", "circuit_half_open", "full" (at `max_load`), "busy" (it has just refused a
        request), "unresponsive" (its routes keep ending with no answer), "draining" or "removed".
        """

def check_name(value: object, name: str, optional: bool = False) -> Any: ...
