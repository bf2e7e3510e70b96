"""Routes a LiteLLM `Router`'s deployments with any of our policies. It runs where LiteLLM is installed."""

import asyncio
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from litellm.integrations.custom_logger import CustomLogger

from radixlib import NoWorkerError, Route, Router
from radixlib._core.arguments import brief, check_number
from radixlib.gateway import report_error, route_arguments

__all__ = ["RoutingCallback"]

_FORGET_SECONDS = 3600  # a deployment that LiteLLM has not offered for so long has been deleted

# A request's metadata cannot carry our key, since callers share that dict between calls. So an attempt is filed under
# ("chosen", trace id, deployment) until LiteLLM gives it a call id, then under ("sent", call id, deployment), and
# after a failure under ("failed", request, model group), where its retry finds it. All calls of a session may have
# one trace id, so a request is known by that and its prompt.
_Key = tuple[str, object, object]


@dataclass(slots=True)
class _Attempt:
    route: Route
    request: object
    expires: float


class RoutingCallback(CustomLogger):  # type: ignore[misc]
    """Add it to `litellm.callbacks`, and `router` chooses among each model group's deployments for async calls.

    Each deployment becomes a worker whose URL is its id. LiteLLM reports no end for a stream that its reader gives up,
    so a route that is still open after `route_ttl` seconds is dropped.
    """

    def __init__(self, router: Router | None = None, *, route_ttl: float = 600) -> None:
        if router is not None and not isinstance(router, Router):
            raise TypeError(f"router must be a Router or None, not {brief(router)}")
        super().__init__()
        self.router = Router() if router is None else router
        self._route_ttl = check_number(route_ttl, "route_ttl", 0.001)
        self._attempts: OrderedDict[_Key, _Attempt] = OrderedDict()  # oldest first
        self._offered: dict[str, dict[str, float]] = {}  # by group and id, when LiteLLM last offered it

    async def async_filter_deployments(
        self,
        model: str,
        healthy_deployments: list[dict[str, Any]],
        messages: object,
        request_kwargs: dict[str, Any] | None = None,
        parent_otel_span: object = None,
    ) -> list[dict[str, Any]]:
        """LiteLLM's hook: narrows the deployments to one, or leaves them all if the router cannot choose."""
        now, request = self.router.now(), request_kwargs or {}
        while self._attempts and next(iter(self._attempts.values())).expires <= now:
            self._attempts.popitem(last=False)  # a route that is dropped gives its load back
        trace, groups = request.get("litellm_trace_id"), {one["model_name"] for one in healthy_deployments}
        if trace is None or len(groups) != 1:
            return healthy_deployments
        (group,), offered = groups, {one["model_info"]["id"]: one for one in healthy_deployments}
        exclude = self._enrol(group, offered, now)
        session = (
            request.get("litellm_session_id") or _table(request, "metadata").get("session_id") or request.get("user")
        )
        try:
            body = {**request, **_table(request, "extra_body"), **({"messages": messages} if messages else {})}
            wanted = route_arguments(body, chars_per_token=self.router.chars_per_token)
            identity = trace, hash(str(wanted["prompt"]))
            failed = self._attempts.pop(("failed", identity, group), None)
            key, retry_of = None if session is None else str(session), None if failed is None else failed.route
            route = self.router.route(**wanted, model=group, routing_key=key, exclude=exclude, retry_of=retry_of)
        except (NoWorkerError, TypeError, ValueError):
            return healthy_deployments
        self._file(("chosen", trace, route.worker.url), _Attempt(route, identity, now + self._route_ttl))
        return [offered[route.worker.url]]

    async def async_pre_call_deployment_hook(self, kwargs: dict[str, Any], call_type: object) -> None:
        """LiteLLM's hook: the attempt is about to be sent, and now has an id."""
        key = _key_of_call(kwargs, kwargs)
        if (attempt := self._attempts.pop(("chosen", kwargs.get("litellm_trace_id"), key[2]), None)) is not None:
            self._file(key, attempt)
            if kwargs.get("stream") and (log := kwargs.get("litellm_logging_obj")):
                self._look_for_first_token(attempt, log.model_call_details, 0.005)

    async def async_post_call_failure_deployment_hook(
        self, request_data: Mapping[str, Any], exception: Exception, call_type: object, fallback_depth: object = None
    ) -> None:
        """LiteLLM's hook: an attempt has failed. It comes before the retry, which the failure event may not."""
        self._fail(_key_of_call(request_data, request_data), exception)

    async def async_log_failure_event(self, kwargs: dict[str, Any], *_: object, **__: object) -> None:
        """LiteLLM's hook: the only word of a stream that broke off."""
        self._fail(_key_of_call(kwargs, _table(kwargs, "litellm_params")), kwargs.get("exception"))

    async def async_log_success_event(
        self, kwargs: dict[str, Any], response_obj: object, *_: object, **__: object
    ) -> None:
        """LiteLLM's hook: the answer is whole."""
        if (attempt := self._attempts.pop(_key_of_call(kwargs, _table(kwargs, "litellm_params")), None)) is not None:
            details = getattr(getattr(response_obj, "usage", None), "prompt_tokens_details", None)
            if kwargs.get("cache_hit"):  # LiteLLM's own cache answered
                attempt.route.cancel()
            attempt.route.release(getattr(details, "cached_tokens", None))

    def _file(self, key: _Key, attempt: _Attempt) -> None:
        self._attempts[key] = attempt
        self._attempts.move_to_end(key)

    def _fail(self, key: _Key, error: object) -> None:
        attempt = self._attempts.pop(key, None)
        if attempt is not None and report_error(attempt.route, getattr(error, "status_code", None)):
            self._file(("failed", attempt.request, attempt.route.worker.model), attempt)

    def _enrol(self, group: str, offered: Mapping[str, dict[str, Any]], now: float) -> list[str]:
        """Adds the new deployments as workers, and returns the group's others."""
        known = self._offered.setdefault(group, {})
        for name, deployment in offered.items():
            if name not in known:
                for others in self._offered.values():  # it may have moved from another group
                    others.pop(name, None)
                self.router.add_worker(name, model=group, capacity=deployment["model_info"].get("kv_capacity"))
            known[name] = now
        for name in [name for name, time in known.items() if now - time > _FORGET_SECONDS]:
            del known[name]
            self.router.remove_worker(name)
        return [name for name in known if name not in offered]

    def _look_for_first_token(self, attempt: _Attempt, call_details: Mapping[str, Any], wait: float) -> None:
        """LiteLLM has no hook for it, but notes its time. The looks grow rarer as the wait grows."""
        if call_details.get("completion_start_time") is not None:
            attempt.route.first_token()
        elif attempt.route.state == "open" and self.router.now() < attempt.expires:
            asyncio.get_running_loop().call_later(wait, self._look_for_first_token, attempt, call_details, wait * 1.1)


def _key_of_call(call: Mapping[str, Any], parameters: Mapping[str, Any]) -> _Key:
    return "sent", call.get("litellm_call_id"), _table(parameters, "model_info").get("id")


def _table(holder: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    return value if isinstance(value := holder.get(name), Mapping) else {}
