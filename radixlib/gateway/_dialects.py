"""What one parsed event, or a whole answer, says in each dialect. A field of the wrong shape counts as missing."""

from dataclasses import dataclass
from typing import Any

_RESPONSE_ENDS = ("response.completed", "response.incomplete", "response.failed")
_GENERATED = (
    "content",
    "text",
    "reasoning",
    "reasoning_content",
    "refusal",
    "tool_calls",
    "function_call",
    "audio",
    "token_ids",
    "output_ids",
)
_MAX_COUNT = 2**53


@dataclass(slots=True)
class News:
    has_token: bool = False
    is_last: bool = False
    id: str | None = None
    stop_reason: str | None = None
    error: str | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None


def read_event(value: object) -> News:
    news = News()
    # SGLang answers a batch with a list. The first answer stands for all.
    event = _object(value[0] if isinstance(value, list) and value else value)
    kind = _text(event.get("type")) or ""
    if kind == "error" or event.get("object") == "error" or event.get("error"):
        news.error = _message(event.get("error") or event)
        news.is_last = kind == "error" and "error" in event  # only Anthropic sends nothing after an error
    if kind.startswith("response."):
        _read_response(_object(event.get("response")), news)
        # A function's name is generated too, and comes before its first delta.
        news.has_token |= bool(event.get("delta") or _object(event.get("item")).get("name"))
        news.is_last = kind in _RESPONSE_ENDS
    elif event.get("object") == "response":
        _read_response(event, news)
    elif kind.startswith(("message", "content_block")):
        _read_anthropic(event, news)
        news.is_last = kind == "message_stop"
    elif "meta_info" in event:
        _read_sglang(event, news)
    else:
        _read_choices(event, news)
    return news


def _read_choices(event: dict[str, Any], news: News) -> None:
    news.id = _text(event.get("id") or event.get("request_id"))
    choices = event.get("choices")
    for choice in map(_object, choices if isinstance(choices, list) else ()):
        news.has_token |= _has_token(choice) or _has_token(_object(choice.get("delta") or choice.get("message")))
        news.stop_reason = _text(choice.get("finish_reason")) or news.stop_reason
    _read_usage(_object(event.get("usage")), news)


def _read_response(response: dict[str, Any], news: News) -> None:
    news.id = _text(response.get("id"))
    news.has_token = bool(response.get("output"))
    if response.get("status") not in ("queued", "in_progress"):
        news.stop_reason = _text(_object(response.get("incomplete_details")).get("reason") or response.get("status"))
    if response.get("error"):
        news.error = _message(response["error"])
    _read_usage(_object(response.get("usage")), news)


def _read_anthropic(event: dict[str, Any], news: News) -> None:
    message = _object(event.get("message")) or event
    delta, block = _object(event.get("delta")), _object(event.get("content_block"))
    news.id = _text(message.get("id"))
    news.has_token = bool(message.get("content")) or any(
        part.get(name) for part in (delta, block) for name in ("text", "thinking", "partial_json", "name", "data")
    )
    news.stop_reason = _text(delta.get("stop_reason") or message.get("stop_reason"))
    usage = _object(message.get("usage"))
    _read_usage(usage, news)
    news.cached_tokens = _count(usage.get("cache_read_input_tokens"))
    if news.prompt_tokens is not None:  # here `input_tokens` leaves out what was read from the cache or written to it
        news.prompt_tokens += (news.cached_tokens or 0) + (_count(usage.get("cache_creation_input_tokens")) or 0)


def _read_sglang(event: dict[str, Any], news: News) -> None:
    details = _object(event["meta_info"])
    reason = details.get("finish_reason")
    news.id = _text(details.get("id"))
    news.has_token = _has_token(event)
    news.stop_reason = _text(_object(reason).get("type") or reason)
    if _object(reason).get("status_code"):  # the engine aborted it, and not at the client's wish
        news.error = _message(reason)
    _read_usage(details, news)


def _read_usage(usage: dict[str, Any], news: News) -> None:
    details = _object(usage.get("prompt_tokens_details") or usage.get("input_tokens_details")) or usage
    news.prompt_tokens = _count(usage.get("prompt_tokens", usage.get("input_tokens")))
    news.output_tokens = _count(usage.get("completion_tokens", usage.get("output_tokens")))
    news.cached_tokens = _count(details.get("cached_tokens"))


def _has_token(holder: dict[str, Any]) -> bool:
    return any(map(holder.get, _GENERATED))


def _message(error: object) -> str:
    return _text(_object(error).get("message") or error) or "the engine gave no message"


def _object(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _text(value: object) -> str | None:
    return value if isinstance(value, str) and value else None


def _count(value: object) -> int | None:
    return value if type(value) is int and 0 <= value < _MAX_COUNT else None
