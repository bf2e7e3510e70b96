"""Whether a request that has failed is tried again, when, and on which workers."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from radixlib.gateway.verdicts import Verdict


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

    def retries(self, failures: Sequence[tuple[str, Verdict]]) -> Iterator[Retry]:
        """After these attempts, by worker: ways to make the next one. Take the first for which there is a worker.

        A worker that has not been tried comes first. Failing that, after a wait, one that was busy or unreachable.
        """
        made = sum(verdict is not Verdict.ELSEWHERE for _, verdict in failures)
        if made >= self.attempts or failures[-1][1] is Verdict.BAD_REQUEST:
            return
        tried = tuple(dict.fromkeys(url for url, _ in failures))
        yield Retry(None, tried)
        lasting = tuple(url for url, verdict in failures if verdict in (Verdict.BAD_ANSWER, Verdict.ELSEWHERE))
        if len(lasting) < len(failures):
            wait = min(self.first_wait * self.wait_factor ** (len(failures) - len(tried)), self.longest_wait)
            yield Retry(wait * (1 + random.uniform(-1, 1) * self.jitter), lasting)
