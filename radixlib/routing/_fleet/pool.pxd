cimport cython
from libc.stdint cimport int32_t, int64_t, uint64_t

from radixlib.routing._fleet.circuit cimport BreakerRule, Outcome
from radixlib.routing._fleet.forecast cimport Forecast
from radixlib.routing._fleet.guard cimport Guard
from radixlib.routing._fleet.share cimport Share
from radixlib.routing._fleet.sticky_keys cimport StickyKeys
from radixlib.routing._fleet.worker cimport Charge, Role, Worker
from radixlib.routing._index.announced cimport Copies
from radixlib.routing._index.chains cimport TextFacts
from radixlib.routing._index.pool_index cimport PoolIndex
from radixlib.routing._index.prompts cimport Prompt


cdef struct Settings:
    double chars_per_token
    double report_ttl
    BreakerRule breaker
    Copies event_copies
    double adapter_load_time
    bint draws_ties  # other routers see the same state, so close choices go by the `Share`, and then by lot


# The request that is being routed. Its router reuses it from call to call.
@cython.final
cdef class Request:
    cdef Prompt prompt
    cdef object source  # the prompt as the caller gave it
    cdef object model
    cdef object namespace
    cdef object routing_key
    cdef str adapter
    cdef str session_id
    cdef TextFacts text  # once it has a tag
    cdef Worker pinned
    cdef bint has_exclusions
    cdef int64_t num_tokens
    cdef double units_per_token  # characters for text, else 1

    cdef inline int64_t to_tokens(self, int64_t length) noexcept:
        """A matched length, rounded down unless it is the whole prompt."""
        return self.num_tokens if length == self.prompt.length else <int64_t>(length / self.units_per_token)


cdef class Pool


# A policy's compiled part, and its state in one pool. As it stands, it picks the candidate with the lowest score.
cdef class Selector:
    cdef int64_t block_size  # of the index that it needs; 0 for none
    cdef int64_t max_size    # of that index; -1 leaves it to the workers' capacities
    cdef bint runs_python
    cdef bint estimates      # whether its routes have an `expected_delay`
    cdef double prefill_rate  # in tokens a second, until first tokens show better
    cdef StickyKeys sticky_keys  # None unless it keeps keys on workers; replicas share them

    # A worker joins, before the pool lists it.
    cdef int add(self, Pool pool, Worker worker) except -1
    cdef int remove(self, Pool pool, Worker worker) except -1
    # The worker's load, reports or candidacy changed.
    cdef void changed(self, Pool pool, Worker worker) noexcept

    # These three change nothing that a later request could tell, apart from drawing random numbers.
    cdef int prepare(self, Pool pool, Request request) except -1
    cdef double score(self, Pool pool, Request request, Worker worker) noexcept
    cdef Worker choose(self, Pool pool, Request request)

    # The choice stands, and the worker is about to be charged.
    cdef int routed(self, Pool pool, Request request, Worker worker) except -1
    # The same for another replica's route, of which there is no request.
    cdef int routed_by_peer(self, Pool pool, Worker worker, const Charge* charge) except -1
    # `cached` is the engine's own count, or -1.
    cdef void prefilled(self, Pool pool, Worker worker, const Charge* charge, int64_t cached) noexcept


# One pool's clone of a policy: all that the compiled router knows of it.
@cython.final
cdef class Binding:
    cdef readonly object template  # the policy that it was cloned from
    cdef Selector selector
    cdef object on_worker_added
    cdef object on_worker_removed
    cdef object on_first_token     # None where the policy does not listen, as is the next
    cdef object on_route_ended


# The workers of one model and role, with their policy's state and their indexes.
@cython.final
cdef class Pool:
    cdef Guard guard
    cdef Settings settings
    cdef Role role
    cdef object model
    cdef list slots            # a worker or None
    cdef list vacant           # slots
    cdef Py_ssize_t size
    cdef Py_ssize_t candidate_count
    cdef list listed           # the candidates, or None until they are asked for
    cdef double next_review    # when a breaker half-opens, a pause ends or a report expires
    cdef bint ignores_backoff  # for a request that would otherwise have no candidate
    cdef int64_t stamp         # routes so far
    cdef int64_t open_routes   # of its present workers, as is the next
    cdef int64_t prefills
    cdef double unstreamed_share  # of recent routes

    cdef Binding policy
    cdef Selector selector     # the policy's
    cdef PoolIndex index
    cdef Forecast forecast
    cdef Share share

    cdef int bind(self, Binding policy) except -1
    cdef int add(self, Worker worker) except -1
    cdef int remove(self, Worker worker) except -1
    # Its engine has restarted.
    cdef int reset(self, Worker worker) except -1
    cdef int apply_events(self, Worker worker, list events) except -1
    cdef void update(self, Worker worker) noexcept
    cdef void review(self) noexcept
    cdef list candidates(self)
    cdef void ignore_backoff(self, bint ignores) noexcept
    # What `selector` chooses if only `workers`, which are some of the candidates, are eligible.
    cdef Worker choose_among(self, Selector selector, Request request, list workers)

    cdef int locate(self, Request request) except -1
    # In tokens, for the request last located.
    cdef int64_t matched(self, Request request, Worker worker) noexcept

    # Fills in the charge and tells the index. Follow it with `open` or `withdraw`.
    cdef int place(self, Request request, Worker worker, Charge* charge) except -1
    # After `place`. If the prompt is to be linked, the charge gets a tag, and the request the session id to send.
    cdef void tag(self, Request request, Worker worker, Charge* charge, uint64_t salt) noexcept
    cdef void withdraw(self, Worker worker, Charge* charge) noexcept
    cdef void open(self, Worker worker, Charge* charge) noexcept
    cdef void first_token(self, Worker worker, Charge* charge, int64_t cached) noexcept
    # The engine's own counts, each or -1.
    cdef void counted(self, Worker worker, const Charge* charge, int64_t prompt_tokens, int64_t cached) noexcept
    # These three say what an open route has shown of its worker. `close` follows.
    cdef void answered(self, Worker worker, const Charge* charge) noexcept
    cdef void unanswered(self, Worker worker, const Charge* charge, bint only_if_overdue) noexcept
    cdef void refused(self, Worker worker, const Charge* charge, double retry_after) noexcept
    cdef void close(self, Worker worker, Charge* charge, Outcome outcome) noexcept

    cdef inline Worker at(self, int32_t slot):
        return <Worker>self.slots[slot]


# Calls a policy's hook about something that has happened already, so its error is logged and not raised.
cdef int notify(object hook, object subject) except -1
