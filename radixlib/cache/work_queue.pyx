# cython: boundscheck=True
# The engine's functions may change the queue in mid-call, so places in its lists are checked.
"""The order in which an engine computes prompts: the least uncached work first, with ageing."""

from collections import OrderedDict
from itertools import islice
from types import GenericAlias

cimport cython
from libc.stdint cimport INT64_MIN, int64_t

from radixlib._core.arguments cimport brief, check_int


# Each token that the engine computes brings all that wait forward by this much work. So later arrivals pass a request
# only until the engine has done twenty times that request's own work.
cdef double AGEING = 0.05
# The position at which attention makes a token cost twice what the first does, as for a model of 70B.
cdef double ATTENTION_LENGTH = 58_000
# The most requests that are looked up again after a step, and the most cached tokens for each that the step computed.
cdef Py_ssize_t LOOKUPS = 4
cdef double LOOKUP_TOKENS = 4


@cython.final
@cython.internal
cdef class Entry:
    """A request's rank, as of its last look-up."""

    cdef object request
    cdef int64_t priority
    cdef double tokens_before  # that the engine had computed when the request came
    cdef int64_t number
    cdef double work
    cdef int64_t done
    cdef int64_t left

    cdef inline bint is_before(self, Entry other) noexcept:
        if self.priority != other.priority:
            return self.priority > other.priority
        return self.work < other.work or (self.work == other.work and self.number < other.number)


cdef class WorkQueue:
    """The requests that wait in an engine, least work first, and the share of a step that each prompt gets.

    `progress(request)` returns how many of the request's tokens are cached or computed, and how many it has in all.
    `follows(waiting, begun)` says whether a waiting request needs the very tokens that a half-computed one computes
    next. It then does not overtake, since both would compute them. Time is counted in the engine's tokens, so all
    ranks of an engine agree. One thread uses a queue.
    """

    cdef object progress
    cdef object follows
    cdef double tokens_done
    cdef int64_t added
    cdef dict arrivals    # by request, until it finishes
    cdef list in_order    # the entries of those that wait
    cdef object waiting   # the same by request. The one that was looked up longest ago is first.

    def __cinit__(self, progress, follows=None):
        if not callable(progress):
            raise TypeError(f"progress must be a function, not {brief(progress)}")
        if follows is not None and not callable(follows):
            raise TypeError(f"follows must be a function or None, not {brief(follows)}")
        self.progress, self.follows = progress, follows
        self.arrivals, self.in_order, self.waiting = {}, [], OrderedDict()

    @classmethod
    def __class_getitem__(cls, item, /):
        return GenericAlias(cls, item)

    def __len__(self):
        return len(self.in_order)

    def __contains__(self, request):
        return request in self.waiting

    def __iter__(self):
        return iter([(<Entry>entry).request for entry in self.in_order])

    def knows(self, request):
        """Whether it was added, and has not finished."""
        return request in self.arrivals

    def add(self, request, priority=0):
        """A higher `priority` goes first, whatever its work. A request that comes back keeps the age that it has."""
        cdef Entry arrival = Entry.__new__(Entry), earlier = self.arrivals.get(request)
        arrival.request, arrival.priority = request, check_int(priority, "priority", INT64_MIN)
        if earlier is None:
            self.added += 1
            arrival.tokens_before, arrival.number = self.tokens_done, self.added
        else:
            arrival.tokens_before, arrival.number = earlier.tokens_before, earlier.number
        cdef Entry entry = look_up(self, arrival)
        self.arrivals[request] = entry
        file(self, entry)

    def first(self):
        """Raises `IndexError` if none waits."""
        return (<Entry>self.in_order[0]).request

    def start(self, request):
        """The request no longer waits, if it did. Its age is kept until `finish`."""
        take_out(self, request)

    def finish(self, request):
        """Forget the request, whether it waits or runs."""
        take_out(self, request)
        self.arrivals.pop(request, None)

    def plan(self, begun, budget, admit, *, chunk=None):
        """Share a step's `budget` of tokens among the half-computed prompts and the waiting ones, best first.

        `admit(request)` is asked before a waiting request gets its share, and may `start` it. Once it refuses, the
        rest goes to the prompts that have begun. No share is larger than `chunk`.
        """
        cdef int64_t left = check_int(budget, "budget")
        cdef int64_t most = left if chunk is None else check_int(chunk, "chunk", 1)
        cdef dict shares = {}
        cdef list rest = []
        cdef Entry entry, waiting
        cdef Py_ssize_t place = 0
        for request in begun:
            entry = look_up(self, arrival_of(self, request))
            rest.insert(place_of(rest, entry), entry)
        while left and place < len(self.in_order):
            waiting = self.in_order[place]
            for entry in rest[:]:
                if left and (
                    entry.is_before(waiting)
                    or (self.follows is not None and self.follows(waiting.request, entry.request))
                ):
                    rest.remove(entry)
                    left -= give(shares, entry, min(most, left))
            if not left or not admit(waiting.request):
                break
            if waiting.request in self.waiting:
                place += 1
            else:  # it has started, and found out what is cached by now
                waiting = look_up(self, waiting)
            left -= give(shares, waiting, min(most, left))
        for entry in rest:
            if left:
                left -= give(shares, entry, min(most, left))
        return shares

    def advance(self, prompt_tokens, answer_tokens=0):
        """The engine has computed so many more tokens. New prompts change the cache, so a few are looked up again."""
        cdef double computed = check_int(prompt_tokens, "prompt_tokens")
        cdef double tokens_to_read = LOOKUP_TOKENS * computed
        cdef Entry entry, renewed
        self.tokens_done += computed + check_int(answer_tokens, "answer_tokens")
        if not computed:
            return
        for entry in list(islice(self.waiting.values(), LOOKUPS)):
            renewed = look_up(self, entry)
            if renewed.left == entry.left:
                self.waiting.move_to_end(entry.request)
            else:
                file(self, renewed)
            tokens_to_read -= renewed.done
            if tokens_to_read <= 0:
                break


