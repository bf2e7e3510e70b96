"""One publisher's numbered batches, put in order: gaps, replays and restarts. It has no socket and no clock."""

import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from radixlib.errors import EventError
from radixlib.events import AllBlocksCleared, EventsMissed, KVEvent
from radixlib.integrations.kv_events import decode_batch

logger = logging.getLogger("radixlib.integrations.subscriber")

# Live batches that wait for a replay, and replayed ones that may still arrive live. Engines keep 10,000 by default.
MAX_REMEMBERED = 2**14
COUNTS = ("batches", "gaps", "replayed", "losses", "restarts", "silences", "errors", "unknown_media")


@dataclass
class Replay:
    """A request for every batch from `start`, the last one applied: if that differs, the engine has restarted."""

    start: int
    start_was_applied: bool
    for_gap: bool
    answered: bool = False
    advanced: bool = False


class Sequence:
    """Its owner sends `replay` to the engine whenever that is a new object, and reports what comes back."""

    def __init__(self, worker: str, apply: Callable[[str, list[KVEvent]], None], *, can_replay: bool) -> None:
        self.replay: Replay | None = None
        self.counts = dict.fromkeys(COUNTS, 0)
        self.is_silent = False
        self.expected = 0
        self._worker = worker
        self._apply = apply
        self._can_replay = can_replay
        self._last_live = -1
        self._digests: deque[int] = deque(maxlen=MAX_REMEMBERED)  # of the batches just before `expected`
        self._waiting: deque[tuple[int, bytes]] = deque()

    def begin(self) -> None:
        """What an earlier subscription left behind is out of date. This also tells a router to tag its prompts."""
        self._forget()

    def on_live(self, number: int, payload: bytes) -> None:
        self.is_silent = False
        if len(self._waiting) < MAX_REMEMBERED:  # one that is dropped here is a gap like any other
            self._waiting.append((number, payload))
        if len(self._waiting) == 1:
            self._drain()

    def ask(self) -> None:
        """Start a replay, unless one is running. In a silence, only that finds a restart or a lost last batch."""
        if self._can_replay and self.replay is None:
            for_gap = bool(self._waiting) and self._waiting[0][0] > self.expected
            self.replay = Replay(self.expected - bool(self._digests), bool(self._digests), for_gap)

    def on_replayed(self, number: int, payload: bytes) -> None:
        replay = self.replay
        assert replay is not None
        is_first, replay.answered, self.is_silent = not replay.answered, True, False
        if self._digest_of(number) not in (None, hash(payload)):
            self._start_over()
        elif number > self.expected and not is_first:  # the engine's socket drops what it cannot send at once
            self.on_replay_end(complete=False)
        elif number >= self.expected:
            self._skip_to(number)
            self._take(payload)
            self.counts["replayed"] += 1
            replay.advanced = True

    def on_replay_end(self, *, complete: bool) -> None:
        replay, self.replay = self.replay, None
        assert replay is not None
        self.is_silent &= not complete
        if complete and not replay.answered and replay.start_was_applied and not replay.for_gap:
            self._start_over()  # it has not reached a number that it sent before
        elif replay.for_gap and not replay.advanced:
            self._skip_to(self._waiting[0][0])
        elif replay.advanced and not complete:
            self.ask()
        self._drain(counted=True)

    def on_silence(self) -> None:
        """The engine is gone or hung. If it comes back, it is followed as from a new subscription."""
        if not self.is_silent:
            self.is_silent = True
            self.counts["silences"] += 1
            if self.counts["batches"]:
                logger.warning("%s: forgetting what it holds, since its engine has gone silent", self._worker)
            else:
                logger.warning("%s: no answer; its engine is not up yet, or an endpoint is wrong", self._worker)
            self._forget()
            self.expected, self.replay, self._last_live = 0, None, -1

    def note_error(self, what: str) -> None:
        self.counts["errors"] += 1
        if self.counts["errors"].bit_count() == 1:  # a fault in every batch must not flood the log
            logger.warning("%s: %s (error %d)", self._worker, what, self.counts["errors"])

    def _drain(self, counted: bool = False) -> None:
        """`counted` says that a gap before the first waiting batch is not news."""
        while self._waiting:
            number, payload = self._waiting[0]
            if number < self.expected and (digest := self._digest_of(number)) != hash(payload):
                if number <= self._last_live:
                    self._restart()
                elif digest is not None:
                    self._start_over()
                    return
                else:  # a replay has overtaken it, or else the engine has restarted: the next replay tells which
                    self.ask()
            if number > self.expected:
                self.counts["gaps"] += bool(self._digests) and not counted
                if self._can_replay:
                    self.ask()
                    return
                self._skip_to(number)
            if number == self.expected:
                self._take(payload)
            while len(self._digests) > self.expected - number:  # live numbers only rise
                self._digests.popleft()
            self._waiting.popleft()
            self._last_live, counted = number, False

    def _digest_of(self, number: int) -> int | None:
        behind = self.expected - number
        return self._digests[-behind] if 0 < behind <= len(self._digests) else None

    def _take(self, payload: bytes) -> None:
        try:
            batch = decode_batch(payload)
            events = batch.events
            if batch.unknown_media and not self.counts["unknown_media"]:
                logger.warning("%s: skipping events of the unknown medium %.40r", self._worker, batch.unknown_media[0])
            self.counts["unknown_media"] += len(batch.unknown_media)
        except (EventError, MemoryError) as error:
            self.note_error(f"forgetting what it holds, since batch {self.expected} cannot be read: {error}")
            events = [EventsMissed()]
        self._send(events)
        self._digests.append(hash(payload))
        self.expected += 1
        self.counts["batches"] += 1

    def _skip_to(self, number: int) -> None:
        if number <= self.expected:
            return
        if self._digests:
            self.counts["losses"] += 1
            message = "%s: forgetting what it holds, since batches %d to %d are lost"
            logger.warning(message, self._worker, self.expected, number - 1)
            self._forget()
        else:
            logger.info("%s: starting at batch %d; blocks that it stored earlier stay unknown", self._worker, number)
        self.expected = number

    def _restart(self) -> None:
        self.counts["restarts"] += 1
        logger.warning("%s: forgetting what it holds, since it has restarted", self._worker)
        self._forget(AllBlocksCleared())
        self.expected, self.replay, self._last_live = 0, None, -1

    def _start_over(self) -> None:
        """For a restart that a replay showed. What waits may be from before it; if not, it is replayed too."""
        self._restart()
        self._waiting.clear()
        self.ask()

    def _forget(self, why: KVEvent | None = None) -> None:
        self._digests.clear()
        self._send([why or EventsMissed()])

    def _send(self, events: list[KVEvent]) -> None:
        try:
            self._apply(self._worker, events)
        except Exception as error:  # such as a worker that has left the router; the other workers' events go on
            self.note_error(f"its events were not applied: {error!r}")
            with suppress(Exception):  # a removal may have been missed
                self._apply(self._worker, [EventsMissed()])
