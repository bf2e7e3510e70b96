"""Mooncake's rows of block ids, and the sessions that aiperf adds to them."""

from array import array
from collections.abc import Iterator

from radixlib.replay._reading import fields, request_logs
from radixlib.replay._reading.fields import Row, required, whole_number
from radixlib.replay._reading.formats.base import Format
from radixlib.replay._reading.request import Blocks, Request


class Mooncake(Format):
    name = "mooncake"
    block_size = 512
    time_unit = "ms"
    states_block_size = True

    def __init__(self) -> None:
        self._has_delays = False
        self._lead_of_increments = 0  # how many more turns have looked like increments than like whole prompts
        self._last_ids: dict[int, array[int]] = {}

    @staticmethod
    def recognises(row: Row) -> bool:
        is_text = request_logs.flattened(row) is not None
        return (row.get("hash_ids") is not None or not is_text) and ("hash_ids" in row or "input_length" in row)

    def requests(self, row: Row) -> Iterator[Request]:
        session = fields.session_of(row, ("session_id",))
        length = whole_number("input_length", required(row, "input_length"))
        if row.get("hash_ids") is not None:
            blocks = Blocks(length, fields.block_ids(row["hash_ids"]))
        elif session:  # aiperf makes up text that only this session has
            blocks = Blocks(0, array("Q"))
        else:
            raise ValueError(f"'hash_ids' is missing: the row {fields.LENGTHS_ONLY}")
        answer = row.get("output_length", request_logs.DEFAULT_OUTPUT_LENGTH)
        request = Request(
            fields.time_of(row),
            blocks,
            whole_number("output_length", answer),
            is_output_guessed="output_length" not in row,
            stated_length=0 if blocks.length else length,
        )
        request.session, request.is_scope = fields.conversation_of(row)
        if session:
            request.names, request.follows = (session,), session
            self._has_delays |= row.get("delay") is not None
            if self._has_delays or row.get("hash_ids") is None:
                request.think_time = fields.delay_of(row)
            if session in self._last_ids and (self._has_delays or "timestamp" not in row or not blocks.length):
                request.is_increment = not blocks.length or self._is_increment(blocks.ids, self._last_ids[session])
            self._last_ids[session] = blocks.ids
        yield request

    def _is_increment(self, ids: "array[int]", earlier: "array[int]") -> bool:
        """Whole prompts start as the turn before did. A trace is written in one way, so an odd turn is outvoted."""
        before = self._lead_of_increments
        if ids[:1] == earlier[:1]:
            self._lead_of_increments -= 1
        elif len(earlier) > 1:  # a lone block may have been partial, and then its id changes as it grows
            self._lead_of_increments += 1
        return (self._lead_of_increments or before or self._has_delays) > 0
