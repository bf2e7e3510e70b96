"""Carries updates between a router and its replicas, on a Redis or Valkey stream. Needs the `redis` extra."""

import logging
import threading
from collections.abc import Callable
from typing import Any, Self

from radixlib import Router
from radixlib._core.arguments import check_number
from radixlib._extras import needs_extra
from radixlib.integrations.redis_sync import _stream
from radixlib.integrations.redis_sync._store import TIMEOUT, Store

with needs_extra("redis"):
    import redis
    from redis.backoff import NoBackoff
    from redis.connection import parse_url
    from redis.retry import Retry

__all__ = ["RedisSync"]

logger = logging.getLogger(__name__)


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
        self._timeout: float = self._redis.connection_pool.connection_kwargs["socket_timeout"]
        store = Store(self._redis, key)
        self._sender, self._reader = _stream.Sender(router, store), _stream.Reader(router, store, self._timeout)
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
        """Send the last updates and a snapshot if Redis is up, and stop. The router goes on working."""
        was_connected = not self._failing and not self._closing.is_set()
        self._closing.set()
        for thread in self._threads:
            thread.join()
        if was_connected and not self._failing:
            self._attempt(self._leave)
        self._redis.close()

    def _leave(self) -> bool:
        self._sender.step()
        self._reader.leave()
        return False

    def _is_connected(self) -> bool:
        return self._reader.is_warm.is_set() and not self._failing and not self._closing.is_set()

    def _explain(self, error: Exception) -> str:
        cause = _stream.cause_of(error)
        if isinstance(error, redis.ResponseError | redis.AuthenticationError):
            return f"because Redis refuses it: {cause}"
        if isinstance(error, redis.TimeoutError):
            return f"until Redis answers within the socket_timeout of {self._timeout:g} s: {cause}"
        return f"until Redis is back: {cause}"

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
                    logger.warning("replica %r routes alone %s", self._router.replica, self._explain(error))
                self._failing.add(step)
            if isinstance(error, redis.ReadOnlyError):  # after a failover, the same address leads to the new primary
                self._redis.connection_pool.disconnect(inuse_connections=False)
            return _stream.RETRY_INTERVAL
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
