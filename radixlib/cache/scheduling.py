"""The order in which to run a queue of waiting requests."""

from collections.abc import Iterable
from typing import TypeVar

from radixlib._core.arguments import brief, check_int
from radixlib._types import Namespace, Tokens
from radixlib.cache.manager import CacheManager
from radixlib.cache.view import CacheView

_T = TypeVar("_T")


def longest_prefix_first(
    cache: CacheView | CacheManager,
    prompts: Iterable[Tokens],
    *,
    namespaces: Iterable[Namespace] | None = None,
    ages: Iterable[int] | None = None,
    max_age: int = 16,
) -> list[int]:
    """The positions of `prompts` in the order to run them: the longest cached prefix first, ties as given.

    `ages` says for how many scheduling passes each prompt has waited. Those that have waited `max_age` or more go
    ahead of all others, the oldest first, so warm requests cannot starve a cold one. The cache is only read.
    """
    view = cache.cache if isinstance(cache, CacheManager) else cache
    if not isinstance(view, CacheView):
        raise TypeError(f"cache must be a RadixCache or a CacheManager, not {brief(cache)}")
    max_age = check_int(max_age, "max_age")
    queue = _listed(prompts, "prompts")
    spaces = [None] * len(queue) if namespaces is None else _listed(namespaces, "namespaces")
    waits = [0] * len(queue) if ages is None else [check_int(age, "an age") for age in _listed(ages, "ages")]
    for name, count in ("namespaces", len(spaces)), ("ages", len(waits)):
        if count != len(queue):
            raise ValueError(f"{name} has {count} entries for {len(queue)} prompts")

    ranks = [
        (0, -age) if age >= max_age else (1, -view.peek(prompt, namespace))
        for prompt, namespace, age in zip(queue, spaces, waits, strict=True)
    ]
    return sorted(range(len(queue)), key=ranks.__getitem__)


def _listed(values: Iterable[_T], name: str) -> list[_T]:
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must hold one entry for each waiting request, not be {brief(values)}")
    return list(values)
