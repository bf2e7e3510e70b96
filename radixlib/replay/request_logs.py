"""Plain request logs: request bodies, prompts or token ids, which are cut into blocks and hashed here."""

import json
from array import array
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from radixlib.gateway import prompt_of
from radixlib.replay import limits
from radixlib.replay.fields import Row, first_present, show, to_number, token_ids, whole_number
from radixlib.replay.hashing import digest, scramble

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
PROMPT_FIELDS = ("messages", "prompt", "input", "text", "input_ids", "prompt_token_ids", "token_ids", "tokens")

_WRAPPERS = ("body", "request", "request_body", "params")
_TOKEN_FIELDS = ("prompt_token_ids", "input_ids", "token_ids", "tokens")
_OUTPUT_FIELDS = ("output_length", "completion_tokens", "output_tokens")
_OUTPUT_LIMITS = ("max_completion_tokens", "max_output_tokens", "max_tokens", "max_new_tokens")


class Prompt(NamedTuple):
    length: int  # in tokens
    ids: "array[int]"  # of its whole blocks
    scope: int  # within which it shares them
    is_text: bool


def as_row(value: Any) -> Row | None:
    """A logged request as one flat mapping, or None if `value` holds no prompt."""
    if isinstance(value, str):
        return {"prompt": value}
    if isinstance(value, list):
        return {"messages" if value and isinstance(value[0], dict) else "token_ids": value}
    if not isinstance(value, dict):
        return None
    # Batch files and proxies' logs wrap the body, and keep the time and the response beside it.
    for wrapper in _WRAPPERS:
        if (body := _object(value.get(wrapper))) and first_present(body, PROMPT_FIELDS):
            return {name: item for name, item in value.items() if name not in PROMPT_FIELDS} | body
    return value if first_present(value, PROMPT_FIELDS) else None


def read_prompts(row: Row, block_size: int) -> list[Prompt]:
    """The request's prompt, or each prompt of a batch, since an engine serves those one by one."""
    model = (row.get("model"), row.get("cache_salt"))
    return [_cut(prompt, block_size, model) for prompt in _prompts(row)]


def _cut(prompt: str | list[int], block_size: int, model: tuple[object, object]) -> Prompt:
    per_token = CHARS_PER_TOKEN if isinstance(prompt, str) else 1
    length = -(-len(prompt) // per_token)
    if length > limits.MAX_TOKENS:
        raise ValueError(f"the prompt has {length:,} tokens, above the limit of {limits.MAX_TOKENS:,}")
    if isinstance(prompt, str):
        padded = prompt.ljust(length * per_token, "\0")
        symbols = np.frombuffer(padded.encode("utf-32-le", "surrogatepass"), "<u4")
    else:
        symbols = np.array(prompt, np.uint32)
    width = block_size * per_token
    blocks = symbols[: length // block_size * width].reshape(-1, width)
    ids = array("Q", (blocks @ _multipliers(width)).tobytes())
    return Prompt(length, ids, digest(repr((per_token, *model))), isinstance(prompt, str))


def logged_output_length(row: Row) -> int | None:
    """The length of all the request's answers together, if the log has it."""
    response = _object(row.get("response") or row.get("response_body"))
    for holder in (row, response, _object(response.get("body"))):
        for counts in (holder, _object(holder.get("usage")), _object(holder.get("meta_info"))):
            if name := first_present(counts, _OUTPUT_FIELDS):
                return whole_number(name, counts[name])
    return None


def guessed_output_length(row: Row) -> int:
    """The request's own limit on an answer, or a usual length."""
    for holder in (row, _object(row.get("sampling_params"))):
        if name := first_present(holder, _OUTPUT_LIMITS):
            # Clients say "no limit" with -1, or with the largest integer that they have.
            if (limit := to_number(holder[name])) is not None and (limit == -1 or limit > limits.MAX_TOKENS):
                break
            return whole_number(name, holder[name])
    return DEFAULT_OUTPUT_LENGTH


def _object(value: Any) -> dict[str, Any]:
    """A JSON object, also one that a proxy logged as a string. Anything else gives an empty one."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            return {}
    return value if isinstance(value, dict) else {}


def _prompts(row: Row) -> list[str | list[int]]:
    name = next((name for name in _TOKEN_FIELDS if isinstance(row.get(name), list)), None)
    # In a responses request, `prompt` and `text` are objects of options.
    name = name or min(
        (name for name in PROMPT_FIELDS if row.get(name) is not None), key=lambda name: isinstance(row[name], dict)
    )
    value = row[name]
    if not isinstance(value, list if name in _TOKEN_FIELDS else str | list):
        raise ValueError(f"{name!r} is not a prompt: {show(value)}")
    if name != "messages" and isinstance(value, list):
        kinds = set(map(type, value))
        if kinds == {list}:
            return [token_ids(name, item) for item in value]
        if name in _TOKEN_FIELDS or (value and isinstance(value[0], int | float)):
            return [token_ids(name, value)]
        if kinds == {str}:
            return value
    try:
        return [prompt_of(row)]
    except TypeError as error:
        raise ValueError(error) from error


@lru_cache(maxsize=4)
def _multipliers(width: int) -> NDArray[np.uint64]:
    return scramble(np.arange(width)) | np.uint64(1)
