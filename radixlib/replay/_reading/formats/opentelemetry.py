"""OpenTelemetry spans of model calls, as OTLP JSON, from Jaeger, or from an SDK's console exporter.

It reads the attributes of the GenAI conventions and of Vercel's AI SDK, and the numbered ones of OpenLLMetry and
OpenInference.
"""

from collections.abc import Collection, Iterator
from typing import Any

from radixlib.replay._reading import fields, request_logs
from radixlib.replay._reading.fields import Row, as_object, first_present, objects_in, parsed
from radixlib.replay._reading.formats.base import Format
from radixlib.replay._reading.request import Request

_NESTING = ("resourceSpans", "resource_spans", "batches", "scopeSpans", "scope_spans", "spans")
_START_FIELDS = ("startTimeUnixNano", "start_time_unix_nano", "start_time", "startTime")
# These spans generate nothing, or repeat the messages of the model calls inside them.
_NO_MODEL_CALL = ("invoke_agent", "create_agent", "invoke_workflow", "execute_tool", "retrieval", "embeddings")
_ATTRIBUTES = {
    "model": ("gen_ai.request.model", "llm.model_name"),
    "session_id": ("gen_ai.conversation.id", "session.id"),
    "prompt_tokens": ("gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens", "llm.token_count.prompt"),
    "output_length": ("gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens", "llm.token_count.completion"),
    "max_tokens": ("gen_ai.request.max_tokens",),
    "finish_reason": ("gen_ai.response.finish_reasons", "gen_ai.completion.0.finish_reason", "llm.finish_reason"),
    "system": ("gen_ai.system_instructions",),
    "tools": ("gen_ai.tool.definitions", "ai.prompt.tools"),
    "output": ("gen_ai.output.messages", "gen_ai.completion.0.content", "llm.output_messages.0.message.content"),
    "messages": ("gen_ai.input.messages", "gen_ai.prompt", "ai.prompt.messages"),
}
_NUMBERED = {"messages": ("gen_ai.prompt.", "llm.input_messages."), "tools": ("llm.request.functions.", "llm.tools.")}
_DROPPED = ("droppedAttributesCount", "dropped_attributes_count", "otel.dropped_attributes_count")
_USUAL_LIMIT = 128
_ERRORS = (2, "STATUS_CODE_ERROR", "ERROR")


class OpenTelemetry(Format):
    name = "opentelemetry"
    why_empty = (
        f"no span has a model call's messages, so the file {fields.LENGTHS_ONLY}; "
        "set OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
    )

    def __init__(self) -> None:
        self._parents: dict[str, str] = {}  # of all spans
        self._calls: list[str | None] = []  # each request's span

    @staticmethod
    def recognises(row: Row) -> bool:
        row = as_object(row.get("result")) or row
        if isinstance(traces := row.get("data"), list) and traces:
            return "spans" in as_object(traces[0])
        return bool(first_present(row, _NESTING) or ("attributes" in row and first_present(row, _START_FIELDS)))

    def requests(self, row: Row) -> Iterator[Request]:
        row = as_object(row.get("result")) or row  # Jaeger's /api/v3
        if name := first_present(row, (*_NESTING, "data")):
            for member in objects_in(row, name):
                yield from self.requests(member)
            return
        span = self._note_parent(row)
        attributes = own = _attributes(row.get("attributes") or row.get("tags"))
        for name in filter(row.get, ("events", "logs")):
            for event in objects_in(row, name):
                attributes = _attributes(event.get("attributes") or event.get("fields")) | attributes
        kind = attributes.get("openinference.span.kind", "LLM")
        if kind != "LLM" or attributes.get("gen_ai.operation.name") in _NO_MODEL_CALL:
            return
        body = _body(attributes)
        if any(body.values()) and _has_lost_attributes(row, own, body):
            raise ValueError("the SDK has dropped attributes of a model call; raise OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT")
        if body.get("messages") and _has_failed(row, attributes) and not body.get("output_length"):
            self.skipped["that failed"] += 1
        elif body.get("messages"):
            for request in request_logs.requests_of(body, fields.time_of(row, _START_FIELDS)):
                self._calls.append(span)
                yield request

    def finish(self) -> Collection[int]:
        """A framework's span around a client library's is the same call. The inner one is nearer to the engine."""
        outer: set[str] = set()
        for span in self._calls:
            while (span := self._parents.get(span or "")) and span not in outer:
                outer.add(span)
        repeats = [place for place, span in enumerate(self._calls) if span in outer]
        if len(repeats) == len(self._calls) > 0:
            raise ValueError("the spans are each other's parents")
        self.skipped["that repeat a span inside them"] += len(repeats)
        return repeats

    def _note_parent(self, row: Row) -> str | None:
        """Returns the span's own name."""
        ids = {name.lower().replace("_", ""): value for name, value in {**row, **as_object(row.get("context"))}.items()}
        references = [
            one for one in map(as_object, _list_of(row.get("references"))) if one.get("refType") == "CHILD_OF"
        ]
        parent = ids.get("parentspanid") or ids.get("parentid") or next((one.get("spanID") for one in references), None)
        span = f"{ids.get('traceid')} {ids['spanid']}" if ids.get("spanid") else None
        if span and parent:
            self._parents[span] = f"{ids.get('traceid')} {parent}"
        return span


