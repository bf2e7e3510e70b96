"""AIBrix's workloads: the requests of one moment a row."""

from collections.abc import Iterator

from radixlib.replay._reading import fields, request_logs
from radixlib.replay._reading.fields import Row, blaming_item, objects_in
from radixlib.replay._reading.formats.base import Format
from radixlib.replay._reading.request import Request


class AIBrix(Format):
    name = "aibrix"
    time_unit = "ms"

    @staticmethod
    def recognises(row: Row) -> bool:
        requests = row.get("requests")
        if not isinstance(requests, list) or "timestamp" not in row or "hash_ids" in row or "block_size" in row:
            return False
        return not any(isinstance(entry, dict) and "t" in entry for entry in requests)

    def requests(self, row: Row) -> Iterator[Request]:
        for number, entry in enumerate(objects_in(row, "requests"), 1):
            with blaming_item("request", number):
                prompt = entry.get("prompt")
                is_chat = isinstance(prompt, list) and any(isinstance(message, dict) for message in prompt)
                # Older generators write "Output Length". An unknown length is -1, or pandas' NaN.
                known = ((name, value) for name, value in entry.items() if value == value and value != -1)
                body = {name.lower().replace(" ", "_"): value for name, value in known}
                body |= {"messages": prompt, "prompt": None} if is_chat else {}
                for request in request_logs.requests_of(body, fields.time_of(row)):
                    if request.session:  # its client keeps each session's history, and sends it with the next prompt
                        request.names, request.follows, request.is_increment = (request.session,), request.session, True
                    yield request
