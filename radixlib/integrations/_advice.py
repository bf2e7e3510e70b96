"""Advice to an engine. It cannot change an answer, so if it fails, the engine goes on without it."""

from collections.abc import Callable
from logging import Logger
from typing import Any, ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class Advice:
    """Runs an advisor's own code, until some of it raises. That is logged once. `subject` is what it advises on."""

    def __init__(self, subject: str, logger: Logger) -> None:
        self.has_failed = False
        self._subject, self._logger = subject, logger

    def attempt(
        self, function: Callable[_Arguments, _Result], *args: _Arguments.args, **kwargs: _Arguments.kwargs
    ) -> _Result | None:
        if self.has_failed:
            return None
        try:
            return function(*args, **kwargs)
        except Exception:
            self.fail()
            return None

    def fail(self) -> None:
        """Call it while the error is being handled."""
        if not self.has_failed:
            self.has_failed = True
            self._logger.exception("radixlib failed, and leaves %s to the engine from now on", self._subject)

    def before(self, owner: Any, method: str, function: Callable[[Any], object]) -> None:
        """Have `function` see the first argument of each call of the engine's method, before the method does."""
        stock = getattr(owner, method)

        def advised(first: Any, *args: Any, **kwargs: Any) -> Any:
            self.attempt(function, first)
            return stock(first, *args, **kwargs)

        setattr(owner, method, advised)

    def after(self, owner: Any, method: str, function: Callable[[Any], object]) -> None:
        """The same, once the method has returned."""
        stock = getattr(owner, method)

        def advised(first: Any, *args: Any, **kwargs: Any) -> Any:
            result = stock(first, *args, **kwargs)
            self.attempt(function, first)
            return result

        setattr(owner, method, advised)
