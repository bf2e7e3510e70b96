from collections.abc import Callable
from typing import Self, final

from radixlib.routing._fleet.choice import Gate
from radixlib.routing._fleet.fleet import Fleet
from radixlib.routing._fleet.worker import Worker

@final
class Scales(Gate):
    @property
    def work(self) -> float: ...

@final
class Turnstile(Gate):
    keep_for: float
    is_behind: bool
    has_waited: bool
    backlog: Callable[[Worker], float]
    @property
    def lacks_room(self) -> bool: ...
    @property
    def awaits(self) -> Worker | None: ...

@final
class Readiness:
    def __new__(cls, fleet: Fleet) -> Self: ...
    @property
    def next_at(self) -> float: ...
    def has_news(self) -> bool: ...
    def look(self) -> set[Worker]: ...
    def is_ready(self, worker: Worker) -> bool: ...
