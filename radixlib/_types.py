"""Type aliases of the shared vocabulary."""

from collections.abc import Sequence
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray


class SupportsArray(Protocol):
    def __array__(self) -> Any: ...


Tokens: TypeAlias = Sequence[int] | SupportsArray
Slots: TypeAlias = NDArray[np.int32]
Namespace: TypeAlias = "str | bytes | int | tuple[Namespace, ...] | None"
Role: TypeAlias = Literal["regular", "prefill", "decode"]
Outcome: TypeAlias = Literal["tool_call", "end_of_turn", "end_of_conversation"]
