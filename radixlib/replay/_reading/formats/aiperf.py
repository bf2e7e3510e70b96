"""aiperf's rows of text: `text_input` in a Mooncake row, `texts` for one turn, or a whole session as `turns`."""

from collections.abc import Iterator

from radixlib.replay._reading import fields, request_logs
from radixlib.replay._reading.fields import Row, as_object, blaming_item, first_present, objects_in
from radixlib.replay._reading.formats.base import Format
from radixlib.replay._reading.request import Request

_CONTENT = ("text", "texts", "image", "images", "audio", "audios", "video", "videos")


class AIPerfText(Format):
    name = "aiperf"
    time_unit = "ms"

    def __init__(self) -> None:
        self._rows = 0

    @staticmethod
    def recognises(row: Row) -> bool:
        turns = row.get("turns")
        if isinstance(turns, list) and turns and request_logs.flattened(row) is None:
            return first_present(as_object(turns[0]), _CONTENT) is not None
        return first_present(row, ("messages", "prompt", "input", "text_input", "texts")) in ("text_input", "texts")

    def requests(self, row: Row) -> Iterator[Request]:
        self._rows += 1
        session = fields.session_of(row, fields.SESSION_FIELDS) or self._rows
        for number, turn in enumerate(objects_in(row, "turns") if "turns" in row else [row], 1):
            with blaming_item("turn", number):
                turn = fields.without_nulls(turn)
                body = {"text": _text(turn), **turn} if first_present(turn, _CONTENT) else turn
                for request in request_logs.requests_of(request_logs.flattened(body) or body, fields.time_of(turn)):
                    request.session, request.names, request.follows = session, (session,), session
                    request.is_scope, request.think_time = False, fields.delay_of(turn)
                    request.is_increment = "turns" in row or "text_input" in turn  # any other row is sent as it is
                    yield request


def _text(turn: Row) -> str:
    """Each of `texts` is a string, or an object with a list of them as its `contents`."""
    texts = turn.get("texts", [])
    if isinstance(texts, list):
        groups = [text.get("contents") if isinstance(text, dict) else [text] for text in texts]
        if all(isinstance(group, list) and all(isinstance(text, str) for text in group) for group in groups):
            return "".join(text for group in groups for text in group or ())
    raise ValueError(f"'texts' must be a list of texts, not {fields.show(texts)}")
