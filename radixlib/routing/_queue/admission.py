"""When a `RouteQueue` lets one more conversation into the workers' caches.

Once more conversations run than the caches can hold, each evicts the history of the next, and all of them slow down.
Holding back turns of running conversations only moves the delay about, so it is whole conversations that are admitted.
"""

import math
from collections import Counter, OrderedDict
from collections.abc import Hashable
from typing import Any

from radixlib.routing._fleet.worker import Worker
from radixlib.routing._queue.conversations import MAX_REMEMBERED, Conversations, Turn
from radixlib.routing.results import Candidate
from radixlib.routing.router import Router

# Tokens a second, for a worker whose speed is not known.
ASSUMED_SPEED = 10_000
# Holding a request back pays only where the turns that follow are held back with it, as an agent's are.
MOSTLY_CONTINUING = 0.75
# *Waste* is the share of the workers' time spent computing lost history again. At the tolerated waste, running
# conversations may fill a cache exactly. Their room goes with a low power of the ratio to it, so holding back sets in
# gently, and a wrong capacity or a host tier is made up for.
TOLERATED = 0.14
RESPONSE = 0.25
NEGLIGIBLE = 0.02
THRASHING = 0.25
WASTE_MEMORY = 120  # seconds
# A request under this share of the typical length is not worth holding. Its conversation is admitted once it has grown.
SMALL = 1 / 8
# A conversation has to be admitted again after a pause of this many times the longest usual one.
LAPSE = 10


def seconds_for(tokens: float, worker: Worker) -> float:
    return tokens / (worker.speed or ASSUMED_SPEED)


class Admission:
    def __init__(self, router: Router) -> None:
        self._router = router
        self._conversations = Conversations()
        self._running: OrderedDict[Turn, Worker] = OrderedDict()  # admitted conversations, the last sent at the end
        self._wasted_share, self._wasted_at = 0.0, router.now()

    def arrived(self, turn: Turn, prompt: Any, scope: Hashable, key: str | None, candidates: list[Candidate]) -> None:
        before = self._conversations.take_previous(turn, prompt, scope, key)
        if before is None:
            return
        self._running.pop(before, None)
        now, best = turn.sent_at, max(candidates, key=lambda candidate: candidate.matched, default=None)
        history = min(before.num_tokens, turn.num_tokens)
        is_lost = best is not None and 2 * best.matched < history
        if best is not None and is_lost:
            seconds = seconds_for(history - best.matched, best.worker) / len(candidates)
            self._wasted_share, self._wasted_at = self._waste(now) + seconds / WASTE_MEMORY, now
        if now - before.sent_at > LAPSE * self._conversations.longest_pause or self._is_small(before):
            return
        turn.started_at = before.started_at
        # Conversations grow, so too many may be in already. Then those that have lost their history wait again.
        turn.is_admitted = before.is_admitted and not (is_lost and self._waste(now) > THRASHING)
        if turn.is_admitted:
            self._conversations.remember(turn)  # at once, so that it keeps its place even if this turn is cancelled

    def sent(self, turn: Turn, worker: Worker, now: float, *, is_overdue: bool) -> None:
        """A turn that has waited too long goes without room. Then the next one waits again, from the same place."""
        if not turn.is_admitted:
            turn.is_admitted = not (is_overdue or self._is_small(turn))
            self._conversations.remember(turn)
        turn.sent_at = now
        if turn.is_admitted:
            self._running[turn] = worker
        stale_before = now - self._conversations.longest_pause
        while len(self._running) > MAX_REMEMBERED or next(iter(self._running), turn).sent_at < stale_before:
            self._running.popitem(last=False)

    def with_room(self, turn: Turn, candidates: list[Candidate], now: float) -> list[Candidate]:
        """The candidates that may take this turn now."""
        if (
            turn.is_admitted
            or self._is_small(turn)
            or self._conversations.continuing_share < MOSTLY_CONTINUING
            or (waste := self._waste(now)) < NEGLIGIBLE
        ):
            return candidates
        typical, stale_before = self._conversations.typical_tokens, now - self._conversations.longest_pause
        fill, expected = math.pow(TOLERATED / waste, RESPONSE), max(turn.num_tokens, typical)
        growth: Counter[Worker] = Counter()  # that short conversations still have before them
        for running, worker in self._running.items():
            if running.num_tokens < typical and running.sent_at >= stale_before:
                growth[worker] += int(typical) - running.num_tokens

        def has_room(candidate: Candidate) -> bool:
            worker = candidate.worker
            if worker.capacity is None:
                return True
            held, stale = self._router._held_and_unused(worker, stale_before, worker.capacity)
            room = worker.capacity * fill
            return held - stale + growth[worker] + min(expected - candidate.matched, room) <= room

        return list(filter(has_room, candidates))

    def _is_small(self, turn: Turn) -> bool:
        return turn.num_tokens < SMALL * self._conversations.typical_tokens

    def _waste(self, now: float) -> float:
        return self._wasted_share * math.exp((self._wasted_at - now) / WASTE_MEMORY)
