from typing import Self, final

from radixlib.routing._fleet.pool import Selector

@final
class Callback(Selector):
    def __new__(cls, block_size: int, select: object, make_request: object) -> Self: ...
