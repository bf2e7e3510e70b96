from collections.abc import Callable, Iterable
from typing import Self, final

from radixlib.routing._fleet.pool import Selector
from radixlib.routing._fleet.worker import Worker

@final
class Callback(Selector):
    def __new__(
        cls,
        policy: object,
        built_in: Selector | None,
        block_size: int,
        sets_block_size: bool,
        make_request: Callable[..., object],
    ) -> Self: ...
    def serves(self, policy: object) -> bool: ...
    def built_in_choice(self, workers: Iterable[Worker], view: object) -> Worker: ...
