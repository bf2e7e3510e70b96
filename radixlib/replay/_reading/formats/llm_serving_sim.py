"""LLMServingSim's workloads: token ids, and times in nanoseconds. A row is one request, or a session of several."""

import math
from collections.abc import Iterator

from radixlib.replay._reading import fields
from radixlib.replay._reading.fields import Row, required, whole_number
from radixlib.replay._reading.formats.base import Format
from radixlib.replay._reading.request import Request


class LLMServingSim(Format):
    name = "llmservingsim"
    time_unit = "ns"

    def __init__(self) -> None:
        self._sessions = 0

    @staticmethod
    def recognises(row: Row) -> bool:
        return "input_tok_ids" in row or ("arrival_time_ns" in row and "sub_requests" in row)

    def requests(self, row: Row) -> Iterator[Request]:
        time, pause = fields.time_of(row, ("arrival_time_ns",)), math.nan
        if "sub_requests" not in row:
            yield _request(row, time)
            return
        self._sessions += 1
        for number, turn in enumerate(fields.objects_in(row, "sub_requests"), 1):
            with fields.blaming_item("request", number):
                request = _request(turn, time if number == 1 else fields.Time(0, fields.MISSING, time.field))
                request.session, request.think_time = self._sessions, pause
                request.names, request.follows = (self._sessions,), self._sessions
                pause = fields.time_number("tool_duration_ns", turn.get("tool_duration_ns", 0)) / 1e9
            yield request


def _request(row: Row, time: fields.Time) -> Request:
    if not isinstance(tokens := row.get("input_tok_ids"), list):
        raise ValueError(f"there is no list in 'input_tok_ids': the row {fields.LENGTHS_ONLY}")
    answer = row.get("output_tok_ids")
    length = len(answer) if isinstance(answer, list) and "output_toks" not in row else required(row, "output_toks")
    return Request(time, fields.token_ids("input_tok_ids", tokens), whole_number("output_toks", length))
