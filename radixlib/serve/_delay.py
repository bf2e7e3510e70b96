"""Timers that nearly every request sets and then cancels."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable


class Delay:
    """Makes each call `seconds` after its `start`. They fall due in order, so one of the loop's timers serves all."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._due: OrderedDict[Callable[[], object], float] = OrderedDict()
        self._has_timer = False

    def start(self, call: Callable[[], object]) -> None:
        """`call` must not be waiting already."""
        self._due[call] = time.monotonic() + self._seconds
        if not self._has_timer:
            self._set_timer(self._seconds)

    def cancel(self, call: Callable[[], object]) -> None:
        self._due.pop(call, None)

    def _set_timer(self, seconds: float) -> None:
        self._has_timer = True
        asyncio.get_running_loop().call_later(seconds, self._make_due_calls)

    def _make_due_calls(self) -> None:
        try:
            while self._due and next(iter(self._due.values())) <= time.monotonic():
                self._due.popitem(last=False)[0]()
        finally:
            self._has_timer = False
            if self._due:
                self._set_timer(next(iter(self._due.values())) - time.monotonic())


class Timeout:
    """As `asyncio.timeout`, for the seconds of `delay`."""

    def __init__(self, delay: Delay) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._delay, self._task, self._has_expired = delay, task, False

    def __enter__(self) -> None:
        self._delay.start(self._expire)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._delay.cancel(self._expire)
        if self._has_expired and not self._task.uncancel() and kind is asyncio.CancelledError:
            raise TimeoutError

    def _expire(self) -> None:
        self._has_expired = self._task.cancel()
