"""How a request's turn ended, which tells `adaptive` how soon its conversation may come back."""

from typing import Any

from sglang.srt.runtime_context import get_serving

from radixlib.integrations._ending import Ending


class Endings:
    """Tells tool calls apart if there is a `tokenizer`, and `--tool-call-parser` says what they look like.

    Only the HTTP server's process parses answers, so the scheduler's has to ask the same detector again.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._detector = tokenizer, None
        name = get_serving().tool_call_parser
        if tokenizer is not None and name not in (None, "auto"):  # "auto" stays if SGLang has not recognised the format
            from sglang.srt.function_call.function_call_parser import FunctionCallParser

            self._detector = FunctionCallParser([], name, tokenizer).detector

    def of(self, req: Any) -> Ending:
        reason = req.finished_reason.to_json() if req.finished() else None
        if reason is None or reason["type"] == "abort":
            return Ending()
        length = len(req.output_ids)
        if self._detector is None or reason["type"] == "length":
            return Ending(None, length)
        if self._detector.has_tool_call(self._tokenizer.decode(list(req.output_ids))):
            return Ending("tool_call", length)
        # A stop string can end a call that is written as text, and a grammar can force a call in another form.
        is_sure = not isinstance(reason.get("matched"), str) and req.grammar is None
        return Ending("end_of_turn" if is_sure else None, length)
