"""A router as one replica among others: taking its updates, applying theirs, and the names that they share."""

import os
from collections import OrderedDict

cimport cython
from cpython.buffer cimport PyObject_CheckBuffer
from libc.stdint cimport uint64_t

from radixlib._core.arguments cimport brief, check_int
from radixlib.routing._fleet.fleet cimport Fleet
from radixlib.routing._fleet.guard cimport process_token
from radixlib.routing._fleet.pool cimport Pool
from radixlib.routing._fleet.sticky_keys cimport Assignment, StickyKeys
from radixlib.routing._fleet.worker cimport Worker, check_name, check_url
from radixlib.routing._index.pool_index cimport PoolIndex
from radixlib.routing._index.prompts cimport digest_text
from radixlib.routing._index.sent cimport SHARED_BLOCK_SIZE, SentIndex
from radixlib.routing._replicas.journal cimport Journal
from radixlib.routing._replicas.peers cimport Peer, Peers
from radixlib.routing._replicas.snapshot cimport prompts_of, snapshot_of
from radixlib.routing._replicas.wire cimport (
    HELD,
    NAME,
    START,
    STICKY_KEY,
    BatchHead,
    Held,
    Name,
    PromptHead,
    RecordHead,
    Start,
    StickyKey,
    check_updates,
)

from radixlib.errors import RadixError


cdef Py_ssize_t MAX_NAMES = 250_000
SNAPSHOT_BYTES = 32 << 20


@cython.final
cdef class Replica:
    cdef readonly object name
    cdef Fleet fleet
    cdef Journal journal  # None without a name
    cdef Peers peers
    cdef uint64_t life    # tells this router from earlier ones of the same name
    cdef object names     # URLs by a name's digest, the least recently used first

    def __cinit__(self, Fleet fleet not None, name):
        self.name = check_name(name, "replica", True)
        if self.name == "":
            raise ValueError("replica must be a name or None, not ''")
        if fleet.alarm is not None:
            raise RadixError("the router is already initialised")
        self.fleet, self.names = fleet, OrderedDict()
        self.peers = fleet.alarm = Peers(fleet)
        if name is not None:
            self.journal = fleet.recorder = Journal()
            self.life = int.from_bytes(os.urandom(8))
            fleet.settings.draws_ties = True
            self.peers.own_name = digest_text(self.name)
            fleet.random_state ^= self.peers.own_name  # replicas that share a seed must not share their draws

    def take_updates(self):
        if self.journal is None:
            return b""
        self.fleet.enter()
        try:
            return self.journal.take(self.peers.own_name, sender(self), self.fleet.now)
        finally:
            self.fleet.leave()

    def apply_updates(self, updates):
        if type(updates) is not bytes:
            if not PyObject_CheckBuffer(updates):
                raise TypeError(f"updates must be bytes, not {brief(updates)}")
            updates = memoryview(updates).tobytes()
        check_updates(<bytes>updates)
        cdef const char* data = <bytes>updates
        cdef const char* end = data + len(<bytes>updates)
        self.fleet.enter_bound()
        try:
            while data < end:
                if self.journal is None or (<const BatchHead*>data).sender != sender(self):
                    apply_batch(self, <const BatchHead*>data)
                data += (<const BatchHead*>data).size
        finally:
            self.fleet.leave()

    def snapshot(self, max_bytes):
        cdef size_t room = check_int(max_bytes, "max_bytes", 1024, 1 << 30)
        self.fleet.enter_bound()
        try:
            return snapshot_of(self.fleet, self.names, room)
        finally:
            self.fleet.leave()

    def remember(self, name, url):
        cdef uint64_t digest = digest_of_name(name)
        cdef Worker worker
        url = check_url(url, "url")
        self.fleet.enter()
        try:
            worker = self.fleet.workers.get(url)
            if worker is not None:
                keep_name(self, digest, worker)
                if self.journal is not None:
                    self.journal.named(digest, worker.digest)
        finally:
            self.fleet.leave()

    def recall(self, name):
        digest = digest_of_name(name)
        self.fleet.enter()
        try:
            url = self.names.get(digest)
            if url not in self.fleet.workers:
                return None
            self.names.move_to_end(digest)
            return url
        finally:
            self.fleet.leave()


cdef inline uint64_t sender(Replica replica) noexcept:
    """A forked child is a replica of its own."""
    return (replica.life ^ process_token()) | 1


