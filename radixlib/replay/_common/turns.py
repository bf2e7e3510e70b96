"""Which request of a trace follows which, and after how long a pause."""

from bisect import bisect_left
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from radixlib.replay.trace import Trace

NONE = -1
# Where a trace states no think time, the recorded system is taken to have answered at this many tokens a second.
RECORDED_DECODE_RATE = 50


@dataclass(frozen=True)
class Turns:
    """Columns with a row for each request."""

    parents: NDArray[np.int64]
    """The request whose answer this one waits for, or `NONE` at the start of a conversation."""
    conversations: NDArray[np.int64]
    """The first request of its conversation."""
    think_times: NDArray[np.float64]
    """Seconds from the end of its parent's answer to its own arrival."""
    sequels: NDArray[np.int64]
    """The first later request that repeats its prompt and has room for its answer, or `NONE`."""


_known: WeakKeyDictionary[Trace, Turns] = WeakKeyDictionary()


def turns_of(trace: Trace) -> Turns:
    if (turns := _known.get(trace)) is None:
        turns = _known[trace] = _find_turns(trace)
    return turns


def _find_turns(trace: Trace) -> Turns:
    """A request follows the one that last used its deepest known block.

    In a named conversation, that request must belong to it, or else the conversation's latest is taken. Otherwise
    its prompt must end with that block and be shorter, and it must be the block's author or follow the author: two
    short questions under one system prompt are no conversation. Both must have the same scope, such as a user, or none.
    """
    ids, offsets, sessions = trace._ids.data, trace._offsets.tolist(), trace._sessions.tolist()
    inputs, outputs = trace.input_lengths.tolist(), trace.output_lengths.tolist()
    last_user = np.full(int(trace._ids.max()) + 1, NONE, np.int32)
    users = last_user.data  # a memoryview reads one item several times as fast
    is_scope = trace._is_scope.tolist()
    ends_with: dict[tuple[int, int], int] = {}
    latest: dict[int, int] = {}
    parents, sequels, conversations = [NONE] * len(trace), [NONE] * len(trace), list(range(len(trace)))

    def is_new(block: int) -> bool:
        return users[block] == NONE

    for index, session in enumerate(sessions):
        blocks = ids[offsets[index] : offsets[index + 1] - 1]
        known = bisect_left(blocks, True, key=is_new)
        deepest = blocks[known - 1] if known else NONE
        parent = NONE
        if session and not is_scope[index]:
            user = users[deepest] if known else NONE
            parent = user if user != NONE and sessions[user] == session else latest.get(session, NONE)
            latest[session] = index
        else:
            user = ends_with.get((session, deepest), NONE)
            parent = user if user != NONE and inputs[user] < inputs[index] else NONE
            if parent != NONE or known < len(blocks):
                # A text's last token may be part of one, and then the next turn does not repeat its block.
                is_padded = trace._guessed_prompts and inputs[index] % trace.block_size == 0
                for block in blocks[-1 - is_padded :]:
                    ends_with[session, block] = index
        last_user[np.array(blocks, np.intp)] = index
        if parent != NONE:
            parents[index], conversations[index] = parent, conversations[parent]
            whole = inputs[parent] // trace.block_size
            is_longer = inputs[index] >= inputs[parent] + outputs[parent]
            if (
                is_longer
                and sequels[parent] == NONE
                and (not whole or blocks[whole - 1] == ids[offsets[parent + 1] - 2])
            ):
                sequels[parent] = index

    before = np.array(parents)
    gaps = trace.times - trace.times[before] - trace.output_lengths[before] / RECORDED_DECODE_RATE
    think_times = np.where(np.isnan(trace._think_times), np.maximum(gaps, 0), trace._think_times)
    return Turns(before, np.array(conversations), np.where(before == NONE, 0.0, think_times), np.array(sequels))
