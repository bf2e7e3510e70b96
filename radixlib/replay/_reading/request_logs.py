"""What a logged request says: its prompts, its lengths and how it ended. Every format that holds text comes here."""

from collections.abc import Iterator
from typing import Any

from radixlib.gateway import prompt_of
from radixlib.replay import limits
from radixlib.replay._common.hashing import digest
from radixlib.replay._reading import fields
from radixlib.replay._reading.fields import (
    Row,
    Time,
    as_object,
    first_present,
    show,
    to_number,
    token_ids,
    whole_number,
)
from radixlib.replay._reading.request import Request

CHARS_PER_TOKEN = 4
DEFAULT_OUTPUT_LENGTH = 256
TIME_FIELDS = (
    "timestamp",
    "time",
    "ts",
    "created",
    "created_at",
    "arrival_time",
    "@timestamp",
    "start_time",
    "startTime",
)
_TOKEN_FIELDS = ("prompt_token_ids", "input_ids", "token_ids", "tokens")
PROMPT_FIELDS = ("messages", "prompt", "input", "text", *_TOKEN_FIELDS, "text_input", "inputs", "contents")

_WRAPPERS = ("body", "request", "request_body", "params", "payload", "proxy_server_request", "input")
_SETTINGS = ("model_parameters", "modelParameters", "optional_params", "invocation_params")
_INPUT_FIELDS = (
    "prompt_tokens",
    "input_tokens",
    "prompt_length",
    "input_length",
    "prompt_len",
    "num_prompt_tokens",
    "promptTokens",
    "inputTokens",
    "promptTokenCount",
)
_OUTPUT_FIELDS = (
    "output_length",
    "completion_tokens",
    "output_tokens",
    "output_len",
    "num_output_tokens",
    "completionTokens",
    "outputTokens",
    "candidatesTokenCount",
    "eval_count",
)
_OUTPUT_TOKEN_FIELDS = ("output_token_ids", "output_ids", "completion_token_ids")
_ANSWER_FIELDS = ("output", "output_text", "completion", "answer", "generated_text", "response", "content")
_TEXT_HOLDERS = ("message", "content", "text", "parts", "reasoning_content", "tool_calls", "function", "arguments")
_COUNTS = ("usage", "meta_info", "usageMetadata")
_OUTPUT_LIMITS = ("max_completion_tokens", "max_output_tokens", "max_tokens", "max_new_tokens")
_BESIDE_INPUT_TOKENS = ("cache_read_input_tokens", "cache_creation_input_tokens")  # Anthropic counts these apart


def bare_prompt(value: Any) -> Any:
    """A line that is only a text, token ids or messages, as a request body."""
    if isinstance(value, str):
        return {"prompt": value}
    if isinstance(value, list):
        return {"messages" if value and isinstance(value[0], dict) else "token_ids": value}
    return value


def flattened(row: Row) -> Row | None:
    """A logged request as one flat mapping, or None if `row` holds no prompt."""
    for name in _SETTINGS:
        if name in row and (settings := as_object(row[name])):
            row = {**settings, **fields.without_nulls(row)}
    # Batch files and proxies' logs wrap the body, and keep the time and the response beside it.
    for wrapper in _WRAPPERS:
        if wrapper not in row or (wrapper == "input" and not isinstance(row[wrapper], dict)):
            continue  # there, a string is a prompt even if it is JSON
        if (body := as_object(row.get(wrapper))) and first_present(body, PROMPT_FIELDS):
            return {name: item for name, item in row.items() if name not in PROMPT_FIELDS} | body
    return row if first_present(row, PROMPT_FIELDS) else None


def response_of(body: Row) -> Row:
    response = as_object(body.get("response") or body.get("response_body"))
    return {**as_object(response.get("body")), **response}


def requests_of(body: Row, time: Time) -> Iterator[Request]:
    """The request, or one for each prompt of a batch, since an engine serves those one by one."""
    prompts, response = _prompts(body), response_of(body)
    holders = [
        holder
        for part in (body, response)
        if part
        for holder in (part, *(as_object(part[name]) for name in _COUNTS if name in part))
        if holder
    ]
    answers, stated, size = _output_length(holders), _input_length(holders), sum(map(len, prompts))
    session, is_scope = fields.conversation_of(body)
    for number, prompt in enumerate(prompts):
        is_text = isinstance(prompt, str)
        yield Request(
            time,
            prompt,
            _guessed_output_length(body, holders, len(prompts)) if answers is None else answers // len(prompts),
            is_output_guessed=answers is None,
            stated_length=stated * len(prompt) // size if is_text and size else 0,
            scope=digest(repr((is_text, body.get("model"), body.get("cache_salt")))),
            session=session,
            is_scope=is_scope,
            outcome=_outcome(holders),
            in_batch=number > 0,
        )


