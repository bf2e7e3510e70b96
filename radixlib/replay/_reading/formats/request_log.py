"""Plain request logs: bodies, prompts or token ids, as batch files and proxies such as LiteLLM keep them."""

from collections.abc import Iterator
from typing import Any

from radixlib.replay._reading import fields, litellm, request_logs
from radixlib.replay._reading.fields import Row
from radixlib.replay._reading.formats.base import Format
from radixlib.replay._reading.request import Request


class RequestLog(Format):
    name = "request log"

    @staticmethod
    def recognises(row: Row) -> bool:
        return request_logs.flattened(row) is not None or litellm.wrote(row)

    def as_row(self, value: Any) -> Row:
        return super().as_row(request_logs.bare_prompt(value))

    def requests(self, row: Row) -> Iterator[Request]:
        is_litellms = litellm.wrote(row)
        if reason := "that failed" * _has_failed(row) or (is_litellms and litellm.why_no_engine_saw(row)):
            self.skipped[reason] += 1
            return
        if is_litellms and litellm.lacks_prompt(row):
            raise ValueError(litellm.NO_PROMPT)
        body = request_logs.flattened(row)
        if body is None:
            raise fields.OtherFormatError(f"the row has no prompt, but the fields {fields.show(list(row))}")
        is_aiperfs = ("delay" in row and "session_id" in row) or isinstance(row.get("payload"), dict)
        if is_aiperfs:
            self.time_unit = "ms"
        for request in request_logs.requests_of(body, fields.time_of(body, request_logs.TIME_FIELDS)):
            if is_litellms:  # it draws a session for each call that names none
                litellm.check_whole(request.prompt)
                request.is_made_up, request.is_scope = not request.is_scope, True
            response_id = request_logs.response_of(body).get("id")
            request.names = (request.session, str(response_id)) if response_id else (request.session,)
            if body.get("previous_response_id"):
                request.follows = str(body["previous_response_id"])
                request.is_increment = request.states_whole_length = True
            elif request.session and body.get("delay") is not None and "session_id" in body:
                request.follows, request.think_time = request.session, fields.delay_of(body)
            yield request


def _has_failed(row: Row) -> bool:
    statuses = row.get("status"), row.get("status_code"), request_logs.response_of(row).get("status_code")
    return any(status == "failure" or 400 <= (fields.to_number(status) or 0) < 600 for status in statuses)
