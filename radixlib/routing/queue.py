"""A queue in front of a router: short work first, and no new conversation while the caches are full of live ones."""

import itertools
import math
import threading
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any, Literal, NoReturn

from sortedcontainers import SortedKeyList

from radixlib._core.arguments import brief, check_flag, check_int, check_number
from radixlib._core.ids import token_array
from radixlib._types import Namespace, Tokens
from radixlib.errors import CapacityError, NoWorkerError
from radixlib.routing._fleet.dispatch import check_session_id
from radixlib.routing._fleet.route import Route
from radixlib.routing._fleet.worker import Worker
from radixlib.routing._queue.admission import ASSUMED_SPEED, Admission, seconds_for
from radixlib.routing._queue.conversations import Turn
from radixlib.routing.results import Candidate
from radixlib.routing.router import Router

# A second of waiting makes up for this many seconds of work, so that long prompts do not starve.
AGEING = 0.05
# A worker gets its next request this many seconds before it should run dry.
LEAD = 0.05
# A second of recomputing delays other requests too, so it weighs more than a second of waiting.
RECOMPUTE_WEIGHT = 3
# What frees room, or brings a worker back, is the passing of time, so that is looked for this often.
RECHECK = 0.25
# One poll passes over at most this many requests that have to go on waiting.
MAX_PASSED = 64


class Ticket:
    """A request's place in a `RouteQueue`. It comes from `put`, and comes back from `poll` with a route or an error."""

    __slots__ = (
        "_arrived",
        "_for_route",
        "_line",
        "_queue",
        "_rank",
        "_request",
        "_turn",
        "error",
        "route",
        "tag",
        "waited",
    )

    def __init__(
        self, queue: "RouteQueue", request: dict[str, Any], turn: Turn, tag: Any, for_route: dict[str, Any]
    ) -> None:
        self.tag = tag
        """Whatever the caller gave to `put`."""
        self.route: Route | None = None
        """The open route, once the request is to be sent. The caller ends it."""
        self.error: Exception | None = None
        """Why there is no route: what `Router.route` raised."""
        self.waited = 0.0
        """The seconds for which the request was held, once it has left the queue."""
        self._queue, self._request, self._turn, self._arrived = queue, request, turn, turn.sent_at
        self._rank, self._for_route = (0.0, 0), for_route
        self._line: SortedKeyList[Ticket, tuple[float, int]] | None = None

    def __repr__(self) -> str:
        state = "waiting" if self._line is not None else self.route or self.error or "cancelled"
        return f"<Ticket for {self._turn.num_tokens} tokens: {state}>"

    def cancel(self) -> None:
        """The request will not be sent: it leaves the queue, or its route is cancelled. Twice is no error."""
        with self._queue._lock:
            self._queue._remove(self)
        if self.route is not None:
            self.route.cancel()


