from collections.abc import Iterable
from typing import NoReturn

from typing_extensions import disjoint_base

from radixlib._types import Namespace, Tokens
from radixlib.routing._fleet.choice import Gate
from radixlib.routing._fleet.fleet import Fleet
from radixlib.routing._fleet.route import Route
from radixlib.routing._fleet.worker import Worker

@disjoint_base
class Dispatcher:
    """The compiled half of `Router`."""
    def __init__(self, fleet: Fleet) -> None: ...
    def __reduce__(self) -> NoReturn: ...
    @property
    def _fleet(self) -> Fleet: ...
    def route(
        self,
        prompt: str | Tokens,
        model: str | None = None,
        namespace: Namespace = None,
        routing_key: str | None = None,
        exclude: Iterable[str | Worker] = (),
        worker: str | Worker | None = None,
        adapter: str | None = None,
        retry_of: Route | None = None,
        streamed: bool = True,
        session_id: str | None = None,
        max_local_prefill: float = 0,
    ) -> Route:
        """Choose who takes `prompt`, a str or tokens, and charge them until the returned `Route` ends.

        `routing_key` is for the policies that keep a key on one worker. `exclude` holds workers to pass over, and
        `worker` pins the route to one, whatever its health. `adapter` prefers the workers that have it loaded, and is
        the namespace unless one is given. `retry_of` is the ended route of this request's last attempt: the workers
        at fault so far are passed over. `streamed=False` says that no first token will be reported. `session_id`
        is the one that the request has of its own, if any: see `Route.session_id`. On split pools, a decode worker
        that holds most of the prompt and lacks at most `max_local_prefill` tokens takes the request alone; with
        `math.inf`, one always does. Raises `NoWorkerError` if a pool has no eligible worker.
        """
    def _explain(
        self, prompt: object, model: object, namespace: object, routing_key: object, exclude: object, adapter: object
    ) -> list[tuple[Worker, int, int, float]]: ...
    def _route_through(
        self,
        gate: Gate | None,
        prompt: object,
        model: object,
        namespace: object,
        routing_key: object,
        exclude: object,
        adapter: object,
        streamed: object,
        session_id: object,
        max_local_prefill: object,
    ) -> Route | None: ...
