"""Collects requests in any order and with any block ids, and makes a `Trace` of them."""

import math
from array import array
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from radixlib.replay import limits
from radixlib.replay._common.hashing import scramble
from radixlib.replay._reading.lengths import resized
from radixlib.replay.trace import OUTCOMES, Trace, gather, offsets_of, positions_in_rows


class TraceBuilder:
    def __init__(self) -> None:
        self.times = array("d")
        self.input_lengths = array("q")
        self.output_lengths = array("q")
        self.stated_lengths = array("q")
        self.id_counts = array("q")
        self.guessed_prompts = self.guessed_answers = False
        self._scopes = array("Q")
        self._sessions = array("Q")
        self._is_scope, self._is_made_up = array("B"), array("B")
        self._tenants = array("Q")
        self._think_times = array("d")
        self._extends = array("q")
        self._outcomes = array("B")
        self._ids = array("Q")

    def __len__(self) -> int:
        return len(self.times)

    def add(
        self,
        time: float,
        input_length: int,
        output_length: int,
        ids: Iterable[int],
        *,
        scope: int = 0,
        session: int = 0,
        is_scope: bool = False,
        is_made_up: bool = False,
        tenant: int = 0,
        think_time: float = math.nan,
        outcome: str | None = None,
        stated_length: int = 0,
        extends: int = -1,
    ) -> None:
        """`ids` name the whole blocks and perhaps the partial one. Requests of different scopes share nothing.

        `stated_length` is the prompt's true length, if `input_length` is only an estimate or a part. A prompt that
        `extends` an earlier request starts with that one's, whatever its own `ids`.
        """
        before = len(self._ids)
        self._ids.extend(ids)
        self.id_counts.append(len(self._ids) - before)
        self.times.append(time)
        self.input_lengths.append(input_length)
        self.output_lengths.append(output_length)
        self.stated_lengths.append(stated_length)
        self._extends.append(extends)
        self._scopes.append(scope)
        self._sessions.append(session)
        self._is_scope.append(is_scope)
        self._is_made_up.append(is_made_up)
        self._tenants.append(tenant)
        self._think_times.append(think_time)
        self._outcomes.append(OUTCOMES.index(outcome))
        if len(self._ids) + len(self.times) > limits.MAX_BLOCKS:
            raise ValueError(limits.too_many_blocks())

    def finish(
        self,
        name: str,
        format: str,
        block_size: int,
        *,
        per_second: float = 1,
        timed: bool = True,
        left_out: Collection[int] = (),
    ) -> Trace:
        times, input_lengths = np.array(self.times), np.array(self.input_lengths)
        given = np.array(self.id_counts)
        counts = input_lengths // block_size + 1

        prefixes = self._prefix_hashes(given)
        unnamed_tails = np.flatnonzero(given < counts)
        prefixes = np.insert(prefixes, offsets_of(given)[1:][unnamed_tails], scramble(~unnamed_tails))
        ids = _numbered(prefixes)
        if any(self.stated_lengths):
            stated, extends = np.array(self.stated_lengths), np.array(self._extends)
            keys, input_lengths = resized(ids, input_lengths, stated, np.where(stated, extends, -1), block_size)
            ids, counts = _numbered(keys), input_lengths // block_size + 1

        order = np.argsort(times, kind="stable")
        order = order[~np.isin(order, list(left_out))]
        sessions = np.array(self._sessions)[order]
        _, places, uses = np.unique(sessions, return_inverse=True, return_counts=True)
        sessions[np.array(self._is_made_up, np.bool_)[order] & (uses[places] == 1)] = 0
        return Trace(
            name=name,
            format=format,
            block_size=block_size,
            timed=timed,
            times=(times[order] - times[order[0]]) / per_second,
            input_lengths=input_lengths[order],
            output_lengths=np.array(self.output_lengths)[order],
            _guessed_prompts=self.guessed_prompts,
            _guessed_answers=self.guessed_answers,
            _sessions=sessions,
            _is_scope=np.array(self._is_scope, np.bool_)[order],
            _tenants=np.array(self._tenants)[order],
            _think_times=np.array(self._think_times)[order],
            _outcomes=np.array(self._outcomes)[order],
            _ids=_number_by_first_use(gather(ids, offsets_of(counts), order)),
        )

    def _prefix_hashes(self, counts: NDArray[np.int64]) -> NDArray[np.uint64]:
        """A hash of each block with all before it, since some formats name a block by its own content alone."""
        places = scramble(scramble(positions_in_rows(counts)) ^ np.repeat(np.array(self._scopes), counts))
        sums = np.zeros(len(places) + 1, np.uint64)
        np.cumsum(scramble(places ^ np.frombuffer(self._ids, np.uint64)), out=sums[1:])
        return sums[1:] - np.repeat(sums[offsets_of(counts)[:-1]], counts)


def _numbered(values: NDArray[Any]) -> NDArray[np.int32]:
    return np.unique(values, return_inverse=True)[1].astype(np.int32)


def _number_by_first_use(ids: NDArray[np.int32]) -> NDArray[np.int32]:
    """Renumbers ids 0, 1, ... so that a trace does not depend on how its writer named the blocks."""
    first_use = np.full(ids.max() + 1, len(ids))
    np.minimum.at(first_use, ids, np.arange(len(ids)))
    is_first = np.zeros(len(ids) + 1, np.bool_)  # the last is for ids that only rows which were left out had
    is_first[first_use] = True
    numbers: NDArray[np.int32] = (np.cumsum(is_first, dtype=np.int32) - 1)[first_use][ids]
    return numbers