cdef uint64_t digest_of_name(object name) except? 0:
    if not isinstance(name, str):
        raise TypeError(f"name must be a str, not {brief(name)}")
    return digest_text(str.__str__(name))


cdef int keep_name(Replica replica, object digest, Worker worker) except -1:
    replica.names[digest] = worker.url
    replica.names.move_to_end(digest)
    if len(replica.names) > MAX_NAMES:
        replica.names.popitem(last=False)
    return 0


cdef int apply_batch(Replica replica, const BatchHead* batch) except -1:
    """A snapshot may be older than what the router knows, so what it adds counts as the oldest, and fills free room."""
    cdef Peer peer = replica.peers.sender_of(batch) if batch.sender else None
    cdef const char* place = <const char*>(batch + 1)
    cdef const RecordHead* record
    while place < <const char*>batch + batch.size:
        record = <const RecordHead*>place
        place += record.size
        if record.kind == START and record.detail:
            ready_index(replica, (<const Start*>record).route.worker, <const PromptHead*>(<const Start*>record + 1))
        if record.kind == HELD:
            ready_index(replica, (<const Held*>record).worker, <const PromptHead*>(<const Held*>record + 1))
            restore_prompt(replica, <const Held*>record)
        elif record.kind == STICKY_KEY:
            adopt_key(replica.fleet, <const StickyKey*>record, peer is None)
        elif record.kind == NAME:
            adopt_name(replica, <const Name*>record, peer is None)
        elif peer is not None:
            replica.peers.apply(peer, batch, record)
    return 0


cdef int ready_index(Replica replica, uint64_t worker_digest, const PromptHead* prompt) except -1:
    """Digests cannot enter an exact index. So the first that come turn it into one of blocks, with what it holds."""
    cdef Worker worker = replica.fleet.by_digest.get(worker_digest)
    if worker is None:
        return 0
    cdef PoolIndex index = (<Pool>worker.pool).index
    if index.sent is None or index.sent.shared is index.sent.symbols:
        return 0
    if prompt.block != index.sent.shared.blocks[prompt.space & 1]:
        return 0
    cdef bytes held = prompts_of(<Pool>worker.pool)
    index.adopt(index.new_sent(SHARED_BLOCK_SIZE), index.block_size, index.max_size)
    return apply_batch(replica, <const BatchHead*><const char*>held)


cdef int restore_prompt(Replica replica, const Held* record) except -1:
    cdef Worker worker = replica.fleet.by_digest.get(record.worker)
    if worker is None or (<Pool>worker.pool).index.sent is None:
        return 0
    cdef Pool pool = <Pool>worker.pool
    cdef SentIndex sent = pool.index.sent
    while sent.trim_all():
        pass
    if sent.has_room(worker.slot) and replica.peers.locate(pool.index, &record.head, sizeof(Held)):
        sent.restore(worker.slot, replica.fleet.now - record.age)
        pool.stamp = max(pool.stamp, sent.last_stamp)
    return 0


cdef int adopt_name(Replica replica, const Name* record, bint is_restored) except -1:
    cdef Worker worker = replica.fleet.by_digest.get(record.worker)
    if worker is None:
        return 0
    if not is_restored:
        keep_name(replica, record.name, worker)
    elif len(replica.names) < MAX_NAMES and record.name not in replica.names:
        replica.names[record.name] = worker.url
        replica.names.move_to_end(record.name, last=False)
    return 0


cdef int adopt_key(Fleet fleet, const StickyKey* record, bint is_restored) except -1:
    """Of two versions of a key, every replica keeps the same one, in whichever order it hears of them."""
    cdef Worker home = fleet.by_digest.get(record.home), standby = fleet.by_digest.get(record.standby)
    if home is None:
        home, standby = standby, None
    if home is None or (standby is not None and standby.pool is not home.pool):
        return 0
    cdef StickyKeys keys = (<Pool>home.pool).selector.sticky_keys
    if keys is None:
        return 0
    cdef double used_at = fleet.now - record.age
    cdef Assignment known = keys.restore(record.key, used_at) if is_restored else keys.use(record.key, fleet.now)
    if known is None:
        return 0
    if known.home is not None and (known.home.pool is not None or known.standby is not None):
        if (record.moves, record.home, record.standby) <= (known.moves, known.home.digest, digest_of(known.standby)):
            return 0
    return keys.assign(known, home, standby, record.moves)


cdef inline uint64_t digest_of(Worker worker) noexcept:
    return worker.digest if worker is not None else 0
