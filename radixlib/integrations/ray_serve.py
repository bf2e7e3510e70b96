"""Any routing policy as a Ray Serve request router. Needs the `ray` extra."""

import threading
import uuid
import weakref
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from radixlib import NoWorkerError, Route, Router
from radixlib._core.arguments import check_int
from radixlib._extras import needs_extra
from radixlib.gateway._call_arguments import route_arguments_of_call

with needs_extra("ray"):
    from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

if TYPE_CHECKING:
    from radixlib.integrations.redis_sync import RedisSync

__all__ = ["RadixRequestRouter"]


@dataclass(eq=False)
class _Attempts:
    """A request that no replica has accepted yet."""

    request: "weakref.ref[PendingRequest]"
    wanted: dict[str, Any]  # of `Router.route`'s arguments, those that describe it
    route: Route | None = None
    refused: set[str] = field(default_factory=set)
    siblings: "weakref.WeakSet[_Attempts] | None" = None  # those with a route to the same replica, and the same id

    def join(self, siblings: "weakref.WeakSet[_Attempts] | None") -> None:
        if self.siblings is not None:
            self.siblings.discard(self)
        self.siblings = siblings
        if siblings is not None:
            siblings.add(self)

    def take_back(self) -> None:
        if self.route is not None:
            self.refused.add(self.route.worker.url)
            self.route.cancel()
            self.route = None
            self.join(None)


