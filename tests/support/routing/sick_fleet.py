"""Chats on a simulated fleet, in which the worker "a" can fall ill. The benchmark of sick fleets runs it too."""

import heapq
import itertools
import math
import random
from collections import Counter, deque
from dataclasses import dataclass, field

import numpy as np

from radixlib import NoWorkerError
from tests.support.routing.fleets import Clock, fleet

CHATS, TURNS, FIRST_TURN, NEXT_TURN = 40, 8, 2000, 400
DECODE_SECONDS = 3


@dataclass
class Tally:
    """Of the requests that arrived in one stretch of time."""

    requests: int = 0
    attempts: Counter = field(default_factory=Counter)  # by worker
    waits: list = field(default_factory=list)  # for the first token, of those that got one

    def share(self, url="a"):
        return self.attempts[url] / self.requests


@dataclass(eq=False)
class Request:
    prompt: np.ndarray
    key: str
    arrived: float
    tally: Tally
    route: object = None


class SickFleet:
    """Each worker prefills one request at a time, at its entry in `speeds`.

    `ailment` is None, "hung" (it accepts requests and answers once it recovers), "busy" (429 at once), "broken" (500
    at once) or "dropping" (the proxy's handler dies at once). A client waits `patience` seconds for a first token, and
    the share `fickle` of them hang up within a second whatever happens. Answers are streamed with the chance
    `streamed`.
    """

    def __init__(self, policy=None, *, rate=10, patience=10, fickle=0, streamed=1, speeds=(10_000,) * 4, seed=0):
        self.clock, self.random = Clock(), random.Random(seed)
        self.speeds = dict(zip("abcdefgh", speeds, strict=False))
        self.router = fleet(policy, self.speeds, clock=self.clock, seed=seed)
        self.rate, self.patience, self.fickle, self.streamed = rate, patience, fickle, streamed
        self.ailment = None
        self.states = Counter()  # that workers were seen in
        self._queues = {url: deque() for url in self.speeds}
        self._working = set()
        self._due, self._order = [], itertools.count()
        self._turns = [self.random.randrange(TURNS) + TURNS * chat for chat in range(CHATS)]
        self._cached = {url: {} for url in self.speeds}

    def run(self, seconds, ailment=None):
        self.ailment, tally, end = ailment, Tally(), self.clock.now + seconds
        self._work("a")
        arrival = self.clock.now
        while (arrival := arrival + self.random.expovariate(self.rate)) < end:
            self._run_until(arrival)
            self._arrive(tally)
        self._run_until(end)
        self.router.check()
        return tally

    def _after(self, seconds, action, *arguments):
        heapq.heappush(self._due, (self.clock.now + seconds, next(self._order), action, arguments))

    def _run_until(self, time):
        while self._due and self._due[0][0] <= time:
            self.clock.now, _, action, arguments = heapq.heappop(self._due)
            action(*arguments)
        self.clock.now = time

    def _arrive(self, tally):
        place = self.random.randrange(CHATS)
        chat, turn = divmod(self._turns[place], TURNS)
        self._turns[place] += 1 if turn < TURNS - 1 else 1 + TURNS * (CHATS - 1)
        prompt = np.arange(FIRST_TURN + turn * NEXT_TURN, dtype=np.int32) + chat * 10_000
        request = Request(prompt, str(chat), self.clock.now, tally)
        tally.requests += 1
        self.states.update(worker.state for worker in self.router.workers)
        patience = self.random.random() if self.random.random() < self.fickle else self.patience
        if patience < math.inf:
            self._after(patience, self._hang_up, request)
        self._send(request)

    def _send(self, request):
        try:
            route = request.route = self.router.route(request.prompt, routing_key=request.key, retry_of=request.route)
        except NoWorkerError:
            return
        url = route.worker.url
        request.tally.attempts[url] += 1
        if url == "a" and self.ailment in ("busy", "broken"):
            self._after(0.005, self._retry, request, route.busy if self.ailment == "busy" else route.suspect)
        elif url == "a" and self.ailment == "dropping":
            self._after(0.005, self._hang_up, request)
        else:
            self._queues[url].append(request)
            self._work(url)

    def _retry(self, request, end):
        if request.route.state == "open":
            end()
            self._send(request)

    def _hang_up(self, request):
        if request.route is not None and request.route.delay is None:
            request.route.__exit__(ConnectionResetError, None, None)

    def _work(self, url):
        queue = self._queues[url]
        while queue and queue[0].route.state != "open":
            queue.popleft()
        if queue and url not in self._working and not (url == "a" and self.ailment == "hung"):
            request = queue.popleft()
            cached = min(self._cached[url].get(request.key, 0), len(request.prompt))
            self._working.add(url)
            self._after((len(request.prompt) - cached) / self.speeds[url], self._prefilled, url, request, cached)

    def _prefilled(self, url, request, cached):
        self._working.remove(url)
        self._cached[url][request.key] = len(request.prompt)
        if request.route.state == "open":
            request.tally.waits.append(self.clock.now - request.arrived)
            if self.random.random() < self.streamed:
                request.route.first_token(cached)
            self._after(DECODE_SECONDS, request.route.release)
        self._work(url)
