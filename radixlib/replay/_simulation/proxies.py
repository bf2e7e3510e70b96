"""What stands between the clients and the workers: one router or several replicas, each perhaps behind a queue."""

import random
from collections.abc import Callable, Sequence
from typing import Any

from radixlib import NoWorkerError, Route, RouteQueue, Router
from radixlib.replay._simulation.job import KVEvent, spell_prompt, spell_text
from radixlib.replay._simulation.timeline import Alarm, Timeline
from radixlib.replay.trace import Trace

MAX_ROUTERS = 64
SYNC_DELAY = 0.01  # seconds for which a replica gathers its updates before its peers get them
_HEARTBEAT = 1  # seconds; peers forget the load of a replica that stays silent
_SOONEST_POLL = 1e-6


class Proxy:
    """Takes requests to its router, hands them to `send` with their routes, and tells the router how they went.

    A request that finds every worker at its `max_load` goes to `refuse`. Where the router `follows_events`, it is
    told only what `serve` knows of a chat: its text, and the engine's counts if the answer is not streamed.
    """

    def __init__(
        self,
        trace: Trace,
        timeline: Timeline,
        router: Router,
        *,
        model: str | None,
        queue: bool,
        follows_events: bool,
        is_streamed: Sequence[bool],
        send: Callable[[int, Route, "Proxy"], None],
        refuse: Callable[[int], None],
    ) -> None:
        self.router = router
        self.peers: Sequence[Router] = ()
        self._trace = trace
        self._timeline = timeline
        self._model = model
        self._is_streamed = is_streamed
        self._follows_events = follows_events
        self._send = send
        self._refuse = refuse
        self._queue = RouteQueue(router, max_length=len(trace)) if queue else None
        self._open = 0
        self._poll = Alarm(timeline, self._send_ready)
        self._sync = Alarm(timeline, self._tell_peers)

    def receive(self, index: int) -> None:
        session = self._trace._sessions.item(index)
        prompt = spell_text(self._trace, index) if self._follows_events else spell_prompt(self._trace, index)
        key = str(session) if session else None
        self._open += 1
        streamed = self._is_streamed[index]
        if self._queue is not None:
            max_wait = RouteQueue.KEPT_ALIVE_MAX_WAIT if streamed else None
            waiting: dict[str, Any] = {
                "tenant": str(self._trace._tenants.item(index)),
                "max_wait": max_wait,
                "tag": index,
            }
            self._queue.put(prompt, self._model, routing_key=key, streamed=streamed, **waiting)
        else:
            try:
                self._send(index, self.router.route(prompt, self._model, routing_key=key, streamed=streamed), self)
            except NoWorkerError as error:
                self._turn_away(index, error)
        self._note_change()

    def first_token(self, index: int, route: Route, cached_tokens: int) -> None:
        if self._is_streamed[index] or route.decode_worker is not route.worker:
            route.first_token(None if self._follows_events else cached_tokens)
            self._note_change()

    def release(self, index: int, route: Route, cached_tokens: int | None) -> None:
        if self._follows_events and not self._is_streamed[index]:
            route.release(cached_tokens, prompt_tokens=self._trace.input_lengths.item(index))
        route.release()
        self._open -= 1
        self._note_change()

    def _turn_away(self, index: int, error: Exception) -> None:
        if not (isinstance(error, NoWorkerError) and error.overloaded):
            raise error
        self._open -= 1
        self._refuse(index)

    def _note_change(self) -> None:
        if self._queue:
            self._poll.ring_within(0)
        if self.peers:
            self._sync.ring_within(SYNC_DELAY)

    def _send_ready(self) -> None:
        assert self._queue is not None
        for ticket in self._queue.poll():
            if ticket.route is None:
                self._turn_away(ticket.tag, ticket.error or AssertionError())
                continue
            self._send(ticket.tag, ticket.route, self)
            if self.peers:
                self._sync.ring_within(SYNC_DELAY)
        if (delay := self._queue.poll_after) is not None:
            self._poll.ring_within(max(delay, _SOONEST_POLL))

    def _tell_peers(self) -> None:
        if updates := self.router.take_updates():
            for peer in self.peers:
                peer.apply_updates(updates)
        if self._open:
            self._sync.ring_within(_HEARTBEAT)


class Proxies:
    """Each request goes to one of them at random, as behind a load balancer. All of them get the KV events."""

    def __init__(self, proxies: Sequence[Proxy], seed: int) -> None:
        self._proxies = proxies
        self._random = random.Random(seed)
        for proxy in proxies:
            proxy.peers = [other.router for other in proxies if other is not proxy]

    def receive(self, index: int) -> None:
        self._random.choice(self._proxies).receive(index)

    def apply_events(self, url: str, events: list[KVEvent]) -> None:
        for proxy in self._proxies:
            proxy.router.apply_events(url, events)
