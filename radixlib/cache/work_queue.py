"""The order in which an engine computes prompts: the least uncached work first, with ageing."""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Generic, NamedTuple, TypeVar

from sortedcontainers import SortedDict

from radixlib._core.arguments import brief, check_int

_Request = TypeVar("_Request", bound=Hashable)

# Each token that the engine computes brings all that wait forward by this much work. So later arrivals pass a request
# only until the engine has done twenty times that request's own work.
_AGEING = 0.05
# The position at which attention makes a token cost twice what the first does, as for a model of 70B.
_ATTENTION_LENGTH = 58_000
# The most requests that are looked up again after a step, and the most cached tokens for each that the step computed.
_LOOKUPS = 4
_LOOKUP_TOKENS = 4


class _Rank(NamedTuple):
    priority: int
    work: float
    number: int


class _Arrival(NamedTuple):
    priority: int
    tokens_done: int
    number: int


class WorkQueue(Generic[_Request]):
    """The requests that wait in an engine, least work first, and the share of a step that each prompt gets.

    `progress(request)` returns how many of the request's tokens are cached or computed, and how many it has in all.
    `follows(waiting, begun)` says whether a waiting request needs the very tokens that a half-computed one computes
    next. It then does not overtake, since both would compute them. Time is counted in the engine's tokens, so all
    ranks of an engine agree. One thread uses a queue.
    """

    def __init__(
        self,
        progress: Callable[[_Request], tuple[int, int]],
        follows: Callable[[_Request, _Request], bool] = lambda waiting, begun: False,
    ) -> None:
        for name, function in ("progress", progress), ("follows", follows):
            if not callable(function):
                raise TypeError(f"{name} must be a function, not {brief(function)}")
        self._progress, self._follows = progress, follows
        self._tokens_done = 0
        self._numbers = itertools.count()
        self._arrivals: dict[_Request, _Arrival] = {}
        self._in_order: SortedDict[_Rank, _Request] = SortedDict()
        # Each waiting request's rank and tokens left. The one that was looked up longest ago is first.
        self._waiting: OrderedDict[_Request, tuple[_Rank, int]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._waiting)

    def __contains__(self, request: object) -> bool:
        return request in self._waiting

    def __iter__(self) -> Iterator[_Request]:
        return iter(self._in_order.values())

    def knows(self, request: _Request) -> bool:
        """Whether it was added, and has not finished."""
        return request in self._arrivals

    def add(self, request: _Request, priority: int = 0) -> None:
        """A higher `priority` goes first, whatever its work. A request that comes back keeps the age that it has."""
        priority = check_int(priority, "priority", -(2**63))
        done, length = self._progress(request)
        arrival = self._arrivals.get(request) or _Arrival(priority, self._tokens_done, next(self._numbers))
        self._arrivals[request] = arrival._replace(priority=priority)
        self._file(request, done, length)

    def first(self) -> _Request:
        """Raises `IndexError` if none waits."""
        return self._in_order.peekitem(0)[1]

    def start(self, request: _Request) -> None:
        """The request no longer waits, if it did. Its age is kept until `finish`."""
        if (filed := self._waiting.pop(request, None)) is not None:
            del self._in_order[filed[0]]

    def finish(self, request: _Request) -> None:
        """Forget the request, whether it waits or runs."""
        self.start(request)
        self._arrivals.pop(request, None)

    def plan(
        self, begun: Iterable[_Request], budget: int, admit: Callable[[_Request], bool], *, chunk: int | None = None
    ) -> dict[_Request, int]:
        """Share a step's `budget` of tokens among the half-computed prompts and the waiting ones, best first.

        `admit(request)` is asked before a waiting request gets its share, and may `start` it. Once it refuses, the
        rest goes to the prompts that have begun. No share is larger than `chunk`.
        """
        budget = check_int(budget, "budget")
        chunk = budget if chunk is None else check_int(chunk, "chunk", 1)
        shares: dict[_Request, int] = {}
        turns = self._take_turns(begun, admit)
        while budget and (turn := next(turns, None)):
            request, left = turn
            shares[request] = min(left, chunk, budget)
            budget -= shares[request]
        return shares

    def advance(self, prompt_tokens: int, answer_tokens: int = 0) -> None:
        """The engine has computed so many more tokens. New prompts change the cache, so a few are looked up again."""
        self._tokens_done += check_int(prompt_tokens, "prompt_tokens") + check_int(answer_tokens, "answer_tokens")
        tokens_to_read = _LOOKUP_TOKENS * prompt_tokens
        for request in list(itertools.islice(self._waiting, _LOOKUPS)) if prompt_tokens else ():
            done, length = self._progress(request)
            if length - done == self._waiting[request][1]:
                self._waiting.move_to_end(request)
            else:
                self._file(request, done, length)
            if (tokens_to_read := tokens_to_read - done) <= 0:
                break

    def _take_turns(
        self, begun: Iterable[_Request], admit: Callable[[_Request], bool]
    ) -> Iterator[tuple[_Request, int]]:
        """Each request with the tokens that it has left."""
        ranked = {request: self._rank(request, *self._progress(request)) for request in begun}
        rest = dict(sorted(ranked.items(), key=lambda item: item[1]))
        place = 0
        while place < len(self._in_order):
            rank, waiting = self._in_order.peekitem(place)
            for request, (own_rank, left) in list(rest.items()):
                if own_rank < rank or self._follows(waiting, request):
                    del rest[request]
                    yield request, left
            left = self._waiting[waiting][1]
            if not admit(waiting):
                break
            if waiting in self._waiting:
                place += 1
            else:  # it has started, and found out what is cached by now
                left = self._rank(waiting, *self._progress(waiting))[1]
            yield waiting, left
        for request, (_, left) in rest.items():
            yield request, left

    def _rank(self, request: _Request, done: int, length: int) -> tuple[_Rank, int]:
        if (arrival := self._arrivals.get(request)) is None:
            raise ValueError(f"{brief(request)} was never added, or has finished")
        left = max(length - done, 0)
        work = left * (1 + (done + length) / 2 / _ATTENTION_LENGTH)
        return _Rank(-arrival.priority, work + _AGEING * arrival.tokens_done, arrival.number), left

    def _file(self, request: _Request, done: int, length: int) -> None:
        filed = self._rank(request, done, length)
        self.start(request)
        self._waiting[request] = filed
        self._in_order[filed[0]] = request
