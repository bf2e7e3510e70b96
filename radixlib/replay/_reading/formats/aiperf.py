"""aiperf's rows of text: `text_input` in a Mooncake row, or a whole session as `turns`."""

from collections.abc import Iterator

from radixlib.replay._reading import fields, request_logs
from radixlib.replay._reading.fields import Row, blaming_item, objects_in
from radixlib.replay._reading.formats.base import Format
from radixlib.replay._reading.request import Request


class AIPerfText(Format):
    name = "aiperf"
    time_unit = "ms"

    def __init__(self) -> None:
        self._rows = 0

    @staticmethod
    def recognises(row: Row) -> bool:
        turns = row.get("turns")
        if isinstance(turns, list) and turns and isinstance(turns[0], dict) and "role" not in turns[0]:
            return request_logs.flattened(row) is None and ("text" in turns[0] or "texts" in turns[0])
        return row.get("text_input") is not None and not fields.first_present(row, ("messages", "prompt", "input"))

    def requests(self, row: Row) -> Iterator[Request]:
        self._rows += 1
        session = fields.session_of(row) or self._rows
        for number, turn in enumerate(objects_in(row, "turns") if "turns" in row else [row], 1):
            with blaming_item("turn", number):
                texts = turn.get("texts")
                if isinstance(texts, list) and all(isinstance(text, str) for text in texts):
                    turn = {**turn, "text": "".join(texts)}
                for request in request_logs.requests_of(turn, fields.time_of(turn)):
                    request.session, request.names, request.follows = session, (session,), session
                    request.think_time = fields.delay_of(turn)
                    request.is_increment = turn.get("messages") is None  # it sends `messages` as they are
                    yield request
