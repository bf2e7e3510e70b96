"""A queue in front of a router: short work first, and no prompt that would push a running conversation out."""

import heapq
import itertools
import math
import threading
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple, NoReturn

from sortedcontainers import SortedDict

from radixlib._core.arguments import brief, check_int, check_number
from radixlib._core.ids import token_array
from radixlib._types import Namespace, Tokens
from radixlib.errors import CapacityError, NoWorkerError
from radixlib.routing._fleet.route import Route
from radixlib.routing._fleet.worker import Worker
from radixlib.routing._queue.conversations import Conversations
from radixlib.routing._queue.gate import Readiness, Scales, Turnstile
from radixlib.routing._queue.lines import Line, Rank, Usage
from radixlib.routing.fair_share import FairShare
from radixlib.routing.router import Router

# A second of waiting makes up for this many seconds of work, so that long prompts do not starve.
AGEING = 0.03
# What frees room, or brings a worker back, is the passing of time, so that is looked for this often.
RECHECK = 0.25


class _Pool(NamedTuple):
    """What decides which workers a request may go to."""

    model: str | None
    adapter: str | None
    excluded: frozenset[str]

    def may_have(self, worker: Worker) -> bool:
        return worker.model in (None, self.model) and worker.url not in self.excluded


class Ticket:
    """A request's place in a `RouteQueue`. It comes from `put`, and comes back from `poll` with a route or an error."""

    __slots__ = ("_arrived", "_due", "_line", "_pool", "_queue", "_rank", "_request", "error", "route", "tag", "waited")

    def __init__(
        self,
        queue: "RouteQueue",
        request: tuple[Any, ...],
        pool: _Pool,
        rank: Rank,
        now: float,
        due: float,
        tag: Any,
    ) -> None:
        self.tag = tag
        """Whatever the caller gave to `put`."""
        self.route: Route | None = None
        """The open route, once the request is to be sent. The caller ends it."""
        self.error: Exception | None = None
        """Why there is no route: what `Router.route` raised, or `CapacityError` if none of `places` came free."""
        self.waited = 0.0
        """The seconds for which the request was held, once it has left the queue."""
        self._queue, self._request, self._pool, self._rank = queue, request, pool, rank
        self._arrived, self._due = now, due
        self._line: Line[Ticket] | None = None

    def __repr__(self) -> str:
        return f"<Ticket: {'waiting' if self._line is not None else self.route or self.error or 'cancelled'}>"

    def cancel(self) -> None:
        """The request will not be sent: it leaves the queue, or its route is cancelled. Twice is no error."""
        with self._queue._lock:
            self._queue._remove(self)
        if self.route is not None:
            self.route.cancel()


