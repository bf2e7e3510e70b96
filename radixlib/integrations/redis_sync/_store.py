"""What replicas keep in Redis: one stream of updates, and a snapshot for each fleet that uses the key.

A fleet is a set of workers. Updates about another fleet's workers are ignored, so fleets can share the stream.
"""

import hashlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias, TypeVar

from radixlib._extras import needs_extra

with needs_extra("redis"):
    from redis.exceptions import OutOfMemoryError

_Result = TypeVar("_Result")

TIMEOUT = 5.0  # seconds, for a connection or a reply
# Seconds for which what is stored outlasts the last replica that used it.
LIFETIME = 24 * 3600
# The stream's bound while nobody trims it.
MAX_ENTRIES = 100_000
DIGEST_BYTES = 8

Position: TypeAlias = bytes  # the id of an entry in the stream: Redis's time in milliseconds, a dash and a count
BEGINNING = b"0-0"


class Fleet(NamedTuple):
    """Its snapshot is in the fields `position`, `updates` and `workers` of a hash, each followed by `suffix`."""

    suffix: bytes
    workers: frozenset[bytes]  # the digests of their URLs


def fleet_of(urls: Iterable[str]) -> Fleet:
    workers = frozenset(_digest(url.encode(errors="surrogatepass")) for url in urls)
    return Fleet(b":" + _digest(b"".join(sorted(workers))).hex().encode(), workers)


def order_of(position: Position) -> list[int]:
    return [int(part) for part in position.split(b"-")]


class Store:
    def __init__(self, client: Any, key: str) -> None:
        self._redis = client
        self.has_dropped_updates = False  # to make room; only a new snapshot makes up for them
        # The braces keep all parts on one node, where a proxy spreads keys over several.
        self._stream, self._snapshots, self._turn = (f"{{{key}}}:{part}" for part in ("updates", "snapshot", "turn"))

    def append(self, updates: bytes) -> None:
        def add() -> None:
            with self._redis.pipeline(transaction=False) as commands:
                commands.xadd(self._stream, {"updates": updates}, maxlen=MAX_ENTRIES)
                commands.expire(self._stream, LIFETIME).execute()

        self._making_room(add)

    def read(self, after: Position, count: int, wait_ms: int | None) -> list[tuple[Position, bytes]]:
        reply = self._redis.xread({self._stream: after}, count=count, block=wait_ms)
        return [(position, fields.get(b"updates", b"")) for position, fields in (reply[0][1] if reply else [])]

    def renew(self) -> None:
        with self._redis.pipeline(transaction=False) as commands:
            commands.expire(self._stream, LIFETIME).expire(self._snapshots, LIFETIME).execute()

    def position_of(self, fleet: Fleet) -> Position:
        """The last entry that the fleet's snapshot covers."""
        return self._redis.hget(self._snapshots, b"position" + fleet.suffix) or BEGINNING

    def snapshots_about(self, fleet: Fleet) -> list[tuple[Position, bytes]]:
        """Those that may have one of its workers, the newest first."""
        related = [other for other in self._fleets() if not other.workers or other.workers & fleet.workers]
        found = [
            self._redis.hmget(self._snapshots, b"position" + other.suffix, b"updates" + other.suffix)
            for other in related
        ]
        snapshots = [(position, updates) for position, updates in found if position and updates]
        return sorted(snapshots, key=lambda snapshot: order_of(snapshot[0]), reverse=True)

    def take_turn(self, fleet: Fleet, replica: str) -> bool:
        """Whether no other replica of the fleet is storing a snapshot. `put_snapshot` ends the turn."""
        key = self._turn + fleet.suffix.decode()
        return bool(self._making_room(lambda: self._redis.set(key, replica, nx=True, px=int(1000 * TIMEOUT))))

    def put_snapshot(self, fleet: Fleet, position: Position, snapshot: bytes, keep_from: Position, was: Fleet) -> None:
        """It replaces the snapshots of the workers that the fleet has, or had as `was`, and any that has expired."""
        covered, expired = fleet.workers | was.workers, order_of(position)[0] - 1000 * LIFETIME
        replaced = [
            other
            for other in self._fleets()
            if (other.workers and other.workers <= covered) or order_of(self.position_of(other))[0] < expired
        ]
        parts = {b"position": position, b"updates": snapshot, b"workers": b"".join(fleet.workers)}
        # One command stores all its parts, and what follows only tidies up. So no transaction is needed.
        fields = {part + fleet.suffix: value for part, value in parts.items()}
        self._making_room(lambda: self._redis.hset(self._snapshots, mapping=fields))
        with self._redis.pipeline(transaction=False) as commands:
            for other in replaced:
                if other.suffix != fleet.suffix:
                    commands.hdel(self._snapshots, *(part + other.suffix for part in parts))
            commands.expire(self._snapshots, LIFETIME)
            commands.xtrim(self._stream, minid=keep_from, approximate=False)
            commands.delete(self._turn + fleet.suffix.decode())
            commands.execute()

    def _making_room(self, write: Callable[[], _Result]) -> _Result:
        """While Redis is full, the stream loses its older half. Replicas that are in step have read that already."""
        kept = MAX_ENTRIES
        while True:
            try:
                return write()
            except OutOfMemoryError:
                if not kept:
                    raise
            dropped = 0
            while kept and not dropped:
                kept //= 2
                dropped = self._redis.xtrim(self._stream, maxlen=kept, approximate=False)
            self.has_dropped_updates |= bool(dropped)

    def _fleets(self) -> list[Fleet]:
        """Those that have a snapshot. One that release 0.2 stored has no suffix, and does not list its workers."""
        fields = self._redis.hkeys(self._snapshots)
        suffixes = [field.removeprefix(b"position") for field in fields if field.startswith(b"position")]
        lists = self._redis.hmget(self._snapshots, [b"workers" + suffix for suffix in suffixes]) if suffixes else []
        return [Fleet(suffix, _split(listed or b"")) for suffix, listed in zip(suffixes, lists, strict=True)]


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=DIGEST_BYTES).digest()


def _split(digests: bytes) -> frozenset[bytes]:
    return frozenset(digests[start : start + DIGEST_BYTES] for start in range(0, len(digests), DIGEST_BYTES))
