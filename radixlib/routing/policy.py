"""What a routing policy is, and how policies are found by name."""

import copy
import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self, TypeAlias

from radixlib._core.arguments import check_int
from radixlib._core.ids import MAX_PROMPT_LENGTH
from radixlib._specs import PolicyCatalog, PolicyClass, fold_name
from radixlib._types import Namespace, Role, Tokens
from radixlib.errors import ConfigError
from radixlib.routing._fleet.pool import Binding, Selector
from radixlib.routing._fleet.route import Route
from radixlib.routing._fleet.worker import Worker
from radixlib.routing._selectors.callback import Callback

ENTRY_POINT_GROUP = "radixlib.routing_policies"


@dataclass(frozen=True, slots=True, eq=False)
class RoutingRequest:
    """What `RoutingPolicy.select` knows about a request. `num_tokens` is an estimate where `prompt` is text."""

    prompt: str | Tokens = field(repr=False)
    num_tokens: int
    namespace: Namespace
    routing_key: str | None
    _matches: Mapping[Worker, int] = field(repr=False)
    adapter: str | None = None
    _callback: Callback | None = field(default=None, repr=False)

    def matched(self, worker: Worker) -> int:
        """How many leading tokens of the prompt `worker` is expected to have cached."""
        return self._matches.get(worker, 0)


class RoutingPolicy:
    """The base of all routing policies. Your own defines `select`, and any of the hooks.

    An instance is a template: each pool works with its own `clone()`. The router calls one method at a time, under
    its mutex, so a policy needs no lock and must not call the router.
    """

    name: ClassVar[str] = "RoutingPolicy"
    """The name that it was registered under, or else the name of its class."""

    index_block_size: ClassVar[int | None] = 1
    """The block size of the index behind `request.matched`. None saves keeping one, and every match is then 0."""

    # A peer's options that go by another name here or, with None, have nothing to set.
    _peer_options: ClassVar[Mapping[str, str | None]] = {}

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "name" not in vars(cls):
            cls.name = cls.__name__

    def select(self, workers: Sequence[Worker], request: RoutingRequest) -> Worker:
        """Return one of `workers`, which are the eligible ones and never empty.

        In a subclass of a built-in policy, `super().select(some_workers, request)` is that policy's choice among them.
        """
        if request._callback is None or not request._callback.serves(self):
            raise NotImplementedError(f"{self.name} has no select() that Python can call, other than through super()")
        return request._callback.built_in_choice(workers, request)

    def clone(self) -> Self:
        """A policy with the same options and state of its own. By default, a deep copy."""
        try:
            return copy.deepcopy(self)
        except TypeError as error:  # such as for a lock or a socket
            raise TypeError(f"routing policy {self.name} cannot be copied, so define its clone(): {error}") from error

    def on_worker_added(self, worker: Worker) -> None:
        """`worker` joins the pool. Raising here refuses it."""

    def on_worker_removed(self, worker: Worker) -> None:
        """`worker` has left the pool. An error here is logged, not raised."""

    def on_first_token(self, route: Route) -> None:
        """A route on one of the pool's workers has had its first token. An error here is logged, not raised."""

    def on_route_ended(self, route: Route) -> None:
        """A route on one of the pool's workers has ended. An error here is logged, not raised."""

    def _selector(self, role: Role) -> Selector:
        raise TypeError(f"routing policy {self.name} must define select(self, workers, request)")

    def _overrides(self, method: str) -> bool:
        return getattr(getattr(self, method), "__func__", None) is not getattr(RoutingPolicy, method)

    def _listens_to(self, hook: str) -> bool:
        return self._overrides(hook)

    def _compile(self, role: Role) -> Selector:
        if not self._overrides("select"):
            return self._selector(role)
        size = self.index_block_size
        block_size = 0 if size is None else check_int(size, "index_block_size", 1, MAX_PROMPT_LENGTH)
        built_in = self._selector(role) if self._overrides("_selector") else None
        sets_block_size = any("index_block_size" in vars(cls) for cls in type(self).__mro__ if cls is not RoutingPolicy)
        return Callback(self, built_in, block_size, sets_block_size, RoutingRequest)

    def _start(self, role: Role) -> Binding:
        """What a new pool needs of this template."""
        policy = self.clone()
        if not isinstance(policy, RoutingPolicy):
            raise TypeError(f"{self.name}.clone() must return a RoutingPolicy, not {policy!r}")
        return Binding(
            self,
            policy._compile(role),
            policy.on_worker_added,
            policy.on_worker_removed,
            policy.on_first_token if policy._listens_to("on_first_token") else None,
            policy.on_route_ended if policy._listens_to("on_route_ended") else None,
        )


RoutingPolicySpec: TypeAlias = str | Mapping[str, Any] | RoutingPolicy

CATALOG = PolicyCatalog("routing policy", RoutingPolicy)


def register_routing_policy(name: str) -> Callable[[PolicyClass], PolicyClass]:
    """A class decorator that makes a `RoutingPolicy` subclass known under `name`, in specs and configuration files."""
    register = CATALOG.register(name)

    def decorate(cls: PolicyClass) -> PolicyClass:
        register(cls)
        if vars(cls).get("name") == cls.__name__:
            cls.name = name  # type: ignore[attr-defined]
        return cls

    return decorate


def find_policy(name: str) -> type[RoutingPolicy]:
    """A name that is not registered is looked for among the installed entry points."""
    if name not in CATALOG:
        _load_plug_in(name)
    return CATALOG.find(name)


def build_policy(spec: object) -> RoutingPolicy:
    name = spec.get("name") if isinstance(spec, Mapping) else spec
    if isinstance(name, str):
        cls = find_policy(name)
        if isinstance(spec, Mapping):
            spec = _in_our_terms(cls, spec)
    policy = CATALOG.build(spec)
    if not policy._overrides("select") and not policy._overrides("_selector"):
        policy._selector("regular")  # raises now what would otherwise wait for the first worker
    return policy


def _in_our_terms(cls: type[RoutingPolicy], spec: Mapping[str, Any]) -> dict[str, Any]:
    ours = dict(spec)
    for option, counterpart in cls._peer_options.items():
        # A subclass may have an option of that name itself.
        if option not in spec or option in inspect.signature(cls).parameters:
            continue
        if counterpart in spec:
            raise ConfigError(f"{cls.name} option {option!r} is another name for {counterpart!r}; give only one")
        value = ours.pop(option)
        if counterpart is None:
            warnings.warn(f"ignored {cls.name} option {option!r}, which has no counterpart in radixlib", stacklevel=1)
        else:
            ours[counterpart] = value
    return ours


def _load_plug_in(name: str) -> None:
    from importlib.metadata import entry_points  # slow to import, and seldom needed

    for entry in entry_points(group=ENTRY_POINT_GROUP):
        if fold_name(entry.name) == fold_name(name):
            try:
                register_routing_policy(entry.name)(entry.load())
            except Exception as error:
                raise ConfigError(f"routing policy {name!r} cannot be loaded from {entry.value}: {error}") from error
            return
