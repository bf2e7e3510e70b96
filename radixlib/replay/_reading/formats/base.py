"""What a trace format is: a way to recognise its rows, and to turn each into requests."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterable
from functools import cached_property
from typing import Any, ClassVar

from radixlib.replay._reading.fields import Row, show, without_nulls
from radixlib.replay._reading.request import Request


class Format(ABC):
    """An instance reads one trace, and may remember its earlier rows. A wrong row raises `ValueError`."""

    name: ClassVar[str]
    block_size: ClassVar[int] = 16
    time_unit = "s"
    # Whether a row's `block_size` is that of its ids. In a log, it could be any client's field.
    states_block_size: ClassVar[bool] = False
    # Why a file of this format may give no request.
    why_empty: ClassVar[str] = ""

    @staticmethod
    @abstractmethod
    def recognises(row: Row) -> bool: ...

    @abstractmethod
    def requests(self, row: Row) -> Iterable[Request]: ...

    @cached_property
    def skipped(self) -> Counter[str]:
        """The rows that gave no request, by a reason that can follow their number."""
        return Counter()

    def finish(self) -> Collection[int]:
        """After the last row: the requests to leave out after all, by their place among those that were given."""
        return ()

    def as_row(self, value: Any) -> Row:
        if not isinstance(value, dict):
            raise ValueError(f"a row in the {self.name} format must be a JSON object, not {show(value)}")
        return without_nulls(value) if "delay" in value else value  # aiperf's types write every field
