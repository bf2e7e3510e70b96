"""What LiteLLM's spend logs and logging payloads hold in the place of a request."""

import re

from radixlib.replay._reading import fields
from radixlib.replay._reading.fields import Row

_OWN_FIELDS = ("call_type", "proxy_server_request", "litellm_call_id")
_CUT = re.compile(r"\.\.\. \(litellm_truncated skipped \d+ chars")
NO_PROMPT = f"the row {fields.LENGTHS_ONLY}; set store_prompts_in_spend_logs in LiteLLM's general_settings"


def wrote(row: Row) -> bool:
    return any(name in row for name in _OWN_FIELDS)


def why_no_engine_saw(row: Row) -> str | None:
    if row.get("cache_hit") in (True, "True"):
        return "that LiteLLM answered from its own cache"
    return "that ran no model" if lacks_prompt(row) and not fields.to_number(row.get("prompt_tokens")) else None


def lacks_prompt(row: Row) -> bool:
    """Unless it is told to store them, it writes empty objects."""
    return not any(fields.parsed(row.get(name)) for name in ("messages", "proxy_server_request", "prompt", "input"))


def check_whole(prompt: object) -> None:
    if isinstance(prompt, str) and _CUT.search(prompt):
        raise ValueError("LiteLLM has truncated the prompt; raise MAX_STRING_LENGTH_PROMPT_IN_DB in its environment")
    if isinstance(prompt, str) and "...truncated by litellm, this logger" in prompt[-200:]:
        raise ValueError("this logger of LiteLLM's has truncated the prompt; use its spend logs, with prompts stored")
