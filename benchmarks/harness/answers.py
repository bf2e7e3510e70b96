"""The simulator's answers, for comparisons with peers that make theirs up."""

from dataclasses import replace

import numpy as np

from radixlib.replay._common.turns import NONE, turns_of
from radixlib.replay._simulation import memory


def make_answers_up() -> None:
    """From now on an answer takes room in a simulated cache, but the next turn does not repeat it."""
    memory.turns_of = lambda trace: replace(turns_of(trace), sequels=np.full(len(trace), NONE))
