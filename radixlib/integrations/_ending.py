"""What an engine's plug-in tells the cache when a request leaves."""

from typing import NamedTuple

from radixlib import Outcome


class Ending(NamedTuple):
    outcome: Outcome | None = None
    answer_len: int | None = None  # None if no turn has ended: the request was preempted or aborted, or has failed
