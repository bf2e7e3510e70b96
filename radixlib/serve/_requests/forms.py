"""The few fields of an audio request's form that choose a worker. The file is passed on unread."""

import re
from email.message import Message
from typing import Any

FIELDS = (b"model", b"stream")


def read_form(data: bytes, content_type: str) -> dict[str, Any]:
    found = {name.decode(): match[2].decode() for name in FIELDS if (match := _field(name, content_type).search(data))}
    return found | {"stream": found.get("stream", "").lower() == "true"}


def with_model(data: bytes, content_type: str, model: str) -> bytes:
    return _field(b"model", content_type).sub(lambda match: match[1] + model.encode(), data)


def _field(name: bytes, content_type: str) -> re.Pattern[bytes]:
    """Its groups are the part's head and its value. No file holds the boundary, so none can pass for a field."""
    header = Message()
    header["Content-Type"] = content_type
    if header.get_content_type() != "multipart/form-data" or not (boundary := header.get_boundary()):
        raise ValueError("it must be multipart/form-data")
    head = rb'--%b\r\n(?:[^\r]+\r\n){0,4}?[^\r]*;\s*name="?%b\b"?\r\n(?:[^\r]+\r\n){0,4}\r\n'
    return re.compile(b"(%b)([^\r]*)" % (head % (re.escape(boundary.encode()), name)))
