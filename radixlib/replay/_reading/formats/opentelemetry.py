"""OpenTelemetry spans of model calls, as OTLP JSON, from Jaeger, or from an SDK's console exporter.

It reads the attributes of the GenAI conventions and of Vercel's AI SDK, and the numbered ones of OpenLLMetry and
OpenInference.
"""

from collections.abc import Iterator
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
    "messages": ("gen_ai.input.messages", "gen_ai.prompt", "ai.prompt.messages"),
}
_NUMBERED = {"messages": ("gen_ai.prompt.", "llm.input_messages."), "tools": ("llm.request.functions.", "llm.tools.")}


class OpenTelemetry(Format):
    name = "opentelemetry"
    why_empty = (
        f"no span has a model call's messages, so the file {fields.LENGTHS_ONLY}; "
        "set OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
    )

    @staticmethod
    def recognises(row: Row) -> bool:
        if isinstance(traces := row.get("data"), list) and traces:
            return "spans" in as_object(traces[0])
        return bool(first_present(row, _NESTING) or ("attributes" in row and first_present(row, _START_FIELDS)))

    def requests(self, row: Row) -> Iterator[Request]:
        if name := first_present(row, (*_NESTING, "data")):
            for member in objects_in(row, name):
                yield from self.requests(member)
            return
        attributes = _attributes(row.get("attributes") or row.get("tags"))
        for event in objects_in(row, "events") if row.get("events") else ():
            attributes = _attributes(event.get("attributes")) | attributes
        kind = attributes.get("openinference.span.kind", "LLM")
        if kind == "LLM" and attributes.get("gen_ai.operation.name") not in _NO_MODEL_CALL:
            body = _body(attributes)
            if body.get("messages"):
                yield from request_logs.requests_of(body, fields.time_of(row, _START_FIELDS))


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
        return [_untyped(member) for member in members] if isinstance(members, list) else []
    return _attributes(members) if kind.startswith("kvlist") else content
