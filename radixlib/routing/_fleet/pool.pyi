from collections.abc import Callable
from typing import Self, final

from typing_extensions import disjoint_base

from radixlib.routing._fleet.route import Route
from radixlib.routing._fleet.worker import Worker

@final
class Request: ...

@disjoint_base
class Selector: ...

@final
class Binding:
    def __new__(
        cls,
        template: object,
        selector: Selector,
        on_worker_added: Callable[[Worker], None],
        on_worker_removed: Callable[[Worker], None],
        on_first_token: Callable[[Route], None] | None,
        on_route_ended: Callable[[Route], None] | None,
    ) -> Self: ...
    @property
    def template(self) -> object: ...

@final
class Pool:
    def _speed_of(self, worker: Worker) -> float: ...
    def _wait_of(self, worker: Worker) -> float: ...
