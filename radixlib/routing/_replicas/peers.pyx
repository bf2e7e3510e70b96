"""Applying other replicas' routes, which may be heard of late, twice, out of order or never."""

import logging

cimport cython
from libc.math cimport INFINITY, fabs
from libc.stdint cimport UINT32_MAX, int32_t, uint8_t, uint32_t
from libc.string cimport memset

from radixlib.routing._fleet.circuit cimport UNKNOWN
from radixlib.routing._fleet.pool cimport Pool
from radixlib.routing._fleet.worker cimport PREFILL
from radixlib.routing._index.chains cimport TextFacts
from radixlib.routing._index.holdings cimport Placement
from radixlib.routing._index.sent cimport SentIndex
from radixlib.routing._replicas.wire cimport (
    ANSWERED,
    COUNTS,
    DROPPED,
    END,
    FIRST_TOKEN,
    MAX_LISTED,
    OPEN_ROUTES,
    START,
    TAG,
    UNSTREAMED,
    WITHDRAWN,
    End,
    EngineCounts,
    Fate,
    FirstToken,
    Listed,
    PromptHead,
    RouteFacts,
    Start,
    read_prompt,
)


# What has been heard of a route.
cdef enum:
    STARTED = 1
    PREFILLED = 2
    ENDED = 4
    NOT_SERVED = 8

# A start that comes this many routes late is ignored, since it may be a repeat.
cdef uint64_t REMEMBERED_ROUTES = 16384
cdef Py_ssize_t MAX_PEERS = 1024
# The seconds of silence after which a replica's routes are dropped.
cdef double EXPIRY = 10
# A first token teaches a worker's speed only if its delay here and at its own router agree to within this many
# seconds, plus this share. They do not when a backlog of updates is read at once.
cdef double JITTER = 0.05
cdef double JITTER_SHARE = 0.25

cdef object logger = logging.getLogger("radixlib.routing")


@cython.final
cdef class PeerRoute:
    pass


@cython.final
cdef class Peer:
    def __cinit__(self, uint64_t name):
        self.name, self.routes, self.heard, self.heard_at = name, {}, bytearray(REMEMBERED_ROUTES), -INFINITY


