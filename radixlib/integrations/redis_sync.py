"""Carries updates between a router and its replicas, on a Redis or Valkey stream. Needs the `redis` extra."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Any, Self

from radixlib import Router, UpdateError
from radixlib._core.arguments import check_number
from radixlib.integrations._extras import needs_extra

with needs_extra("redis"):
    import redis
    from redis.backoff import NoBackoff
    from redis.connection import parse_url
    from redis.retry import Retry

__all__ = ["RedisSync"]

logger = logging.getLogger(__name__)

TIMEOUT = 5.0  # seconds, for a connection or a reply
RETRY_INTERVAL = 0.5
BLOCK_MILLISECONDS = 100
ENTRIES_PER_READ = 256
# One replica stores a snapshot, and trims the stream, after this many seconds or bytes of updates.
SNAPSHOT_INTERVAL = 30.0
SNAPSHOT_AFTER_BYTES = 32 << 20
# The stream's bound while nobody trims it.
MAX_ENTRIES = 100_000
# For this long a router is taken to be starting: it may still gain workers that the others have long had.
STARTING_SECONDS = 30.0

BEGINNING = b"0-0"


class RedisSync:
    """Keeps `router`, which needs a `replica` name, in step with all others that use the same `url` and `key`.

    It first loads what Redis has stored about the router's workers. Its two threads then send and read at most every
    `interval` seconds, so routing never waits for Redis. While Redis is down, the router goes on alone.
    End it with `close`, or use it in a `with` block.
    """

    def __init__(self, router: Router, url: str, *, key: str = "radixlib", interval: float = 0.005) -> None:
        if not isinstance(router, Router):
            raise TypeError(f"router must be a Router, not {type(router).__name__}")
        if router.replica is None:
            raise ValueError("router must have a name as a replica, as in Router(replica='a')")
        if not isinstance(url, str) or not isinstance(key, str):
            raise TypeError(f"url and key must be str, not {type(url).__name__} and {type(key).__name__}")
        self._router = router
        self._interval = check_number(interval, "interval", 0.001, 1)
        self._redis = _client(url)
        self._sender, self._reader = _Sender(router, self._redis, key), _Reader(router, self._redis, key)
        self._lock, self._closing = threading.Lock(), threading.Event()
        self._failing: set[object] = set()
        self._outages = 0
        self._threads = [
            threading.Thread(target=self._repeat, args=(step,), name="radixlib-redis-sync", daemon=True)
            for step in (self._sender.step, self._reader.step)
        ]
        for thread in self._threads:
            thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "closed" if self._closing.is_set() else "connected" if self._is_connected() else "not connected"
        return f"<RedisSync of replica {self._router.replica!r}, {state}>"

    def wait_until_warm(self, timeout: float | None = None) -> bool:
        """Wait until the router has read all that Redis had stored. False if `timeout` seconds pass first."""
        return self._reader.is_warm.wait(timeout)

    def stats(self) -> dict[str, int]:
        """`connected` (1 or 0), and counts: `outages`, `sent_bytes`, `read_bytes`, `snapshots` stored, `damaged`."""
        return {
            "connected": int(self._is_connected()),
            "outages": self._outages,
            "sent_bytes": self._sender.sent_bytes,
            "read_bytes": self._reader.read_bytes,
            "snapshots": self._reader.snapshots,
            "damaged": self._reader.damaged,
        }

    def close(self) -> None:
        """Send the last updates if Redis is up, and stop. The router goes on working."""
        was_connected = not self._failing and not self._closing.is_set()
        self._closing.set()
        for thread in self._threads:
            thread.join()
        if was_connected and not self._failing:
            self._attempt(self._sender.step)
        self._redis.close()

    def _is_connected(self) -> bool:
        return self._reader.is_warm.is_set() and not self._failing and not self._closing.is_set()

    def _repeat(self, step: Callable[[], bool]) -> None:
        pause = 0.0
        while not self._closing.wait(pause):
            pause = self._attempt(step)

    def _attempt(self, step: Callable[[], bool]) -> float:
        """A step returns whether it has more to do at once. This returns the seconds until the next one."""
        try:
            has_more = step()
        except Exception as error:  # whatever it is, the router goes on, and so must the thread
            with self._lock:
                if not self._failing:
                    self._outages += 1
                    logger.warning("replica %r routes alone until Redis is back: %s", self._router.replica, error)
                self._failing.add(step)
            return RETRY_INTERVAL
        if step in self._failing:
            with self._lock:
                self._failing.discard(step)
                if not self._failing:
                    logger.info("replica %r is in step with the others again", self._router.replica)
        return 0 if has_more else self._interval


def _client(url: str) -> Any:
    defaults = {"socket_timeout": TIMEOUT, "socket_connect_timeout": TIMEOUT, "retry": Retry(NoBackoff(), 0)}
    options = {**defaults, **parse_url(url), "protocol": 2, "decode_responses": False}  # type: ignore[no-untyped-call]
    return redis.Redis.from_pool(redis.ConnectionPool(**options))


def _key_of(key: str, part: str) -> str:
    """The braces keep all parts on one node, where a proxy spreads keys over several."""
    return f"{{{key}}}:{part}"


def _order_of(entry_id: bytes) -> list[int]:
    return [int(part) for part in entry_id.split(b"-")]


class _Sender:
    """Adds the router's updates to the stream. During an outage they wait in the router, which bounds them."""

    def __init__(self, router: Router, client: Any, key: str) -> None:
        self._router, self._redis, self._stream = router, client, _key_of(key, "updates")
        self._unsent = b""
        self.sent_bytes = 0

    def step(self) -> bool:
        self._unsent = self._unsent or self._router.take_updates()
        if self._unsent:
            self._redis.xadd(self._stream, {"updates": self._unsent}, maxlen=MAX_ENTRIES)
            self.sent_bytes += len(self._unsent)
            self._unsent = b""
        return False


