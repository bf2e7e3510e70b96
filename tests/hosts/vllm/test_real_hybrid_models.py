"""Tiny hybrid models in a real vLLM engine on the CPU, with the plug-in and without. Run by `make test-vllm`."""

import json
import os
import subprocess
import sys

import pytest

SETTINGS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "TORCHDYNAMO_DISABLE": "1"}


@pytest.mark.parametrize(
    ("model", "group"),
    [
        ("gemma3", "SlidingWindowManager"),
        ("gpt-oss", "SlidingWindowManager"),
        ("qwen3.5", "MambaManager"),
        ("granite-mamba2", "MambaManager"),
    ],
)
def test_the_answers_are_the_same_through_hits_eviction_and_preemption(model, group, tmp_path):
    report = tmp_path / "report.json"
    command = [sys.executable, "-m", "tests.support.vllm.tiny_models", model, report]
    subprocess.run(command, env=os.environ | SETTINGS, check=True, timeout=900)
    runs = json.loads(report.read_text())
    stock, ours = runs["stock"], runs["radixlib"]
    assert runs["groups"] == ["FullAttentionManager", group] and not runs["has_failed"]
    assert ours["answers"] == stock["answers"]
    assert len(set(map(tuple, ours["answers"]))) == len(ours["answers"]), "the answers do not depend on the prompts"
    assert min(ours["hits"], ours["evictions"], ours["preemptions"]) > 0
