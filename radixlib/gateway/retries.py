"""Whether a request that has failed is tried again, when, and on which workers."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from radixlib.gateway.verdicts import Verdict


class Failure(NamedTuple):
    url: str
    verdict: Verdict
    retry_after: float | None = None  # in seconds, if the worker has said


class Retry(NamedTuple):
    wait: float | None  # in seconds; None for a worker that the request has not tried
    avoid: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class RetryPolicy:
    attempts: int  # in all. Asking a worker for a stored response that it lacks is none.
    first_wait: float  # in seconds
    wait_factor: float
    longest_wait: float
    jitter: float  # a share of the wait

    def retries(self, failures: Sequence[Failure]) -> Iterator[Retry]:
        """After these attempts: ways to make the next one. Take the first for which there is a worker.

        A worker that has not been tried comes first. Failing that, after a wait, one that was busy or unreachable,
        unless it has asked for a longer wait.
        """
        made = sum(failure.verdict is not Verdict.ELSEWHERE for failure in failures)
        if made >= self.attempts or failures[-1].verdict is Verdict.BAD_REQUEST:
            return
        tried = tuple(dict.fromkeys(failure.url for failure in failures))
        yield Retry(None, tried)
        wait = min(self.first_wait * self.wait_factor ** (len(failures) - len(tried)), self.longest_wait)
        wait *= 1 + random.uniform(-1, 1) * self.jitter
        lasting = {
            url
            for url, verdict, retry_after in failures
            if verdict not in (Verdict.BUSY, Verdict.UNREACHABLE) or (retry_after or 0) > wait
        }
        if len(lasting) < len(tried):
            yield Retry(wait, tuple(lasting))
