"""What an attempt that gave no answer says about its worker and its request."""

import enum
from typing import Any, Protocol


class Verdict(enum.IntEnum):
    """In order of what they tell a client."""

    BAD_REQUEST = enum.auto()  # no worker would take it
    BUSY = enum.auto()
    UNREACHABLE = enum.auto()
    BAD_ANSWER = enum.auto()  # the worker's fault or the request's; another worker will show which
    LACKING = enum.auto()  # it does not have the model or the route, which is no fault
    ELSEWHERE = enum.auto()  # it does not have the stored response that the request names


_BY_STATUS = dict.fromkeys((400, 413, 414, 415, 422, 431), Verdict.BAD_REQUEST)
_BY_STATUS |= dict.fromkeys((429, 503, 529), Verdict.BUSY)


class OpenRoute(Protocol):
    """A `radixlib.Route`."""

    def cancel(self) -> None: ...
    def busy(self, retry_after: float | None = ..., worker: Any = ...) -> None: ...
    def suspect(self, worker: Any = ...) -> None: ...


def verdict_of(status: int | None) -> Verdict:
    return _BY_STATUS.get(status or 0, Verdict.BAD_ANSWER)


def report(route: OpenRoute, verdict: Verdict, retry_after: float | None = None, worker: Any = None) -> None:
    if verdict in (Verdict.BAD_REQUEST, Verdict.LACKING, Verdict.ELSEWHERE):
        route.cancel()
    elif verdict is Verdict.BUSY:
        route.busy(retry_after, worker)
    else:
        route.suspect(worker)


def report_error(route: OpenRoute, status: int | None, retry_after: float | None = None) -> bool:
    """End a route whose worker gave this HTTP error status, or none. Returns whether another worker may do better.

    400, 413, 414, 415, 422 and 431 are the request's fault, and 429, 503 and 529 mean that the worker is busy. For
    anything else, the worker is blamed only if a retry succeeds elsewhere.
    """
    report(route, verdict := verdict_of(status), retry_after)
    return verdict is not Verdict.BAD_REQUEST