def _has_lost_attributes(row: Row, attributes: Row, body: Row) -> bool:
    """Python's console exporter gives no count. A full span has lost either its first attributes or its last."""
    if any(fields.to_number(holder.get(name)) for holder in (row, attributes) for name in _DROPPED):
        return True
    return (
        "context" in row and len(attributes) == _USUAL_LIMIT and not (body.get("model") and body.get("output_length"))
    )


def _has_failed(row: Row, attributes: Row) -> bool:
    status = as_object(row.get("status"))
    return (status.get("code") or status.get("status_code") or attributes.get("otel.status_code")) in _ERRORS


def _list_of(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def _body(attributes: Row) -> dict[str, Any]:
    found = {field: first_present(attributes, names) for field, names in _ATTRIBUTES.items()}
    body = {field: parsed(attributes[name]) for field, name in found.items() if name}
    for field, prefixes in _NUMBERED.items():
        body[field] = body.get(field) or _numbered(attributes, prefixes)
    if isinstance(body.get("finish_reason"), list):
        body["finish_reason"] = next(iter(body["finish_reason"]), None)
    return body


def _numbered(attributes: Row, prefixes: tuple[str, ...]) -> list[dict[str, Any]]:
    """Objects from attributes such as `gen_ai.prompt.2.role`. Deeper fields, as of tool calls, become parts."""
    items: dict[int, dict[str, Any]] = {}
    for name in sorted(attributes):
        for prefix in filter(name.startswith, prefixes):
            number, _, field = name.removeprefix(prefix).partition(".")
            if number.isdecimal() and len(number) < 10 and not field.endswith(("id", "type")):
                item, field = items.setdefault(int(number), {}), field.removeprefix("message.")
                if "." in field:
                    item.setdefault("parts", []).append(str(attributes[name]))
                elif field != "parts":
                    item[field] = attributes[name]
    return [items[number] for number in sorted(items)]


def _attributes(value: object) -> dict[str, Any]:
    """OTLP has a list of keys and typed values, where an SDK has a plain object."""
    if not isinstance(value, list):
        return as_object(value)
    return {str(pair.get("key")): _untyped(pair.get("value")) for pair in map(as_object, value)}


def _untyped(value: object) -> Any:
    if not isinstance(value, dict):
        return value
    kind, content = next(iter(value.items()), ("", None))
    members = as_object(content).get("values") if isinstance(content, dict) else None
    if kind.startswith("array"):
        return [_untyped(member) for member in _list_of(members)]
    return _attributes(members) if kind.startswith("kvlist") else content