@cython.final
cdef class Peers(Deferred):
    def __cinit__(self, Fleet fleet not None):
        self.fleet, self.peers = fleet, {}

    cdef int run(self) except -1:
        cdef set names = set()
        cdef double alarm_at = INFINITY
        cdef Peer peer
        for peer in self.peers.values():
            if is_silent(self, peer):
                drop_routes(self, peer, ())
            else:
                alarm_at = min(alarm_at, peer.heard_at + EXPIRY)
                names.add(peer.name)
        names.discard(self.own_name)
        self.fleet.replica_rank = sum([name < self.own_name for name in names])
        self.fleet.other_replicas, self.fleet.alarm_at = len(names), alarm_at
        return 0

    cdef Peer sender_of(self, const BatchHead* batch):
        cdef Peer peer = self.peers.get(batch.sender)
        if peer is None:
            if len(self.peers) == MAX_PEERS:
                forget_longest_silent(self)
            peer = self.peers[batch.sender] = Peer(batch.name)
        cdef bint was_silent = is_silent(self, peer)
        peer.sequence, peer.heard_at = max(peer.sequence, batch.sequence), self.fleet.now
        if was_silent:
            self.run()
        return peer

    cdef int apply(self, Peer peer, const BatchHead* batch, const RecordHead* record) except -1:
        if record.kind == START:
            hear_start(self, peer, <const Start*>record, batch.sequence < peer.listed_in)
        elif record.kind == UNSTREAMED:
            peer.unstreamed = (<const End*>record).number
        elif record.kind == TAG:
            peer.tag = (<const Tag*>record)[0]
        elif record.kind == COUNTS:
            hear_counts(peer, <const EngineCounts*>record)
        elif record.kind == FIRST_TOKEN:
            hear_first_token(self, peer, <const FirstToken*>record)
        elif record.kind == END:
            note(peer, (<const End*>record).number, ENDED | (NOT_SERVED if record.detail == WITHDRAWN else 0))
            route = peer.routes.pop((<const End*>record).number, None)
            if route is not None:
                close(self, <PeerRoute>route, <Fate>record.detail)
        elif record.kind == OPEN_ROUTES and batch.sequence == peer.sequence:
            peer.listed_in = batch.sequence
            hear_list(self, peer, <const Listed*>(record + 1), (record.size - sizeof(RecordHead)) // sizeof(Listed))
        return 0

    cdef bint locate(self, PoolIndex index, const RecordHead* record, size_t offset) except -1:
        cdef const PromptHead* prompt = <const PromptHead*>(<const char*>record + offset)
        cdef SentIndex sent = index.sent
        if sent is None or not record.detail:
            return False
        if not read_prompt(prompt, record.detail, sent.symbols):
            if not self.has_warned:
                self.has_warned = True
                logger.warning("another replica's prompts are ignored, since its block_size or chars_per_token differs")
            return False
        sent.locate(prompt.space if prompt.space else None)
        index.seals_openings, index.matched_elsewhere = True, False
        index.has_short_openings |= sent.symbols.count < sent.symbols.blocks[sent.symbols.is_text]
        return True


cdef inline bint is_silent(Peers peers, Peer peer) noexcept:
    return peers.fleet.now >= peer.heard_at + EXPIRY


cdef int note(Peer peer, uint64_t number, int news) noexcept:
    """Returns what had been heard of the route before, or -1 if that is forgotten."""
    cdef uint8_t* heard = peer.heard
    cdef uint64_t first = (peer.highest + 1) % REMEMBERED_ROUTES, count
    if number > peer.highest:
        count = min(number - peer.highest, REMEMBERED_ROUTES)
        memset(heard + first, 0, min(count, REMEMBERED_ROUTES - first))
        memset(heard, 0, count - min(count, REMEMBERED_ROUTES - first))
        peer.highest = number
    elif peer.highest - number >= REMEMBERED_ROUTES:
        return -1
    cdef int before = heard[number % REMEMBERED_ROUTES]
    heard[number % REMEMBERED_ROUTES] |= news
    return before


cdef int hear_start(Peers peers, Peer peer, const Start* record, bint was_listed_since) except -1:
    cdef Worker worker = peers.fleet.by_digest.get(record.route.worker)
    if worker is None:  # it is not noted, so that a repeat counts once the worker has been added
        return 0
    cdef int heard = note(peer, record.route.number, STARTED)
    if heard < 0 or heard & (STARTED | NOT_SERVED):
        return 0
    cdef Pool pool = <Pool>worker.pool
    cdef Placement placement = Placement(0, 0, 0, False)
    cdef PeerRoute route = peer.routes.get(record.route.number)
    cdef bint is_located = peers.locate(pool.index, &record.head, sizeof(Start))
    if is_located:
        pool.index.insert(worker.slot, pool.stamp + 1, peers.fleet.now, &placement)
    pool.stamp += 1
    pool.share.routed_by_peer(record.route.uncached, peers.fleet.now)
    if route is None and not heard & ENDED and not was_listed_since:
        route = open_route(peers, peer, worker, &record.route)
    if route is None or route.worker is not worker or not route.charge.is_open:
        pool.index.confirm(worker.slot, &placement)
        return 0
    route.charge.placement = placement
    if is_located and peer.tag.number == record.route.number and peer.tag.tag and not route.charge.tag:
        follow_tag(pool, route, &peer.tag)
    pool.index.trim()
    if heard & PREFILLED:
        pool.index.confirm(worker.slot, &route.charge.placement)
        end_prefill(peers, route, -1, False)
    return 0


cdef void follow_tag(Pool pool, PeerRoute route, const Tag* tag) noexcept:
    cdef Charge* charge = &route.charge
    cdef int64_t hit = charge.tokens - charge.uncached
    cdef int32_t slot = route.worker.slot
    if pool.index.tagged is None or not pool.index.tagged.wants_tag(slot):
        return
    if pool.index.sent.symbols.count != pool.index.sent.symbols.depth_within(tag.length, True):
        return  # the prompt was too long to be told in full
    cdef TextFacts facts = TextFacts(tag.length, tag.tail, charge.tokens, hit, 0, 0, 0, 0)
    pool.index.tagged.is_matched = False
    if pool.index.tagged.open(slot, tag.tag, facts, charge.placement, pool.guard.now, True):
        charge.tag = tag.tag


cdef int hear_counts(Peer peer, const EngineCounts* record) except -1:
    cdef PeerRoute route = peer.routes.get(record.number)
    if route is not None and route.worker.pool is not None:
        (<Pool>route.worker.pool).counted(route.worker, &route.charge, as_count(record.prompt), as_count(record.cached))
    return 0


cdef inline int64_t as_count(uint32_t count) noexcept:
    return count if count <= 1 << 30 else -1


cdef int hear_first_token(Peers peers, Peer peer, const FirstToken* record) except -1:
    note(peer, record.number, PREFILLED)
    cdef PeerRoute route = peer.routes.get(record.number)
    if route is not None:
        end_prefill(
            peers,
            route,
            -1 if record.cached == UINT32_MAX else min(<int64_t>record.cached, route.charge.tokens),
            fabs(peers.fleet.now - route.charge.started - record.waited) <= JITTER + JITTER_SHARE * record.waited
            and peers.fleet.now > route.charge.started,
        )
    return 0


cdef int hear_list(Peers peers, Peer peer, const Listed* listed, size_t count) except -1:
    """These are all the routes that the peer has open."""
    cdef PeerRoute route
    cdef Worker worker
    cdef int heard
    cdef size_t i
    drop_routes(peers, peer, {listed[i].route.number for i in range(count)})
    for i in range(count):
        heard = note(peer, listed[i].route.number, PREFILLED if listed[i].has_first_token else 0)
        route = peer.routes.get(listed[i].route.number)
        if route is None and (heard < 0 or not heard & ENDED):
            worker = peers.fleet.by_digest.get(listed[i].route.worker)
            if worker is not None and not (worker.kind == PREFILL and listed[i].has_first_token):
                (<Pool>worker.pool).stamp += 1
                route = open_route(peers, peer, worker, &listed[i].route)
        if route is not None and listed[i].has_first_token:
            end_prefill(peers, route, -1, False)
    return 0


cdef int drop_routes(Peers peers, Peer peer, object kept) except -1:
    for number in [number for number in peer.routes if number not in kept]:
        close(peers, peer.routes.pop(number), DROPPED)
    return 0


cdef int forget_longest_silent(Peers peers) except -1:
    sender = min([((<Peer>peer).heard_at, sender) for sender, peer in peers.peers.items()])[1]
    return drop_routes(peers, peers.peers.pop(sender), ())


# What a peer's route does to its worker


cdef PeerRoute open_route(Peers peers, Peer peer, Worker worker, const RouteFacts* facts):
    """It takes the pool's latest stamp. None past the limit of open routes."""
    if peers.open_routes >= MAX_LISTED:
        return None
    cdef Pool pool = <Pool>worker.pool
    cdef PeerRoute route = PeerRoute.__new__(PeerRoute)
    cdef Charge* charge = &route.charge
    route.worker, charge.tokens, charge.uncached, charge.is_peers = worker, facts.tokens, facts.uncached, True
    charge.started, charge.stamp, charge.is_unstreamed = peers.fleet.now, pool.stamp, facts.number == peer.unstreamed
    pool.selector.routed_by_peer(pool, worker, charge)
    peer.routes[facts.number] = route
    pool.open(worker, charge)
    peers.fleet.totals.load += 1
    peers.open_routes += 1
    return route


cdef void end_prefill(Peers peers, PeerRoute route, int64_t cached, bint is_timed) noexcept:
    cdef Worker worker = route.worker
    if not route.charge.in_prefill:
        return
    route.charge.is_untimed = not is_timed
    if worker.pool is not None:
        (<Pool>worker.pool).first_token(worker, &route.charge, cached)
    elif worker.kind == PREFILL:
        worker.discharge(&route.charge)
        peers.fleet.note_drained(worker)
    else:
        worker.end_prefill(&route.charge)
    peers.fleet.totals.load -= not route.charge.is_open


cdef void close(Peers peers, PeerRoute route, Fate fate) noexcept:
    cdef Worker worker = route.worker
    cdef Pool pool = <Pool>worker.pool
    cdef Charge* charge = &route.charge
    peers.fleet.totals.load -= charge.is_open
    peers.open_routes -= 1
    if pool is None:
        worker.discharge(charge)
        peers.fleet.note_drained(worker)
        return
    if fate == WITHDRAWN:
        pool.withdraw(worker, charge)
        worker.refund(charge)
    elif fate == ANSWERED and charge.in_prefill:
        pool.answered(worker, charge)
    pool.close(worker, charge, UNKNOWN)
