"""The two halves of a replica's link to the others: sending its updates, and reading theirs."""

import logging
import threading
import time

from radixlib import Router, UpdateError
from radixlib.integrations.redis_sync._store import BEGINNING, Fleet, Position, Store, fleet_of, order_of

logger = logging.getLogger("radixlib.integrations.redis_sync")

RETRY_INTERVAL = 0.5
BLOCK_MILLISECONDS = 100
ENTRIES_PER_READ = 256
MAX_LOGGED_CHARACTERS = 200
# One replica of a fleet stores a snapshot, and trims the stream, after this many seconds or bytes of updates.
SNAPSHOT_INTERVAL = 30.0
SNAPSHOT_AFTER_BYTES = 32 << 20
# For this long a router is taken to be starting: it may still gain workers that the others have long had.
STARTING_SECONDS = 30.0


class Sender:
    """Adds the router's updates to the stream. During an outage they wait in the router, which bounds them."""

    def __init__(self, router: Router, store: Store) -> None:
        self._router, self._store = router, store
        self._unsent = b""
        self.sent_bytes = 0

    def step(self) -> bool:
        self._unsent = self._unsent or self._router.take_updates()
        if self._unsent:
            self._store.append(self._unsent)
            self.sent_bytes += len(self._unsent)
            self._unsent = b""
        return False


class Reader:
    """Applies what is stored, and takes its turn at replacing the stream's past with a snapshot."""

    def __init__(self, router: Router, store: Store, timeout: float) -> None:
        self._router, self._store = router, store
        self._block_ms = max(1, min(BLOCK_MILLISECONDS, int(250 * timeout)))  # well within the socket's timeout
        self._complaint = ""
        self._is_in_step = False
        self._is_snapshot_lost = False
        self._read_to = BEGINNING  # the last entry that was read
        self._snapshot_at = BEGINNING  # the last entry that the stored snapshot covers
        self._bytes_at_snapshot = 0
        self._fleet = fleet_of(())  # as it was when a snapshot was last loaded or due
        self._starting_until = time.monotonic() + STARTING_SECONDS
        self._next_snapshot = time.monotonic() + SNAPSHOT_INTERVAL
        self._next_renewal = self._next_look_at_workers = 0.0
        self.is_warm = threading.Event()
        self.read_bytes = self.snapshots = self.damaged = 0

    def step(self) -> bool:
        was_in_step, self._is_in_step = self._is_in_step, False
        must_load = not was_in_step or self._has_gained_workers()
        if must_load:
            had_read = self._read_to != BEGINNING
            self._is_snapshot_lost |= not self._load_snapshots() and had_read and not was_in_step
        has_more = self._read(self._block_ms if self.is_warm.is_set() and not must_load else None)
        if not has_more:
            self.is_warm.set()
            if self._is_snapshot_due():
                self._store_snapshot(unless_newer_than=self._snapshot_at)
        if time.monotonic() >= self._next_renewal:
            self._store.renew()
            self._next_renewal = time.monotonic() + SNAPSHOT_INTERVAL
        self._is_in_step = True
        return has_more

    def leave(self) -> None:
        """This may be its fleet's last replica, and another fleet's replicas would trim what no snapshot has yet."""
        if self.is_warm.is_set():
            self._read(None)
            if self._read_to != self._snapshot_at:
                self._store_snapshot(unless_newer_than=self._read_to)

    def _read(self, wait_ms: int | None) -> bool:
        """Returns whether there is more."""
        entries = self._store.read(self._read_to, ENTRIES_PER_READ, wait_ms)
        for self._read_to, updates in entries:
            self._apply(updates)
        return len(entries) == ENTRIES_PER_READ

    def _current_fleet(self) -> Fleet:
        return fleet_of(worker.url for worker in self._router.workers)

    def _has_gained_workers(self) -> bool:
        now = time.monotonic()
        if now < self._next_look_at_workers or (now > self._starting_until and self._fleet.workers):
            return False
        self._next_look_at_workers = now + RETRY_INTERVAL
        return not self._current_fleet().workers <= self._fleet.workers

    def _load_snapshots(self) -> bool:
        """Returns whether there is one."""
        fleet = self._current_fleet()
        own_at, snapshots = self._store.position_of(fleet), self._store.snapshots_about(fleet)
        for _, snapshot in snapshots:
            self._apply(snapshot)
        self._fleet, self._snapshot_at, self._bytes_at_snapshot = fleet, own_at, self.read_bytes
        # This may be another server than before, with other entry ids. Reading an entry twice is harmless.
        self._read_to = own_at if self._read_to == BEGINNING else min(self._read_to, own_at, key=order_of)
        return bool(snapshots)

    def _apply(self, updates: bytes) -> None:
        self.read_bytes += len(updates)
        try:
            self._router.apply_updates(updates)
        except UpdateError as error:
            if not self.damaged:
                logger.warning("replica %r skips updates that it cannot read: %s", self._router.replica, error)
            self.damaged += 1

    def _is_snapshot_due(self) -> bool:
        if self._store.has_dropped_updates and time.monotonic() >= self._next_snapshot - SNAPSHOT_INTERVAL + 1:
            return True
        if self._is_snapshot_lost or self.read_bytes - self._bytes_at_snapshot >= SNAPSHOT_AFTER_BYTES:
            return True
        return self._read_to != self._snapshot_at and time.monotonic() >= self._next_snapshot

    def _store_snapshot(self, unless_newer_than: Position) -> None:
        """Not if another replica of the fleet has stored a newer one, or is about to."""
        self._is_snapshot_lost = self._store.has_dropped_updates = False
        self._bytes_at_snapshot = self.read_bytes
        self._next_snapshot = time.monotonic() + SNAPSHOT_INTERVAL
        fleet = self._current_fleet()
        self._snapshot_at = self._store.position_of(fleet)
        if not fleet.workers or order_of(self._snapshot_at) > order_of(unless_newer_than):
            return
        if not self._store.take_turn(fleet, str(self._router.replica)):
            return
        snapshot = self._router.snapshot()
        try:
            # The stream keeps what followed the snapshot before, for replicas that are a little behind.
            self._store.put_snapshot(fleet, self._read_to, snapshot, self._snapshot_at, self._fleet)
        except Exception as error:
            self._store.position_of(fleet)  # if this fails too, it is an outage
            self._complain(cause_of(error), len(snapshot))
        else:
            self._fleet, self._snapshot_at, self._complaint = fleet, self._read_to, ""
            self.snapshots += 1
        self._store.has_dropped_updates = False  # if for the snapshot's own sake

    def _complain(self, cause: str, size: int) -> None:
        if cause != self._complaint:
            self._complaint = cause
            logger.warning(
                "replica %r is in step, but Redis did not take its snapshot of %.1f MB: %s. "
                "Check the ACL, maxmemory, proto-max-bulk-len, client-query-buffer-limit and socket_timeout",
                self._router.replica,
                size / 1e6,
                cause,
            )


def cause_of(error: Exception) -> str:
    """Without the refused command's arguments, which redis-py and Redis quote."""
    cause = str(error).rpartition("of pipeline caused error: ")[2].partition(", with args")[0]
    return cause[:MAX_LOGGED_CHARACTERS]
