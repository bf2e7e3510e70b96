"""Qwen Bailian's usage traces: Mooncake's fields in seconds, with small blocks and chains of turns."""

from collections.abc import Iterator

from radixlib.replay._reading.fields import Row, session_of
from radixlib.replay._reading.formats.mooncake import Mooncake
from radixlib.replay._reading.request import Request


class Bailian(Mooncake):
    name = "bailian"
    block_size = 16
    time_unit = "s"

    def __init__(self) -> None:
        super().__init__()
        self._first_turns: dict[int, int] = {}

    @staticmethod
    def recognises(row: Row) -> bool:
        return "chat_id" in row and "parent_chat_id" in row and Mooncake.recognises(row)

    def requests(self, row: Row) -> Iterator[Request]:
        """A row names only the turn before, so a conversation goes by its first turn in the trace."""
        turn = session_of(row, ("chat_id",))
        first_turn = self._first_turns.get(session_of(row, ("parent_chat_id",)), turn)
        if turn:
            self._first_turns[turn] = first_turn
        for request in super().requests(row):
            request.session, request.is_scope = first_turn, False
            yield request
