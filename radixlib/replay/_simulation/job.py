"""A request on its way through the fleet, and how its blocks are spelt as tokens."""

from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from radixlib import events
from radixlib.replay._common.turns import NONE, turns_of
from radixlib.replay.trace import Trace

KVEvent: TypeAlias = events.KVEvent

_LARGEST_ID = 2**31 - 1


@dataclass(slots=True, eq=False)
class Job:
    index: int
    key: NDArray[np.int32]  # one symbol for each of the prompt's blocks, as the workers' caches hold them
    input_length: int
    output_length: int
    tag: str | None = field(init=False, default=None)  # that its worker's events repeat
    computed: int = field(init=False, default=0)  # prompt tokens that have KV, or will when the current steps end
    loaded_blocks: int = field(init=False, default=0)  # from the host tier


def private_id(index: int) -> int:
    """A block id that only this request has."""
    return _LARGEST_ID - index


def spell_prompt(trace: Trace, index: int) -> NDArray[np.int32]:
    """A request's prompt for the router, whose policies and options count real tokens.

    Each block's id is repeated for its whole length, which is a plain memory fill. The partial block gets an id that
    no other request has, so the router sees just the matches that a worker could give.
    """
    tokens = trace._key(index).repeat(trace.block_size)
    tokens[-trace.block_size :] = private_id(index)
    return tokens[: trace.input_lengths.item(index)]


def spell_text(trace: Trace, index: int) -> str:
    """The same as text, a character for each byte of a token. As in a chat, the next turn begins with all of it."""
    tokens, sequel = spell_prompt(trace, index), turns_of(trace).sequels.item(index)
    whole = len(trace._key(index)) - 1
    if sequel != NONE and whole < len(trace._key(sequel)):
        tokens[whole * trace.block_size :] = trace._key(sequel)[whole]
    return tokens.tobytes().decode("latin-1")


def spell_event(event: KVEvent, block_size: int, tag: str | None) -> KVEvent:
    """A worker's event, with its blocks spelt as in `spell_prompt`."""
    if not isinstance(event, events.BlockStored):
        return event
    hashes, parent, tokens = event.block_hashes, event.parent_block_hash, np.array(event.token_ids, np.int32)
    return events.BlockStored(hashes, parent, tokens.repeat(block_size), block_size, tier=event.tier, session_id=tag)
