"""Plain request logs: request bodies, prompts or token ids, which are cut into blocks and hashed here."""

from array import array
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from radixlib.gateway import prompt_of
from radixlib.replay import limits
from radixlib.replay.fields import Row, first_present, show, token_ids, whole_number
from radixlib.replay.hashing import digest, scramble

CHARS_PER_TOKEN = 4
DEFAULT_OUTPUT_LENGTH = 256
TIME_FIELDS = ("timestamp", "time", "ts", "created", "created_at", "arrival_time")
PROMPT_FIELDS = ("messages", "prompt", "input", "text", "input_ids", "prompt_token_ids", "token_ids", "tokens")

_TOKEN_FIELDS = ("prompt_token_ids", "input_ids", "token_ids", "tokens")
_OUTPUT_FIELDS = ("output_length", "completion_tokens", "output_tokens")
_OUTPUT_LIMITS = ("max_completion_tokens", "max_output_tokens", "max_tokens", "max_new_tokens")


def as_row(value: Any) -> Row | None:
    """A logged request as one flat mapping, or None if `value` holds no prompt."""
    if isinstance(value, str):
        return {"prompt": value}
    if isinstance(value, list):
        return {"messages" if value and isinstance(value[0], dict) else "token_ids": value}
    if not isinstance(value, dict):
        return None
    # Batch files and proxies' logs wrap the body, and keep the time and the response beside it.
    for wrapper in ("body", "request"):
        if isinstance(body := value.get(wrapper), dict) and first_present(body, PROMPT_FIELDS):
            return {name: item for name, item in value.items() if name not in PROMPT_FIELDS} | body
    return value if first_present(value, PROMPT_FIELDS) else None


def read_prompt(row: Row, block_size: int) -> tuple[int, "array[int]", int]:
    """The prompt's length in tokens, the ids of its whole blocks, and the scope within which it shares them."""
    prompt = _prompt(row)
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
    scope = digest(repr((per_token, row.get("model"), row.get("cache_salt"))))
    return length, array("Q", (blocks @ _multipliers(width)).tobytes()), scope


def read_output_length(row: Row) -> int:
    """The answer's length if the log has it, or else the request's own limit on it."""
    response = row.get("response")
    usage = response.get("usage") if isinstance(response, dict) else row.get("usage")
    for holder, names in (
        (row, _OUTPUT_FIELDS),
        (usage, _OUTPUT_FIELDS),
        (row, _OUTPUT_LIMITS),
        (row.get("sampling_params"), _OUTPUT_LIMITS),
    ):
        if isinstance(holder, dict) and (name := first_present(holder, names)):
            return whole_number(name, holder[name])
    return DEFAULT_OUTPUT_LENGTH


def _prompt(row: Row) -> str | list[int]:
    for name in _TOKEN_FIELDS:
        if isinstance(row.get(name), list):
            return token_ids(name, row[name])
    # In a responses request, `prompt` and `text` are objects of options.
    present = [name for name in PROMPT_FIELDS if row.get(name) is not None]
    name = min(present, key=lambda name: isinstance(row[name], dict))
    value = row[name]
    if name in _TOKEN_FIELDS or not isinstance(value, str | list):
        raise ValueError(f"{name!r} is not a prompt: {show(value)}")
    if name != "messages" and isinstance(value, list) and value and isinstance(value[0], int | float):
        return token_ids(name, value)
    try:
        return prompt_of(row)
    except TypeError as error:
        raise ValueError(error) from error


@lru_cache(maxsize=4)
def _multipliers(width: int) -> NDArray[np.uint64]:
    return scramble(np.arange(width)) | np.uint64(1)
