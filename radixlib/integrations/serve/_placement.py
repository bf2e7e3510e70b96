"""Finds the route of each attempt at a request, and tells the router how an attempt failed."""

import argparse
import asyncio
import logging
import random
from contextlib import ExitStack
from typing import Any

from radixlib import CapacityError, NoWorkerError, Route, RouteQueue, Router
from radixlib.integrations.serve._answer import AttemptError, Cause
from radixlib.integrations.serve._call import Call
from radixlib.integrations.serve._catalog import ANY_WORKER
from radixlib.integrations.serve._errors import HttpError
from radixlib.integrations.serve._queue import WaitingLine
from radixlib.integrations.serve._roster import Roster

logger = logging.getLogger("radixlib.serve")


class Placer:
    def __init__(self, router: Router, roster: Roster, options: argparse.Namespace) -> None:
        self._router, self._roster, self._options = router, roster, options
        self._attempts = 1 if options.disable_retries else max(options.retry_max_retries, 1)
        self.line = WaitingLine(RouteQueue(router, max_length=options.queue_size, max_wait=options.queue_timeout_secs))

    async def first_route(self, call: Call) -> Route:
        try:
            wanted = self._route_arguments(call)
        except HttpError:
            await self._roster.wait_for_first_look()  # a worker that a reload has just added may serve it
            wanted = self._route_arguments(call)
        try:
            while self._options.queue and call.prompt is not None and "worker" not in wanted:
                catalog, route = self._roster.catalog, await self.line.route(**wanted)
                if catalog is self._roster.catalog:
                    return route
                with ExitStack() as undo:  # the fleet has changed during the wait
                    undo.callback(route.cancel)
                    wanted = self._route_arguments(call)
                    if (
                        not call.choice.fields
                        or {route.worker.url, route.decode_worker.url} <= call.choice.fields.keys()
                    ):
                        undo.pop_all()
                        return route
            return self._router.route(**wanted)
        except NoWorkerError as error:
            raise HttpError(429 if error.overloaded else 503, str(error)) from None
        except CapacityError:
            raise HttpError(429, "the queue is full") from None
        except (TypeError, ValueError) as error:
            raise HttpError(400, f"bad request body: {error}") from None

    def report(self, route: Route, failure: AttemptError) -> None:
        if failure.cause in (Cause.BAD_REQUEST, Cause.ELSEWHERE):
            route.cancel()
        elif failure.cause is Cause.BUSY:
            route.busy(failure.retry_after, failure.worker)
        else:
            logger.warning("an attempt on %s failed: %s", failure.worker.url, failure)
            route.suspect(failure.worker)
            if failure.cause is Cause.UNREACHABLE:
                self._roster.probe_soon(failure.worker)

    async def next_route(self, call: Call, failed: Route, failures: list[AttemptError]) -> Route | None:
        """A worker that has not been tried, at once. Failing that, after a wait, one that was busy or unreachable."""
        attempts = sum(failure.cause is not Cause.ELSEWHERE for failure in failures)
        if attempts >= self._attempts or failures[-1].cause is Cause.BAD_REQUEST:
            return None
        if (route := self._route_without(call, failures, failed)) is not None:
            return route
        lasting = [failure for failure in failures if failure.cause in (Cause.BAD_ANSWER, Cause.ELSEWHERE)]
        if len(lasting) == len(failures):
            return None
        options, repeats = self._options, len(failures) - len({failure.worker for failure in failures})
        wait_ms = options.retry_initial_backoff_ms * options.retry_backoff_multiplier**repeats
        jitter = 1 + random.uniform(-1, 1) * options.retry_jitter_factor
        await asyncio.sleep(min(wait_ms, options.retry_max_backoff_ms) / 1000 * jitter)
        return self._route_without(call, lasting, None)

    def _route_without(self, call: Call, failures: list[AttemptError], retry_of: Route | None) -> Route | None:
        wanted = self._route_arguments(call)
        wanted["exclude"] += tuple(failure.worker.url for failure in failures)
        try:
            return self._router.route(**wanted, retry_of=retry_of)
        except NoWorkerError:
            return None

    def _route_arguments(self, call: Call) -> dict[str, Any]:
        prompt, catalog = "" if call.prompt is None else call.prompt, self._roster.catalog
        owner = None if call.stored_id is None else self._router.recall(call.stored_id)
        if call.stored_id is not None and not call.body.get("model"):
            call.choice = ANY_WORKER if owner is not None else catalog.any_worker()
        else:
            call.choice = catalog.resolve(call.body, call.path)
        model, adapter, exclude, _ = call.choice
        if owner in exclude:
            raise HttpError(400, "the previous response is on a worker that does not serve this model")
        if owner is not None:
            return {"prompt": prompt, "worker": owner, "exclude": ()}
        # A salt keeps tenants' caches apart on the engine, so it must keep them apart here.
        salt = call.text("cache_salt")
        return {
            "prompt": prompt,
            "model": model,
            "adapter": adapter,
            "namespace": (adapter, salt) if adapter or salt else None,
            "routing_key": call.routing_key,
            "exclude": exclude,
        }