class RadixRequestRouter(RequestRouter):  # type: ignore[misc]
    """Give it to `RequestRouterConfig` as `request_router_class`; `request_router_kwargs` go to `initialize_state`.

    Each process that holds a handle has its own `router`, whose workers are the replicas, named by their unique ids.
    """

    def initialize_state(
        self, *, policy: Any = None, capacity: int | None = None, seed: int | None = None, sync: str | None = None
    ) -> None:
        """`policy` is a policy spec, and `capacity` each replica's KV cache in tokens.

        With `sync`, the URL of a Redis, the deployment's routers share their routes. That needs the `redis` extra.
        """
        self.router = Router(policy, seed=seed, replica=None if sync is None else uuid.uuid4().hex)
        self._capacity = None if capacity is None else check_int(capacity, "capacity", 1)
        self._replica_of: dict[str, RunningReplica] = {}
        # By the identity of a call's metadata: all the calls that one ingress request makes share its request ids.
        self._attempts: dict[int, _Attempts] = {}
        # Those that have a route, by replica and request id. An entry goes with its last attempt.
        self._routed = weakref.WeakValueDictionary[tuple[str, str], weakref.WeakSet[_Attempts]]()
        self._adapters: dict[str, frozenset[str]] = {}
        self.sync = None if sync is None else self._start_sync(sync)

    def prompt_of(self, pending_request: PendingRequest) -> str | list[int]:
        """The prompt in the call's first argument that has one: text, token ids, or a request body in any form.

        Override it for other arguments. A request with no prompt is routed by load.
        """
        prompt: str | list[int] = _route_arguments_of(pending_request)["prompt"]
        return prompt

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        """The policy's choice, charged at once so that a burst spreads. Serve asks again if that replica is full."""
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True
        try:
            route = self._route(pending_request)
        except NoWorkerError:
            return []
        except Exception as error:  # of a user's policy or `prompt_of`; Serve would leave the caller waiting
            if not pending_request.future.done():
                pending_request.future.set_exception(error)
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = False
        return [[self._replica_of[route.worker.url]]]

    def on_request_routed(self, pending_request: PendingRequest, replica_id: ReplicaID, result: Any) -> None:
        """A replica has accepted the request, so its route now lasts as long as its result."""
        attempts = self._attempts.pop(id(pending_request.metadata), None)
        if attempts is None or (route := attempts.route) is None:
            return
        if result is None:  # the caller only asked for a choice, and Serve will not hear of the request again
            route.release()
        else:
            result.add_done_callback(lambda _: route.release())

    def on_request_completed(self, replica_id: ReplicaID, internal_request_id: str) -> None:
        """Ends the route of a request that was sent, and ended or was cancelled before the replica had accepted it."""
        for attempts in list(self._routed.get((replica_id.unique_id, internal_request_id), ())):
            request, route = attempts.request(), attempts.route
            if request is None or route is None or not request.future.done():
                continue
            if self._attempts.get(id(request.metadata)) is attempts:  # or else it has been accepted
                del self._attempts[id(request.metadata)]
                route.release()

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        """Replicas have come or gone, or have loaded other adapters."""
        super().update_replicas(replicas)
        self._follow_replicas()

    def on_replica_actor_died(self, replica_id: ReplicaID) -> None:
        """A replica has died, and the controller has not said so yet."""
        super().on_replica_actor_died(replica_id)
        self._follow_replicas()

    def _follow_replicas(self) -> None:
        replicas = {replica_id.unique_id: replica for replica_id, replica in self.curr_replicas.items()}
        for name in self._replica_of.keys() - replicas.keys():
            self.router.remove_worker(name)
        for name in sorted(replicas.keys() - self._replica_of.keys()):
            self.router.add_worker(name, capacity=self._capacity)
        adapters = {name: frozenset(replica.multiplexed_model_ids) for name, replica in replicas.items()}
        for name, loaded in adapters.items():
            if loaded != self._adapters.get(name):  # an unchanged list says nothing of those that are still loading
                self.router.set_adapters(name, loaded)
        self._replica_of, self._adapters = replicas, adapters

    def _start_sync(self, url: str) -> "RedisSync":
        from radixlib.integrations.redis_sync import RedisSync

        deployment = getattr(self, "_deployment_id", None)  # private, so an upgrade may take it away
        key = "radixlib" if deployment is None else f"radixlib:{deployment.app_name}:{deployment.name}"
        sync = RedisSync(self.router, url, key=key)
        # Serve has no hook for a router's end. Closing waits for Redis, which the garbage collector must not.
        weakref.finalize(self, threading.Thread(target=sync.close, daemon=True).start).atexit = False
        return sync

    def _route(self, request: PendingRequest) -> Route:
        attempts = self._attempts_of(request)
        attempts.take_back()
        if attempts.refused:  # spare it a probe of each other replica that is known to be full
            available = {replica.replica_id.unique_id for replica in self.select_available_replicas()}
            attempts.refused |= self._replica_of.keys() - available
        try:
            key = request.metadata.session_id or None
            route = attempts.route = self.router.route(**attempts.wanted, routing_key=key, exclude=attempts.refused)
        except NoWorkerError:
            attempts.refused.clear()
            raise
        ids = route.worker.url, request.metadata.internal_request_id
        attempts.join(self._routed.setdefault(ids, weakref.WeakSet()))
        return route

    def _attempts_of(self, request: PendingRequest) -> _Attempts:
        key = id(request.metadata)
        if key not in self._attempts:
            wanted = _route_arguments_of(request)
            if getattr(self.prompt_of, "__func__", None) is not RadixRequestRouter.prompt_of:  # overridden
                wanted["prompt"] = self.prompt_of(request)
            wanted["streamed"] = False  # Serve tells a router of no token
            self._attempts[key] = _Attempts(weakref.ref(request), wanted)
            # Serve can send or drop a request without calling any hook. A route that is dropped releases itself.
            weakref.finalize(request, self._attempts.pop, key, None)
        return self._attempts[key]

    # The next two replace private methods of Serve's, since no public hook does their jobs.

    async def _choose_replica_for_request(self, pending_request: PendingRequest, **options: Any) -> RunningReplica:
        """Only here does a cancellation show that comes between the choice of a replica and the sending."""
        try:
            return await super()._choose_replica_for_request(pending_request, **options)
        except BaseException:
            if (attempts := self._attempts.pop(id(pending_request.metadata), None)) is not None:
                attempts.take_back()
            raise

    def _get_pending_request_matching_internal_request_id(self, request_metadata: Any = None) -> PendingRequest | None:
        """Who gets the replica just chosen. Serve's own lookup finds one call of each id, and the others would hang."""
        self._pending_requests_by_model_id.clear()  # Serve fills it, and leaves it to its multiplexing router to empty
        attempts = self._attempts.get(id(request_metadata))
        request = None if attempts is None else attempts.request()
        return None if request is None or request.future.done() else request


def _route_arguments_of(request: PendingRequest) -> dict[str, Any]:
    arguments = [*request.args, *request.kwargs.values()]
    return route_arguments_of_call(arguments, request.metadata.multiplexed_model_id or None)
