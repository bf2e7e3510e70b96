"""What the cache is told of how each turn ended."""

import os
from unittest.mock import Mock

from sglang.srt.managers import scheduler, tp_worker
from transformers import AutoTokenizer

from radixlib import RadixCache
from radixlib.integrations.sglang import _cache
from tests.support.sglang.engine import Engine, Request, sampling
from tests.support.sglang.flags import ADAPTIVE

TOKENIZER = AutoTokenizer.from_pretrained(os.environ["RADIXLIB_TEST_MODEL"])
CALL = TOKENIZER.encode('Let me look.<tool_call>\n{"name": "ls", "arguments": {}}\n</tool_call><|im_end|>')
TEXT = TOKENIZER.encode("There is nothing in it.<|im_end|>")
STOPS = {"sampling_params": sampling(100, ignore_eos=False, stop_token_ids=[TOKENIZER.eos_token_id])}


def endings(flags, monkeypatch):
    """The outcomes and answer lengths that the cache gets for a tool call, a text, a cut answer and an abort."""
    told = []

    class Listener(RadixCache):
        def insert(self, *arguments, outcome, answer_len):
            told.append((outcome, answer_len))
            return super().insert(*arguments, outcome=outcome, answer_len=answer_len)

    monkeypatch.setattr(_cache, "RadixCache", Listener)
    monkeypatch.setattr(scheduler, "TEST_RETRACT", True)
    monkeypatch.setattr(tp_worker.TpModelWorker, "tokenizer", property(lambda _: TOKENIZER, Mock()), raising=False)
    engine = Engine(f"--max-total-tokens 512 {ADAPTIVE} {flags}")
    answers = {1: CALL, 2: TEXT, 3: CALL, 4: CALL}
    engine.forward = lambda batch: [
        (answers[req.origin_input_ids[0]] + [0])[length - len(req.origin_input_ids)]
        for req, length in zip(batch.reqs, batch.seq_lens.tolist(), strict=True)
    ]
    requests = [Request([1], 0, STOPS), Request([2], 0, STOPS), Request([3], 15), Request([4], 15, abort_after=5)]
    engine.run(requests, at_once=4)
    return sorted((ending for ending in told if ending != (None, None)), key=lambda ending: ending[1])


def test_each_answer_that_ends_is_reported_once_with_its_outcome(monkeypatch):
    expected = [("end_of_turn", len(TEXT)), (None, 15), ("tool_call", len(CALL))]
    assert endings("--tool-call-parser hermes", monkeypatch) == expected


def test_without_a_parser_only_the_length_is_known(monkeypatch):
    assert endings("", monkeypatch) == [(None, len(TEXT)), (None, 15), (None, len(CALL))]
