"""How a request's turn ended, which tells `adaptive` how soon its conversation may come back.

vLLM finds stop strings and parses tool calls in another process. What cannot be told for sure here is left unsaid.
"""

import re
from typing import Any

from vllm.v1.request import RequestStatus

from radixlib.integrations._ending import Ending

_TOOL_CALL_TOKEN = re.compile(r"(tool|function).?call|<\|(call|python_tag)\|>", re.IGNORECASE)
# Llama 3 marks the calls of its built-in tools with it, and writes all others as plain JSON.
_MARKS_SOME_CALLS = "<|python_tag|>"
# The engine goes on for a few tokens before it hears of a stop string.
_LAST_TOKENS = 64


class Endings:
    """Reads the endings of one model's requests. `tokenizer` may be None."""

    def __init__(self, tokenizer: Any = None) -> None:
        self._tokenizer = tokenizer
        named: dict[str, int] = {}
        if tokenizer is not None:
            named = dict(zip(tokenizer.all_special_tokens, tokenizer.all_special_ids, strict=True))
            named |= tokenizer.get_added_vocab()
        markers = {text: token for text, token in named.items() if _TOOL_CALL_TOKEN.search(text)}
        self._markers = frozenset(markers.values())
        # A tokenizer can inherit tokens that its model does not use. The chat template shows how calls are written.
        template = getattr(tokenizer, "chat_template", None)
        self._marks_every_call = any(
            text != _MARKS_SOME_CALLS and (not isinstance(template, str) or text in template) for text in markers
        )

    def of(self, request: Any) -> Ending:
        length = request.num_output_tokens
        if request.status == RequestStatus.FINISHED_LENGTH_CAPPED:
            return Ending(None, length)
        has_stopped = request.status == RequestStatus.FINISHED_STOPPED
        if not (has_stopped or self._met_stop_string(request)):
            return Ending()
        if not self._markers.isdisjoint(request.output_token_ids[:]):
            return Ending("tool_call", length)
        # A stop string can end a call that is written as text, and a grammar can force a call without its token.
        is_sure = has_stopped and self._marks_every_call and not request.use_structured_output
        return Ending("end_of_turn" if is_sure else None, length)

    def _met_stop_string(self, request: Any) -> bool:
        """The API server then aborts the request, as it does when a client leaves."""
        stops = getattr(request.sampling_params, "stop", None)
        if request.status != RequestStatus.FINISHED_ABORTED or not stops or self._tokenizer is None:
            return False
        text = self._tokenizer.decode(request.output_token_ids[-_LAST_TOKENS:], skip_special_tokens=False)
        return any(stop in text for stop in stops)