cdef Entry arrival_of(WorkQueue queue, object request):
    cdef Entry arrival = queue.arrivals.get(request)
    if arrival is None:
        raise ValueError(f"{brief(request)} was never added, or has finished")
    return arrival


cdef Entry look_up(WorkQueue queue, Entry old):
    """A new entry, since the old one's rank says where it is in the queue."""
    cdef Entry entry = Entry.__new__(Entry)
    done, length = queue.progress(old.request)
    cdef int64_t tokens = check_int(length, "a request's length")
    entry.done = check_int(done, "a request's computed tokens")
    entry.request, entry.priority = old.request, old.priority
    entry.tokens_before, entry.number = old.tokens_before, old.number
    entry.left = max(tokens - entry.done, 0)
    entry.work = entry.left * (1 + (<double>entry.done + tokens) / 2 / ATTENTION_LENGTH) + AGEING * old.tokens_before
    return entry


cdef Py_ssize_t place_of(list entries, Entry entry) except -1:
    cdef Py_ssize_t low = 0, high = len(entries), middle
    while low < high:
        middle = (low + high) // 2
        if (<Entry>entries[middle]).is_before(entry):
            low = middle + 1
        else:
            high = middle
    return low


cdef int file(WorkQueue queue, Entry entry) except -1:
    take_out(queue, entry.request)
    queue.waiting[entry.request] = entry
    queue.in_order.insert(place_of(queue.in_order, entry), entry)
    return 0


cdef int take_out(WorkQueue queue, object request) except -1:
    cdef Entry entry = queue.waiting.pop(request, None)
    if entry is not None:
        del queue.in_order[place_of(queue.in_order, entry)]
    return 0


cdef inline int64_t give(dict shares, Entry entry, int64_t most) except -1:
    shares[entry.request] = min(entry.left, most)
    return min(entry.left, most)
