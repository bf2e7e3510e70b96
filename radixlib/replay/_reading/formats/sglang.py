"""SGLang's request log, from `--log-requests --log-requests-format json --log-requests-level 3`."""

from collections.abc import Iterator

from radixlib.replay import limits
from radixlib.replay._reading import fields, request_logs
from radixlib.replay._reading.fields import Row, as_object
from radixlib.replay._reading.formats.base import Format
from radixlib.replay._reading.request import Request

_ADVICE = "start SGLang with --log-requests-level 3"
_KEPT = 1024  # of a longer prompt, level 2 keeps this many items or characters at each end


class SGLangLog(Format):
    name = "sglang log"
    why_empty = "a request counts once the log has its 'request.finished' event"

    @staticmethod
    def recognises(row: Row) -> bool:
        return isinstance(row.get("obj"), dict) or ("event" in row and str(row["event"]).startswith("scheduler."))

    def requests(self, row: Row) -> Iterator[Request]:
        if row.get("event", "request.finished") != "request.finished" or str(row.get("rid")).startswith("HEALTH_CHECK"):
            return
        body, answer = as_object(fields.required(row, "obj")), as_object(row.get("out"))
        prompt = body.get("input_ids") or body.get("text")
        if prompt is None:
            raise ValueError(f"the request {fields.LENGTHS_ONLY}; {_ADVICE}")
        if isinstance(prompt, str | list) and _is_cut(prompt):
            raise ValueError(f"the log has left out the middle of the prompt; {_ADVICE}")
        time = fields.time_of(row)
        latency = fields.to_number(as_object(answer.get("meta_info")).get("e2e_latency"))
        if time.style == fields.DATE and latency is not None and 0 <= latency <= limits.MAX_TIME:
            time = time._replace(value=time.value - latency)  # the line was written when the request ended
        tenancy = {"model": body.get("lora_path"), "cache_salt": body.get("cache_salt") or body.get("extra_key")}
        for request in request_logs.requests_of({**body, **tenancy, "response": answer}, time):
            if not request.session:
                request.session, request.is_scope = fields.session_of(body, ("routing_key",)), True
            yield request


def _is_cut(prompt: str | list[object]) -> bool:
    mark = "..." if isinstance(prompt, str) else ["..."]
    return len(prompt) == 2 * _KEPT + len(mark) and prompt[_KEPT:-_KEPT] == mark