def text_of(body: Row) -> str | list[int]:
    try:
        return prompt_of(body)
    except TypeError as error:
        raise ValueError(error) from error


def _output_length(holders: list[Row]) -> int | None:
    for holder in holders:
        if name := first_present(holder, _OUTPUT_FIELDS):
            return whole_number(name, holder[name])
        if (name := first_present(holder, _OUTPUT_TOKEN_FIELDS)) and isinstance(holder[name], list):
            return len(holder[name])
    return None


def _input_length(holders: list[Row]) -> int:
    """0 if the log does not say, as it does not for a request that failed."""
    for holder in holders:
        for name in _INPUT_FIELDS:
            if name in holder and (length := to_number(holder[name])) is not None and length >= 0:
                names = (name, *_BESIDE_INPUT_TOKENS) if name == "input_tokens" else (name,)
                return sum(whole_number(each, holder.get(each) or 0) for each in names)
    return 0


def _answer_characters(holder: Row) -> int:
    if isinstance(choices := holder.get("choices"), list):
        return _characters_in(choices[:1])
    name = first_present(holder, _ANSWER_FIELDS) or ""
    is_an_object = name == "response" and str(holder[name])[:1] == "{"  # which is one of the holders itself
    return 0 if is_an_object else _characters_in(holder.get(name))


def _characters_in(value: object) -> int:
    """Of the text in an answer of any API's shape."""
    if isinstance(value, dict):
        return sum(_characters_in(value.get(name)) for name in _TEXT_HOLDERS)
    return sum(map(_characters_in, value)) if isinstance(value, list) else len(value) if isinstance(value, str) else 0


def _guessed_output_length(body: Row, holders: list[Row], prompts: int) -> int:
    """From the answer's text, or else the request's own limit on an answer, or a usual length."""
    if characters := next(filter(None, map(_answer_characters, holders)), 0):
        return -(-characters // CHARS_PER_TOKEN // prompts)
    for holder in (body, as_object(body.get("sampling_params")), as_object(body.get("parameters"))):
        if name := first_present(holder, _OUTPUT_LIMITS):
            # Clients say "no limit" with -1, or with the largest integer that they have.
            if (limit := to_number(holder[name])) is not None and (limit == -1 or limit > limits.MAX_TOKENS):
                break
            return whole_number(name, holder[name])
    return DEFAULT_OUTPUT_LENGTH


def _outcome(holders: list[Row]) -> str | None:
    for holder in holders:
        choices = holder.get("choices")
        ending = as_object(choices[0]) if isinstance(choices, list) and choices else holder
        if reason := ending.get("finish_reason") or ending.get("stop_reason"):
            return fields.outcome_of(reason.get("type") if isinstance(reason, dict) else reason)
        if holder.get("object") == "response" and isinstance(output := holder.get("output"), list) and output:
            return "tool_call" if str(as_object(output[-1]).get("type")).endswith("_call") else "end_of_turn"
    return None


def _prompts(body: Row) -> list[str | list[int]]:
    name = next((name for name in _TOKEN_FIELDS if isinstance(body.get(name), list)), None)
    # In a responses request, `prompt` and `text` are objects of options.
    present = [name for name in PROMPT_FIELDS if body.get(name) is not None]
    if not present:
        raise ValueError(f"it has no prompt, but the fields {show(list(body))}")
    name = name or min(present, key=lambda name: isinstance(body[name], dict))
    value = body[name]
    if name == "messages" and isinstance(value, str):  # from a database's column, or LiteLLM's for a completion
        value = fields.parsed(value)
        body = {**body, name: value if isinstance(value, list) else [{"role": "user", "content": body[name]}]}
    if not isinstance(body[name], list if name in _TOKEN_FIELDS else str | list):
        raise ValueError(f"{name!r} is not a prompt: {show(value)}")
    if name != "messages" and isinstance(value, list):
        kinds = set(map(type, value))
        if kinds == {list}:
            return [token_ids(name, item) for item in value]
        if name in _TOKEN_FIELDS or (value and isinstance(value[0], int | float)):
            return [token_ids(name, value)]
        if kinds == {str}:
            return value
    prompt = text_of(body)
    if isinstance(prompt, str) and "redacted-by-litellm" in prompt[-21:]:
        raise ValueError(f"LiteLLM has redacted the messages, so the row {fields.LENGTHS_ONLY}")
    return [prompt]
