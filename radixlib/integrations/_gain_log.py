"""Tells an engine's operator what `adaptive` gains there."""

import time
from collections.abc import Callable
from logging import Logger

_INTERVAL = 60  # seconds
_FIRST_REPORT = 100  # requests


class GainLog:
    """Logs a line now and then while requests come. `gain_tokens()` gives the gain so far, or None if unknown."""

    def __init__(self, logger: Logger, gain_tokens: Callable[[], int | None]) -> None:
        self._logger, self._gain_tokens = logger, gain_tokens
        self._requests = self._prompt_tokens = 0
        self._due = 0.0

    def count(self, prompt_tokens: int) -> None:
        self._requests += 1
        self._prompt_tokens += prompt_tokens
        if self._requests < _FIRST_REPORT or time.monotonic() < self._due:
            return
        self._due = time.monotonic() + _INTERVAL
        if (gain := self._gain_tokens()) is not None:
            self._logger.info(
                "radixlib's estimated gain over LRU: %+.2f points of hit rate, or %+d tokens in %d requests",
                100 * gain / max(self._prompt_tokens, 1),
                gain,
                self._requests,
            )