class _Reader:
    """Applies the stored snapshot and the stream, and takes its turn at replacing the stream's past with a snapshot."""

    def __init__(self, router: Router, client: Any, key: str) -> None:
        self._router, self._redis = router, client
        self._stream, self._snapshot, self._turn = (_key_of(key, part) for part in ("updates", "snapshot", "turn"))
        self._is_in_step = False
        self._is_snapshot_lost = False
        self._read_to: bytes | None = None  # the last entry that was read
        self._snapshot_at = BEGINNING  # the last entry that the stored snapshot covers
        self._bytes_at_snapshot = 0
        self._loaded_urls: set[str] = set()
        self._starting_until = time.monotonic() + STARTING_SECONDS
        self._next_snapshot = time.monotonic() + SNAPSHOT_INTERVAL
        self._next_look_at_workers = 0.0
        self.is_warm = threading.Event()
        self.read_bytes = self.snapshots = self.damaged = 0

    def step(self) -> bool:
        was_in_step, self._is_in_step = self._is_in_step, False
        must_load = not was_in_step or self._has_gained_workers()
        if must_load:
            had_read = self._read_to not in (None, BEGINNING)
            self._is_snapshot_lost |= not self._load_snapshot() and had_read and not was_in_step
        block = BLOCK_MILLISECONDS if self.is_warm.is_set() and not must_load else None
        reply = self._redis.xread({self._stream: self._read_to}, count=ENTRIES_PER_READ, block=block)
        entries = reply[0][1] if reply else []
        for self._read_to, fields in entries:
            self._apply(fields.get(b"updates", b""))
        has_more = len(entries) == ENTRIES_PER_READ
        if not has_more:
            self.is_warm.set()
            if self._is_snapshot_due():
                self._store_snapshot()
        self._is_in_step = True
        return has_more

    def _has_gained_workers(self) -> bool:
        now = time.monotonic()
        if now < self._next_look_at_workers or (now > self._starting_until and self._loaded_urls):
            return False
        self._next_look_at_workers = now + RETRY_INTERVAL
        return any(worker.url not in self._loaded_urls for worker in self._router.workers)

    def _load_snapshot(self) -> bool:
        """Returns whether there is one."""
        urls = {worker.url for worker in self._router.workers}
        position, snapshot = self._redis.hmget(self._snapshot, "position", "updates")
        self._apply(snapshot or b"")
        self._loaded_urls, self._snapshot_at, self._bytes_at_snapshot = urls, position or BEGINNING, self.read_bytes
        # This may be another server than before, with other entry ids. Reading an entry twice is harmless.
        self._read_to = min(self._read_to or self._snapshot_at, self._snapshot_at, key=_order_of)
        return snapshot is not None

    def _apply(self, updates: bytes) -> None:
        self.read_bytes += len(updates)
        try:
            self._router.apply_updates(updates)
        except UpdateError as error:
            if not self.damaged:
                logger.warning("replica %r skips updates that it cannot read: %s", self._router.replica, error)
            self.damaged += 1

    def _is_snapshot_due(self) -> bool:
        if self._is_snapshot_lost or self.read_bytes - self._bytes_at_snapshot >= SNAPSHOT_AFTER_BYTES:
            return True
        return self._read_to != self._snapshot_at and time.monotonic() >= self._next_snapshot

    def _store_snapshot(self) -> None:
        """Unless another replica has just stored one, or is about to."""
        self._is_snapshot_lost, self._bytes_at_snapshot = False, self.read_bytes
        self._next_snapshot = time.monotonic() + SNAPSHOT_INTERVAL
        known_at, self._snapshot_at = self._snapshot_at, self._redis.hget(self._snapshot, "position") or BEGINNING
        if self._snapshot_at not in (known_at, BEGINNING):
            return
        if not self._redis.set(self._turn, self._router.replica, nx=True, px=int(1000 * TIMEOUT)):
            return
        with self._redis.pipeline() as transaction:
            transaction.hset(self._snapshot, mapping={"position": self._read_to, "updates": self._router.snapshot()})
            # The stream keeps what followed the snapshot before, for replicas that are a little behind.
            transaction.xtrim(self._stream, minid=self._snapshot_at, approximate=False)
            transaction.delete(self._turn)
            transaction.execute()
        self._snapshot_at = self._read_to or BEGINNING
        self.snapshots += 1