class RouteQueue:
    """Holds requests in front of `router`, and says when to send which.

    A request waits until its worker has nearly finished the prompts that it has, and the least work goes first. Where
    most prompts continue a conversation, one that is mostly uncached also waits until it would push no running
    conversation out of a cache. Tenants take turns, and share `max_length` as a `FairShare`. No request waits for
    longer than `max_wait` seconds. With `places`, each request that is sent takes one of them, which the caller gives
    back. The queue does no I/O, and takes its time from the router.
    """

    MAX_WAIT = 500.0
    """The default `max_wait`. OpenAI's and Anthropic's clients give up after 600 seconds without a byte."""
    KEPT_ALIVE_MAX_WAIT = 1500.0
    """The one for a client that gets keep-alives. A request that is sent for its wait alone pushes others out."""

    def __init__(
        self, router: Router, *, max_length: int = 10_000, max_wait: float = MAX_WAIT, places: FairShare | None = None
    ) -> None:
        if not isinstance(router, Router):
            raise TypeError(f"router must be a Router, not {brief(router)}")
        if not isinstance(places, FairShare | None):
            raise TypeError(f"places must be a FairShare or None, not {brief(places)}")
        self._router, self._places = router, places
        self._max_length = check_int(max_length, "max_length", 1)
        self._max_wait = check_number(max_wait, "max_wait")
        self._length = FairShare(self._max_length)
        self._lock = threading.RLock()
        self._numbers = itertools.count()
        self._conversations, self._usage = Conversations(), Usage()
        self._readiness, self._scales, self._turnstile = Readiness(router._fleet), Scales(), Turnstile()
        self._by_due: SortedDict[tuple[float, int], Ticket] = SortedDict()
        # A request waits for any worker of its pool, for the one worker that its policy wants, or for room in a cache.
        self._for_pool: dict[_Pool, Line[Ticket]] = {}
        self._for_worker: dict[Worker, Line[Ticket]] = {}
        self._for_room: dict[_Pool, Line[Ticket]] = {}
        self._joined: set[_Pool] = set()  # since the last poll
        self._idle: set[Worker] = set()  # they were ready then, and no request could go to them
        self._places_used = 0  # then, if a request lacked one
        self._next_poll = self._next_recheck = -math.inf

    def __len__(self) -> int:
        return len(self._by_due)

    def __repr__(self) -> str:
        for_room = sum(len(line.tickets()) for line in self._for_room.values())
        return f"<RouteQueue: {len(self)} waiting, {for_room} of them for room in a cache>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a RouteQueue cannot be copied or pickled")

    @property
    def poll_after(self) -> float | None:
        """The seconds after which `poll` is due again if nothing else happens. None while the queue is empty."""
        return max(0.0, self._next_poll - self._router.now()) if self._by_due else None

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
        max_local_prefill: float = 0,
        tenant: str | None = None,
        max_wait: float | None = None,
        tag: Any = None,
    ) -> Ticket:
        """Add a request of `tenant`, with the arguments of `Router.route`. `max_wait` overrides the queue's.

        Raises `CapacityError` if the queue is full, and what `route` would raise, except that the request waits
        where workers are at their `max_load`.
        """
        if not isinstance(tenant, str | None):
            raise TypeError(f"tenant must be a str or None, not {brief(tenant)}")
        max_wait = self._max_wait if max_wait is None else check_number(max_wait, "max_wait")
        if max_local_prefill != math.inf:
            check_int(max_local_prefill, "max_local_prefill")
        if isinstance(exclude, Iterable) and not isinstance(exclude, str | bytes):
            exclude = tuple(exclude)
        # Tokens are copied, since the caller may use its list again while the request waits.
        prompt = prompt if isinstance(prompt, str) else token_array(prompt)
        request = prompt, model, namespace, routing_key, exclude, adapter, streamed, session_id
        with self._lock:
            if not self._length.has_room(tenant):
                raise CapacityError(f"the queue is at its max_length of {self._max_length:,} requests")
            self._router._route_through(self._scales, *request, 0)
            now, work = self._router.now(), self._scales.work
            self._conversations.note(prompt, (model, namespace, adapter), now)
            pool = _Pool(model, adapter, frozenset(getattr(one, "url", one) for one in exclude or ()))
            rank = Rank(work + AGEING * now, next(self._numbers), work, tenant)
            ticket = Ticket(self, (*request, max_local_prefill), pool, rank, now, now + max_wait, tag)
            self._by_due[ticket._due, rank.number] = ticket
            self._length.add(tenant)
            self._move(ticket, self._for_pool, pool)
            self._joined.add(pool)
            self._next_poll = now
        return ticket

    def poll(self) -> list[Ticket]:
        """The requests to send now, each with its `route`, and those that have to be given up, each with its `error`.

        Call it after `put`, after a first token or the end of a route, and when `poll_after` has passed.
        """
        with self._lock:
            if not self._by_due:
                return []
            now = self._router.now()
            has_more_places = self._places is not None and self._places.used < self._places_used
            if now < self._next_poll and not has_more_places and not self._readiness.has_news():
                return []
            done = self._send_overdue(now)
            ready = self._readiness.look()
            if lines := self._lines_to_serve(ready, now, has_more_places):
                done += self._serve(lines, ready, now)
                ready = self._readiness.look()
            self._idle = ready
            first_due = self._by_due.peekitem(0)[1]._due if self._by_due else math.inf
            self._next_poll = min(self._next_recheck, self._readiness.next_at, first_due)
            return done

    def _send_overdue(self, now: float) -> list[Ticket]:
        done = []
        while self._by_due and (ticket := self._by_due.peekitem(0)[1])._due <= now:
            try:
                if not self._has_place(ticket._rank.tenant):
                    raise CapacityError("no place came free within max_wait")
                ticket.route = self._router._route_through(None, *ticket._request)
            except Exception as error:
                ticket.error = error
            done.append(self._let_go(ticket, now))
        return done

    def _lines_to_serve(self, ready: set[Worker], now: float, has_more_places: bool) -> list[Line[Ticket]]:
        """Those for which something has changed."""
        is_recheck, joined = now >= self._next_recheck, self._joined
        self._joined = set()
        if is_recheck:
            self._next_recheck = now + RECHECK
        if not ready:
            return []
        fresh = ready if is_recheck or has_more_places else ready - self._idle
        if has_more_places:
            self._places_used = 0
        if fresh - self._for_worker.keys():  # these could stand in for a worker that is out
            for line in [line for line in self._for_worker.values() if line.key.state not in ("ready", "full")]:
                for ticket in line.tickets():
                    self._move(ticket, self._for_pool, ticket._pool)
        lines = [self._for_worker[worker] for worker in self._for_worker.keys() & ready]
        pools = self._for_pool if fresh else self._for_pool.keys() & joined
        lines += [self._for_pool[pool] for pool in pools if pool in joined or any(map(pool.may_have, fresh))]
        return lines + list(self._for_room.values()) if is_recheck else lines

    def _serve(self, lines: list[Line[Ticket]], ready: set[Worker], now: float) -> list[Ticket]:
        """Takes the lines' requests in one order. A line whose first request has to stay is done with."""
        heads = [(*head, line) for line in lines if (head := line.first(self._usage, self._has_place))]
        heapq.heapify(heads)
        done = []
        while heads and ready:
            _, ticket, line = heapq.heappop(heads)
            if line.lines is self._for_worker and line.key not in ready:
                continue
            if self._has_place(ticket._rank.tenant):
                if self._try(ticket, line):
                    done.append(self._let_go(ticket, now))
                    if ticket.route is not None and not self._readiness.is_ready(ticket.route.worker):
                        ready.discard(ticket.route.worker)
                elif ticket._line is line or line.lines is self._for_room:
                    continue  # any room that it has found is not the next one's
            if head := line.first(self._usage, self._has_place):
                heapq.heappush(heads, (*head, line))
        return done

    def _try(self, ticket: Ticket, line: Line[Ticket]) -> bool:
        """Whether it now has a route or an error. If not, it is put in the line for what it lacks."""
        turnstile, rank = self._turnstile, ticket._rank
        first_for_room = self._for_room[ticket._pool].first(self._usage) if ticket._pool in self._for_room else None
        turnstile.is_behind = first_for_room is not None and first_for_room[0] < self._usage.order_of(rank)
        turnstile.keep_for, turnstile.has_waited = self._conversations.longest_pause, line.lines is self._for_worker
        turnstile.backlog = lambda worker: (
            self._for_worker[worker].work.get(rank.tenant, 0) if worker in self._for_worker else 0
        )
        try:
            ticket.route = self._router._route_through(turnstile, *ticket._request)
        except NoWorkerError:
            self._move(ticket, self._for_pool, ticket._pool)
            return False
        except Exception as error:  # a policy's own
            ticket.error = error
        if ticket.route is not None or ticket.error is not None:
            return True
        if turnstile.awaits is not None:
            self._move(ticket, self._for_worker, turnstile.awaits)
        elif turnstile.lacks_room or line.lines is self._for_room:
            self._move(ticket, self._for_room, ticket._pool)
        else:
            self._move(ticket, self._for_pool, ticket._pool)
        return False

    def _has_place(self, tenant: Hashable) -> bool:
        if self._places is None or self._places.has_room(tenant):
            return True
        self._places_used = self._places.used
        return False

    def _let_go(self, ticket: Ticket, now: float) -> Ticket:
        if ticket.route is not None:
            self._usage.charge(ticket._rank, now)
            if self._places is not None:
                self._places.add(ticket._rank.tenant)
        ticket.waited = now - ticket._arrived
        self._remove(ticket)
        return ticket

    def _move(self, ticket: Ticket, lines: dict[Any, Line[Ticket]], key: _Pool | Worker) -> None:
        line = lines.get(key) or Line(lines, key)
        if line is not ticket._line:
            if ticket._line is not None:
                ticket._line.remove(ticket._rank)
            line.add(ticket._rank, ticket)
            ticket._line = line

    def _remove(self, ticket: Ticket) -> None:
        if ticket._line is not None:
            ticket._line.remove(ticket._rank)
            del self._by_due[ticket._due, ticket._rank.number]
            self._length.add(ticket._rank.tenant, -1)
            ticket._line, ticket._request = None, ()
