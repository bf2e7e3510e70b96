"""How a request's turn ended, which tells `adaptive` how soon its conversation may come back."""

from collections.abc import Callable
from typing import Any, Literal

from sglang.srt.managers.req_types import FINISH_LENGTH
from sglang.srt.runtime_context import get_serving

OutcomeReader = Callable[[Any], Literal["tool_call", "end_of_turn"] | None]


def outcome_reader(tokenizer: Any) -> OutcomeReader | None:
    """A function of a finished request, if `--tool-call-parser` says what the model's tool calls look like.

    Only the HTTP server's process parses answers, so the scheduler's has to ask the same detector again.
    """
    name = get_serving().tool_call_parser
    if tokenizer is None or name in (None, "auto"):  # "auto" stays if SGLang has not recognised the model's format
        return None

    from sglang.srt.function_call.function_call_parser import FunctionCallParser

    detector = FunctionCallParser([], name, tokenizer).detector

    def read(req: Any) -> Literal["tool_call", "end_of_turn"] | None:
        if isinstance(req.finished_reason, FINISH_LENGTH):
            return None
        return "tool_call" if detector.has_tool_call(tokenizer.decode(req.output_ids.tolist())) else "end_of_turn"

    return read
