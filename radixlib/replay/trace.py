"""A trace in memory: columns of NumPy arrays, whatever format it came from."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from radixlib._core.arguments import check_int
from radixlib.replay._common.hashing import scramble

OUTCOMES = (None, "tool_call", "end_of_turn", "end_of_conversation")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Trace:
    """Requests in order of arrival. Get one from `read_trace` or `generate_trace`; `trace[:1000]` is its start."""

    name: str
    """Where the trace came from."""
    format: str
    """The name of its format, such as `mooncake` or `request log`, or `generated`."""
    block_size: int
    """Tokens in a block, the unit in which the trace tells what prompts share."""
    timed: bool
    """False if the source has no timestamps; the requests then arrive one a second."""
    times: NDArray[np.float64]
    """Each request's arrival, in seconds after the first."""
    input_lengths: NDArray[np.int64]
    """Each prompt's length in tokens."""
    output_lengths: NDArray[np.int64]
    """Each answer's length in tokens."""
    skipped: Mapping[str, int] = field(default_factory=dict)
    """How many rows were left out, by the reason."""
    # A request's ids are those of its whole blocks and always one more, for the partial block even if that is empty.
    # A lease leaves one symbol to compute, so replaying these ids as tokens lets exactly the whole blocks hit.
    _ids: NDArray[np.int32]
    _sessions: NDArray[np.uint64]  # a hash of the conversation that each request belongs to; 0 where unknown
    _is_scope: NDArray[np.bool_]  # that hash is only of a user or the like, who may hold many conversations
    _tenants: NDArray[np.uint64]  # a hash too; 0 where unknown
    _think_times: NDArray[np.float64]  # seconds from the answer before it in its conversation; NaN where unknown
    _outcomes: NDArray[np.uint8]  # how each turn ended, as an index into OUTCOMES
    _guessed_prompts: bool  # some prompts were text, whose length in tokens is an estimate
    _guessed_answers: bool  # the log did not give every answer's length
    _offsets: NDArray[np.int64] = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_offsets", offsets_of(self.input_lengths // self.block_size + 1))
        for column in (self.times, self.input_lengths, self.output_lengths, self._ids):
            column.flags.writeable = False

    def __len__(self) -> int:
        return len(self.times)

    def __repr__(self) -> str:
        return f"<Trace {self.name!r}: {len(self):,} requests, blocks of {self.block_size} tokens>"

    def __getitem__(self, requests: slice) -> "Trace":
        if not isinstance(requests, slice):
            raise TypeError(f"a trace takes a slice, not {requests!r}; for one request use blocks() or tokens()")
        chosen = np.arange(len(self))[requests]
        if len(chosen) == 0 or (requests.step or 1) < 0:
            raise ValueError(f"a slice must keep at least one request, and keep their order, not {requests!r}")
        return replace(self._take(chosen), times=self.times[chosen] - self.times[chosen[0]])

    def blocks(self, index: int) -> NDArray[np.int32]:
        """The ids of one request's whole blocks. An id stands for its block and all before it."""
        return self._key(self._position(index))[:-1]

    def tokens(self, index: int, *, seed: int = 0, vocab_size: int = 150_000) -> NDArray[np.int32]:
        """One request's prompt as pseudo-random token ids, of its true length. Equal blocks get equal tokens."""
        index = self._position(index)
        seed = check_int(seed, "seed")
        vocab_size = check_int(vocab_size, "vocab_size", 1, 2**31)
        starts = scramble(scramble(self._key(index)) ^ np.uint64(seed))
        counters = starts[:, None] + np.arange(self.block_size, dtype=np.uint64)
        return (scramble(counters.ravel()[: self.input_lengths[index]]) % np.uint64(vocab_size)).astype(np.int32)

    def _take(self, rows: NDArray[np.int64]) -> "Trace":
        """These requests, in this order and with their times as they are."""
        return replace(
            self,
            times=self.times[rows],
            input_lengths=self.input_lengths[rows],
            output_lengths=self.output_lengths[rows],
            _sessions=self._sessions[rows],
            _is_scope=self._is_scope[rows],
            _tenants=self._tenants[rows],
            _think_times=self._think_times[rows],
            _outcomes=self._outcomes[rows],
            _ids=gather(self._ids, self._offsets, rows),
        )

    def _position(self, index: int) -> int:
        return check_int(index, "index", -len(self), len(self) - 1) % len(self)

    def _key(self, index: int) -> NDArray[np.int32]:
        return self._ids[self._offsets[index] : self._offsets[index + 1]]


def describe_skipped(skipped: Mapping[str, int]) -> str:
    counts = [f"{count:,} row(s) {reason}" for reason, count in skipped.items() if count]
    return f"left out: {', '.join(counts)}" if counts else ""


def check_trace(trace: object) -> None:
    if not isinstance(trace, Trace):
        raise TypeError(f"trace must be a Trace from read_trace() or generate_trace(), not {trace!r}")


def offsets_of(counts: NDArray[np.int64]) -> NDArray[np.int64]:
    """Where each of consecutive rows of these lengths starts, and where the last one ends."""
    return np.concatenate(([0], np.cumsum(counts)))


def positions_in_rows(counts: NDArray[np.int64]) -> NDArray[np.int64]:
    """0, 1, ... along each of consecutive rows of these lengths."""
    offsets = offsets_of(counts)
    positions: NDArray[np.int64] = np.arange(offsets[-1]) - np.repeat(offsets[:-1], counts)
    return positions


def gather(ids: NDArray[np.int32], offsets: NDArray[np.int64], rows: NDArray[np.int64]) -> NDArray[np.int32]:
    """The chosen rows of `ids`, joined."""
    counts = np.diff(offsets)[rows]
    return np.take(ids, np.repeat(offsets[rows], counts) + positions_in_rows(counts))
