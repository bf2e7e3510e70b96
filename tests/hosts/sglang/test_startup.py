"""What is refused at start-up, and what an SGLang that does not ask for radixlib sees of it."""

import argparse
import dataclasses
import subprocess
import sys

import pytest
from sglang.srt.mem_cache.registry import create_tree_cache
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from sglang.srt.server_args import ServerArgs

from radixlib import ConfigError
from radixlib.integrations.sglang import _support
from tests.support.sglang.calls import build_context
from tests.support.sglang.engine import Engine
from tests.support.sglang.flags import RADIXLIB


def refusal(context):
    with pytest.raises(ConfigError) as raised:
        create_tree_cache(context)
    assert "\n" not in str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize("version", ["0.5.23", "1.0.2", "1.0.10", "1.0.1.post1"])
def test_another_release_is_refused(version, monkeypatch):
    monkeypatch.setattr(_support, "version", lambda name: version)
    assert f"SGLang {version}: install sglang==1.0.1" in refusal(build_context(RADIXLIB))


@pytest.mark.parametrize(
    "flag",
    [
        "--enable-hierarchical-cache",
        "--enable-lmcache",
        "--enable-flexkv",
        "--enable-unified-cache-external-linker",
        "--enable-hisparse",
        "--enable-unified-memory",
        "--enable-session-radix-cache",
        "--enable-streaming-session",
        "--enable-kv-cache-sharding",
        "--disaggregation-mode prefill",
        "--disaggregation-mode decode",
        "--pp-size 2",
        "--dcp-size 2",
        "--attn-cp-size 2",
        "--dllm-algorithm LowConfidence",
        "--kv-canary log",
        "--speculative-algorithm NGRAM",
    ],
)
def test_an_untested_feature_is_refused_by_its_flag(flag):
    """Most of these cannot start on a CPU, so the factory gets the flag as it was parsed."""
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    parsed = ServerArgs.from_cli_args(parser.parse_args(["--model-path", "dummy", *flag.split()]))
    context = dataclasses.replace(build_context(RADIXLIB), server_args=parsed)
    assert refusal(context) == f"radixlib was not tested with {flag}: drop that, or drop {RADIXLIB}"


@pytest.mark.parametrize(
    ("field", "kind"), [("is_hybrid_swa", "sliding-window"), ("is_hybrid_ssm", "recurrent"), ("is_dsa", "sparse")]
)
def test_an_untested_kind_of_model_is_refused(field, kind):
    assert kind in refusal(dataclasses.replace(build_context(RADIXLIB), **{field: True}))


def test_an_encoder_decoder_model_is_refused():
    context = build_context(RADIXLIB)
    context.model_config.is_encoder_decoder = True
    assert "encoder-decoder" in refusal(context)


@pytest.mark.parametrize("pool", ["token_to_kv_pool_allocator", "req_to_token_pool"])
def test_a_pool_of_another_class_is_refused(pool):
    context = build_context(RADIXLIB)
    instance = getattr(context.params, pool)
    instance.__class__ = type("OtherPool", (type(instance),), {})
    assert "OtherPool" in refusal(context)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--enable-streaming-session", "not tested with --enable-streaming-session"),
        ("--radix-eviction-policy joint_lru", "has no --radix-eviction-policy joint_lru: choose adaptive"),
        ('--radix-eviction-policy-config {"speed":1}', "unknown lru option 'speed'"),
    ],
)
def test_a_refusal_stops_the_scheduler(flags, message):
    with pytest.raises(ConfigError, match=message):
        Engine(f"--max-total-tokens 512 {RADIXLIB} {flags}")


@pytest.mark.parametrize("flags", ["", f"{RADIXLIB} --disable-radix-cache"])
def test_sglang_keeps_its_own_cache_unless_it_asks_for_ours(flags):
    assert type(Engine(f"--max-total-tokens 512 {flags}").cache) is UnifiedRadixCache


def test_adaptive_without_the_backend_is_still_an_error():
    with pytest.raises(ValueError, match="adaptive"):
        Engine("--max-total-tokens 512 --radix-eviction-policy adaptive")


def test_loading_the_plug_in_imports_only_radixlib_and_what_it_requires():
    script = """
import sys
from sglang.launch_server import load_plugins
from sglang.srt.arg_groups.choices import RADIX_EVICTION_POLICY_CHOICES as choices
modules, policies = set(sys.modules), list(choices)
load_plugins()
assert choices == [*policies, "adaptive"]
print(*{name.partition(".")[0] for name in set(sys.modules) - modules} - sys.stdlib_module_names)
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True, timeout=600)
    assert {name for name in run.stdout.split() if "cython" not in name} == {"radixlib", "sortedcontainers"}
