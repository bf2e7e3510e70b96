"""Which policy serves which model and role."""

import threading
from collections import Counter
from typing import NoReturn, Self

from radixlib._types import Role
from radixlib.routing._fleet.fleet import PolicySource
from radixlib.routing._fleet.pool import Binding
from radixlib.routing._fleet.worker import ROLES, check_name
from radixlib.routing.config import ConfigSource, read_config
from radixlib.routing.policies.power_of_two import PowerOfTwo
from radixlib.routing.policy import RoutingPolicy, RoutingPolicySpec, build_policy

DEFAULT_POLICY = "least_delay"


class PolicyRegistry(PolicySource):
    """The policy templates of a router: a default, one for each role of split pools, and any for single models.

    Reading takes no lock, and any policy can be replaced while requests are routed.
    """

    def __init__(
        self,
        default: RoutingPolicySpec | None = None,
        *,
        prefill: RoutingPolicySpec | None = None,
        decode: RoutingPolicySpec | None = None,
    ) -> None:
        self._lock = threading.RLock()
        # By model (None for all) and role ("regular" for all). Writers replace the whole dict.
        self._policies: dict[tuple[str | None, Role], RoutingPolicy] = {}
        self._hinted: set[str] = set()
        self._worker_counts: Counter[str | None] = Counter()
        self.set_policy(default)
        self.set_prefill_policy(prefill)
        self.set_decode_policy(decode)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a PolicyRegistry cannot be copied or pickled")

    @classmethod
    def from_config(cls, source: ConfigSource) -> Self:
        """The policies of a router's configuration: a TOML or JSON file, or a mapping."""
        registry = cls()
        for (model, role), policy in read_config(source).policies.items():
            registry._set(model, role, policy)
        return registry

    @property
    def default_policy(self) -> RoutingPolicy:
        """The policy of every pool that has none of its own."""
        return self._default

    @property
    def prefill_policy(self) -> RoutingPolicy:
        """The policy of prefill pools; the default policy unless one was set."""
        return self._prefill

    @property
    def decode_policy(self) -> RoutingPolicy:
        """The policy of decode pools; the default policy unless one was set."""
        return self._decode

    def get_policy(self, model: str | None = None, role: Role = "regular") -> RoutingPolicy:
        """The first that is set of: the model's policy for that role, the role's, the model's, and the default."""
        model = check_name(model, "model", True)
        if role not in ROLES:
            raise ValueError(f"role must be 'regular', 'prefill' or 'decode', not {role!r}")
        policies = self._policies
        for key in [(model, role)] if role == "regular" else [(model, role), (None, role), (model, "regular")]:
            if key in policies:
                return policies[key]
        return policies[None, "regular"]

    def set_policy(self, policy: RoutingPolicySpec | None, *, model: str | None = None) -> None:
        """Replace the default policy, or that of `model`. None unsets it."""
        self._set(model, "regular", DEFAULT_POLICY if policy is None and model is None else policy)

    def set_prefill_policy(self, policy: RoutingPolicySpec | None, *, model: str | None = None) -> None:
        """Replace the policy of prefill pools, or of `model`'s. None unsets it."""
        self._set(model, "prefill", policy)

    def set_decode_policy(self, policy: RoutingPolicySpec | None, *, model: str | None = None) -> None:
        """Replace the policy of decode pools, or of `model`'s. None unsets it."""
        self._set(model, "decode", policy)

    def copy_from(self, other: "PolicyRegistry") -> None:
        """Take all of `other`'s policies in one step. A pool whose policy is equal in both goes on undisturbed."""
        if not isinstance(other, PolicyRegistry):
            raise TypeError(f"other must be a PolicyRegistry, not {other!r}")
        with self._lock:
            ours = self._policies
            self._hinted.clear()
            self._install({key: ours[key] if ours.get(key) == new else new for key, new in other._policies.items()})

    def on_worker_added(self, model: str | None, hint: RoutingPolicySpec | None = None) -> RoutingPolicy:
        """Count a worker of `model`, and return the model's policy. A router calls this itself.

        The first worker's `hint` becomes the policy of a model that has none, until its last worker is removed.
        """
        model = check_name(model, "model", True)
        hinted = None if hint is None else build_policy(hint)
        with self._lock:
            is_first = not self._worker_counts[model] and (model, "regular") not in self._policies
            if hinted is not None and model is not None and is_first:
                self._set(model, "regular", hinted)
                self._hinted.add(model)
            self._worker_counts[model] += 1
            return self.get_policy(model)

    def on_worker_removed(self, model: str | None) -> None:
        """Count one worker of `model` fewer. A model with none counted is no error. A router calls this itself."""
        model = check_name(model, "model", True)
        with self._lock:
            self._worker_counts[model] -= 1
            if self._worker_counts[model] <= 0:
                del self._worker_counts[model]
                if model in self._hinted:
                    self._set(model, "regular", None)

    def get_all_power_of_two_policies(self) -> list[RoutingPolicy]:
        """Each `power_of_two` policy once: the default, prefill and decode policies first, then those of models."""
        policies = self._policies
        keys = sorted(policies, key=lambda key: (key[0] is not None, ROLES.index(key[1])))
        return list(
            {id(policies[key]): policies[key] for key in keys if isinstance(policies[key], PowerOfTwo)}.values()
        )

    def _binding(self, model: str | None, role: Role, current: Binding | None) -> Binding:
        template = self.get_policy(model, role)
        return current if current is not None and current.template is template else template._start(role)

    def _worker_joined(self, model: str | None) -> None:
        self.on_worker_added(model)

    def _worker_left(self, model: str | None) -> None:
        self.on_worker_removed(model)

    def _set(self, model: str | None, role: Role, spec: RoutingPolicySpec | None) -> None:
        model = check_name(model, "model", True)
        policy = None if spec is None else build_policy(spec)
        with self._lock:
            policies = dict(self._policies)
            if policy is None:
                policies.pop((model, role), None)
            else:
                policies[model, role] = policy
            if model is not None and role == "regular":
                self._hinted.discard(model)
            self._install(policies)

    def _install(self, policies: dict[tuple[str | None, Role], RoutingPolicy]) -> None:
        self._policies = policies
        self._default = self.get_policy()
        self._prefill = self.get_policy(role="prefill")
        self._decode = self.get_policy(role="decode")
        self._revise()