class RouteQueue:
    """Holds requests in front of `router`, and says when to send which.

    A request waits until its worker has nearly finished the prompts that it has, and the least work goes first. While
    conversations are pushing one another out of the workers' caches, a new conversation also waits until a
    worker has room for it. At most `max_length` requests wait, and none for longer than
    `max_wait` seconds. The queue does no I/O, and takes its time from the router.
    """

    def __init__(self, router: Router, *, max_length: int = 10_000, max_wait: float = 600.0) -> None:
        if not isinstance(router, Router):
            raise TypeError(f"router must be a Router, not {brief(router)}")
        self._router = router
        self._max_length = check_int(max_length, "max_length", 1)
        self._max_wait = check_number(max_wait, "max_wait")
        self._lock = threading.RLock()
        self._numbers = itertools.count()
        self._by_arrival: OrderedDict[Ticket, None] = OrderedDict()
        self._for_turn: SortedKeyList[Ticket, tuple[float, int]] = SortedKeyList(key=_rank_of)
        self._for_room: dict[str | None, SortedKeyList[Ticket, tuple[float, int]]] = {}  # by model
        self._busy_until: dict[Worker, float] = {}
        self._admission = Admission(router)
        self._next_poll = self._next_room_check = -math.inf

    def __len__(self) -> int:
        return len(self._by_arrival)

    def __repr__(self) -> str:
        return f"<RouteQueue: {len(self)} waiting, {len(self) - len(self._for_turn)} of them for room in a cache>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a RouteQueue cannot be copied or pickled")

    @property
    def poll_after(self) -> float | None:
        """The seconds after which `poll` is due again if nothing else happens. None while the queue is empty."""
        return max(0.0, self._next_poll - self._router.now()) if self._by_arrival else None

    def put(
        self,
        prompt: str | Tokens,
        model: str | None = None,
        namespace: Namespace = None,
        routing_key: str | None = None,
        exclude: Iterable[str | Worker] = (),
        *,
        adapter: str | None = None,
        streamed: bool = True,
        session_id: str | None = None,
        tag: Any = None,
    ) -> Ticket:
        """Add a request, with the arguments of `Router.route`. A `routing_key` also names its conversation.

        Raises `CapacityError` if the queue is full, and what `route` would raise, except that the request waits
        where workers are at their `max_load`.
        """
        if isinstance(exclude, Iterable) and not isinstance(exclude, str | bytes):
            exclude = tuple(exclude)
        # Tokens are copied, since the caller may use its list again while the request waits.
        prompt = prompt if isinstance(prompt, str) else token_array(prompt)
        request: dict[str, Any] = {
            "prompt": prompt,
            "model": model,
            "namespace": namespace,
            "routing_key": routing_key,
            "exclude": exclude,
            "adapter": adapter,
        }
        for_route = {"streamed": check_flag(streamed, "streamed"), "session_id": check_session_id(session_id)}
        with self._lock:
            if len(self) >= self._max_length:
                raise CapacityError(f"the queue is at its max_length of {self._max_length:,} requests")
            try:
                candidates = self._candidates(request)
            except NoWorkerError as error:
                if not error.overloaded:
                    raise
                candidates = []
            is_text, now = isinstance(prompt, str), self._router.now()
            num_tokens = self._router._count_tokens(prompt, model, namespace, adapter) if is_text else len(prompt)
            ticket = Ticket(self, request, Turn(num_tokens, now, now), tag, for_route)
            self._admission.arrived(ticket._turn, prompt, (model, namespace, adapter), routing_key, candidates)
            work = min(
                (_seconds_for(ticket, candidate) for candidate in candidates), default=num_tokens / ASSUMED_SPEED
            )
            ticket._rank = (
                work + AGEING * (now if ticket._turn.is_admitted else ticket._turn.started_at),
                next(self._numbers),
            )
            self._by_arrival[ticket] = None
            self._move(ticket, self._for_turn)
            self._next_poll = now
        return ticket

    def poll(self) -> list[Ticket]:
        """The requests to send now, each with its `route`, and those that have to be given up, each with its `error`.

        Call it after `put`, after a first token or the end of a route, and when `poll_after` has passed.
        """
        with self._lock:
            if not self._by_arrival:
                return []
            now, done = self._router.now(), []
            while self._by_arrival and now >= (oldest := next(iter(self._by_arrival)))._arrived + self._max_wait:
                done.append(self._send(oldest, (), now))
            self._busy_until = {
                worker: until for worker, until in self._busy_until.items() if until > now and worker.pending_tokens
            }
            self._serve_lines(now, done)
            self._next_poll = min([now + RECHECK, *(until for until in self._busy_until.values() if until > now)])
            if self._by_arrival:
                self._next_poll = min(self._next_poll, next(iter(self._by_arrival))._arrived + self._max_wait)
            return done

    def _serve_lines(self, now: float, done: list[Ticket]) -> None:
        """Requests that wait for room leave in order, so only the first of each model's line is looked at."""
        promised: dict[Worker, float] = {}  # seconds of work that requests earlier in this pass are waiting to add
        if now >= self._next_room_check:
            self._next_room_check = now + RECHECK
            for line in list(self._for_room.values()):
                while line and self._try(line[0], promised, now, done) == "gone":
                    pass
        passed = 0
        while passed < min(len(self._for_turn), MAX_PASSED):
            ticket = self._for_turn[passed]
            verdict = self._try(ticket, promised, now, done)
            if verdict == "no room":
                self._move(ticket, self._for_room.setdefault(ticket._request["model"], SortedKeyList(key=_rank_of)))
            passed += verdict == "not yet"

    def _try(
        self, ticket: Ticket, promised: dict[Worker, float], now: float, done: list[Ticket]
    ) -> Literal["gone", "not yet", "no room"]:
        try:
            candidates = self._candidates(ticket._request)
        except NoWorkerError:
            return "not yet"
        except Exception:  # a policy's own error, which `route` will raise again for the ticket
            done.append(self._send(ticket, (), now))
            return "gone"
        fitting = self._admission.with_room(ticket._turn, candidates, now)
        if not fitting:
            return "no room"
        tied = (candidate for candidate in fitting if candidate.score == fitting[0].score)
        best = min(tied, key=lambda candidate: self._busy_until.get(candidate.worker, now))
        wait = self._busy_until.get(best.worker, now) - now + promised.get(best.worker, 0)
        affordable = _seconds_for(ticket, best) + promised.get(best.worker, 0) / RECOMPUTE_WEIGHT
        ready = {
            candidate.worker
            for candidate in fitting
            if self._busy_until.get(candidate.worker, now) <= now
            and (wait <= 0 or (best.worker in promised and _seconds_for(ticket, candidate) <= affordable))
        }
        if not ready:
            promised[best.worker] = promised.get(best.worker, 0) + _seconds_for(ticket, best)
            return "not yet"
        done.append(self._send(ticket, [each.worker for each in candidates if each.worker not in ready], now))
        return "gone"

    def _candidates(self, request: dict[str, Any]) -> list[Candidate]:
        return [candidate for candidate in self._router.explain(**request) if candidate.worker.role != "decode"]

    def _send(self, ticket: Ticket, passed_over: Iterable[Worker], now: float) -> Ticket:
        request = ticket._request
        request["exclude"] = [*(request["exclude"] or ()), *passed_over]
        try:
            route = self._router.route(**request, **ticket._for_route)
        except Exception as error:
            ticket.error = error
        else:
            ticket.route = route
            self._admission.sent(ticket._turn, route.worker, now, is_overdue=now >= ticket._arrived + self._max_wait)
            # By our own count, since a worker whose answers are not streamed never reports a first token.
            seconds = seconds_for(route.num_tokens - route.matched_tokens, route.worker)
            self._busy_until[route.worker] = self._busy_until.get(route.worker, now - LEAD) + seconds
        ticket.waited = now - ticket._arrived
        self._remove(ticket)
        return ticket

    def _move(self, ticket: Ticket, line: "SortedKeyList[Ticket, tuple[float, int]] | None") -> None:
        if ticket._line is not None:
            ticket._line.remove(ticket)
            if not ticket._line and ticket._line is not self._for_turn:
                del self._for_room[ticket._request["model"]]
        ticket._line = line
        if line is not None:
            line.add(ticket)

    def _remove(self, ticket: Ticket) -> None:
        if ticket._line is not None:
            self._move(ticket, None)
            del self._by_arrival[ticket]
            ticket._request = {}


def _rank_of(ticket: Ticket) -> tuple[float, int]:
    return ticket._rank


def _seconds_for(ticket: Ticket, candidate: Candidate) -> float:
    return seconds_for(max(0, ticket._turn.num_tokens - candidate.matched), candidate.worker)
