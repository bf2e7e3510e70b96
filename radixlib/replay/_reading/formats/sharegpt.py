"""ShareGPT's conversations, and the data sets that copy its layout. Each answer was one request."""

from collections.abc import Iterator
from typing import Any

from radixlib.replay._reading import fields, request_logs
from radixlib.replay._reading.fields import Row, first_present, objects_in
from radixlib.replay._reading.formats.base import Format
from radixlib.replay._reading.request import Request

_NAMES = ("conversations", "conversation")
_ANSWERERS = ("assistant", "gpt", "chatgpt", "bing", "bard", "model", "function_call")


class ShareGPT(Format):
    name = "sharegpt"

    def __init__(self) -> None:
        self._rows = 0

    @staticmethod
    def recognises(row: Row) -> bool:
        return any(isinstance(row.get(name), list) for name in _NAMES)

    def requests(self, row: Row) -> Iterator[Request]:
        self._rows += 1
        messages: list[dict[str, Any]] = []
        body = {"tools": row.get("tools"), "system": row.get("system"), "messages": messages}
        for turn in objects_in(row, first_present(row, _NAMES) or _NAMES[0]):
            speaker, text = turn.get("from", turn.get("role")), turn.get("value", turn.get("content"))
            if not isinstance(speaker, str) or not isinstance(text, str | None):
                raise ValueError(f"a turn needs 'from' and 'value', or 'role' and 'content', not {fields.show(turn)}")
            is_answer = speaker in _ANSWERERS
            if is_answer and messages and messages[-1]["role"] != "assistant":
                length = -(-len(text or "") // request_logs.CHARS_PER_TOKEN)
                reason = "tool_calls" if speaker == "function_call" else "stop"
                yield from self._request(body | {"output_length": length, "finish_reason": reason})
            role = "assistant" if is_answer else "user" if speaker == "human" else speaker
            messages.append({"role": role, "content": text})
        if messages and messages[-1]["role"] not in ("assistant", "system"):
            yield from self._request(body)

    def _request(self, body: Row) -> Iterator[Request]:
        for request in request_logs.requests_of(body, fields.time_of(body)):
            request.session = self._rows
            yield request
