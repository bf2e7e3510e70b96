"""A request as a format reads it, before its times, lengths and blocks are settled."""

import math
from array import array
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from radixlib.replay._reading.fields import Time


class Blocks(NamedTuple):
    """A prompt that a trace gives as block ids."""

    length: int
    ids: "array[int]"


@dataclass(slots=True)
class Request:
    time: Time
    prompt: Blocks | str | list[int]
    output_length: int
    is_output_guessed: bool = False
    stated_length: int = 0  # the prompt's tokens, where the trace knows better than the prompt shows
    scope: int = 0  # requests of different scopes share nothing
    session: int = 0
    is_scope: bool = False  # `session` may hold many conversations, as a user does
    is_made_up: bool = False  # or so it is, unless another request has it too
    tenant: int = 0
    think_time: float = math.nan
    outcome: str | None = None
    in_batch: bool = False  # it arrives with the request before it
    names: tuple[Hashable, ...] = ()  # by which a later request may follow it
    follows: Hashable = None  # without a time of its own, it arrives its think time after the last of that name
    is_increment: bool = False  # its prompt is only what it adds to that request's prompt and answer
    states_whole_length: bool = False  # even so, `stated_length` counts it all
