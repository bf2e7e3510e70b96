"""ShareGPT's conversations, and the data sets that copy its layout. Each answer was one request."""

from collections.abc import Iterator
from typing import Any

from radixlib.replay._reading import fields, request_logs
from radixlib.replay._reading.fields import Row, as_object, first_present, objects_in
from radixlib.replay._reading.formats.base import Format
from radixlib.replay._reading.request import Request

_NAMES = ("conversations", "conversation", "items")
_ROLES = dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant") | {"human": "user"}
_EMPTY_ANSWER = request_logs.text_of({"messages": [{"role": "assistant", "content": ""}]})


class ShareGPT(Format):
    name = "sharegpt"

    def __init__(self) -> None:
        self._rows = 0

    @staticmethod
    def recognises(row: Row) -> bool:
        turns = row.get(name) if (name := first_present(row, _NAMES)) else None
        return isinstance(turns, list) and (name != "items" or any("from" in as_object(turn) for turn in turns))

    def requests(self, row: Row) -> Iterator[Request]:
        self._rows += 1
        messages: list[dict[str, Any]] = []
        body = {"tools": row.get("tools"), "system": row.get("system"), "messages": messages}
        for turn in objects_in(row, first_present(row, _NAMES) or _NAMES[0]):
            message = _message(turn)
            if message["role"] == "assistant" and messages and messages[-1]["role"] != "assistant":
                is_call = turn.get("from") == "function_call" or turn.get("tool_calls")
                ending = {"output_length": _length(message), "finish_reason": "tool_calls" if is_call else "stop"}
                yield from self._request(body | ending)
            messages.append(message)
        if messages and messages[-1]["role"] not in ("assistant", "system"):
            yield from self._request(body)

    def _request(self, body: Row) -> Iterator[Request]:
        for request in request_logs.requests_of(body, fields.time_of(body)):
            request.session = self._rows
            yield request


def _message(turn: Row) -> dict[str, Any]:
    speaker, content = turn.get("from", turn.get("role")), turn.get("value", turn.get("content"))
    if not isinstance(speaker, str) or not isinstance(content, str | list | None):
        raise ValueError(f"a turn needs 'from' and 'value', or 'role' and 'content', not {fields.show(turn)}")
    return {**turn, "role": _ROLES.get(speaker.lower(), speaker.lower()), "content": content}


def _length(answer: dict[str, Any]) -> int:
    characters = len(request_logs.text_of({"messages": [answer]})) - len(_EMPTY_ANSWER)
    return -(-characters // request_logs.CHARS_PER_TOKEN)
