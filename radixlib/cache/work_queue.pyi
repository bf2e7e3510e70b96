from collections.abc import Callable, Hashable, Iterable, Iterator
from types import GenericAlias
from typing import Any, Generic, Self, TypeVar

from typing_extensions import disjoint_base

_Request = TypeVar("_Request", bound=Hashable)

@disjoint_base
class WorkQueue(Generic[_Request]):
    """The requests that wait in an engine, least work first, and the share of a step that each prompt gets.

    `progress(request)` returns how many of the request's tokens are cached or computed, and how many it has in all.
    `follows(waiting, begun)` says whether a waiting request needs the very tokens that a half-computed one computes
    next. It then does not overtake, since both would compute them. Time is counted in the engine's tokens, so all
    ranks of an engine agree. One thread uses a queue.
    """
    def __new__(
        cls,
        progress: Callable[[_Request], tuple[int, int]],
        follows: Callable[[_Request, _Request], bool] | None = None,
    ) -> Self: ...
    def __class_getitem__(cls, item: Any, /) -> GenericAlias: ...
    def __len__(self) -> int: ...
    def __contains__(self, request: object, /) -> bool: ...
    def __iter__(self) -> Iterator[_Request]: ...
    def knows(self, request: _Request) -> bool:
        """Whether it was added, and has not finished."""
    def add(self, request: _Request, priority: int = 0) -> None:
        """A higher `priority` goes first, whatever its work. A request that comes back keeps the age that it has."""
    def first(self) -> _Request:
        """Raises `IndexError` if none waits."""
    def start(self, request: _Request) -> None:
        """The request no longer waits, if it did. Its age is kept until `finish`."""
    def finish(self, request: _Request) -> None:
        """Forget the request, whether it waits or runs."""
    def plan(
        self, begun: Iterable[_Request], budget: int, admit: Callable[[_Request], bool], *, chunk: int | None = None
    ) -> dict[_Request, int]:
        """Share a step's `budget` of tokens among the half-computed prompts and the waiting ones, best first.

        `admit(request)` is asked before a waiting request gets its share, and may `start` it. Once it refuses, the
        rest goes to the prompts that have begun. No share is larger than `chunk`.
        """
    def advance(self, prompt_tokens: int, answer_tokens: int = 0) -> None:
        """The engine has computed so many more tokens. New prompts change the cache, so a few are looked up again."""
