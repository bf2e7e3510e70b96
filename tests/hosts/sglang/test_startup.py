"""What each launch line gets, what is refused, and what an SGLang that does not ask for radixlib sees of it."""

import argparse
import dataclasses
import subprocess
import sys

import pytest
from sglang.srt.mem_cache import memory_pool
from sglang.srt.mem_cache.registry import create_tree_cache
from sglang.srt.mem_cache.unified_cache.unified_tree_core import UnifiedTreeCore
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from sglang.srt.server_args import ServerArgs

from radixlib import ConfigError
from radixlib.integrations.sglang import _factory, _support
from radixlib.integrations.sglang._cache import RadixlibCache
from tests.support.sglang.calls import build_context
from tests.support.sglang.engine import Engine
from tests.support.sglang.flags import ADVISOR, RADIXLIB


def parsed(flags):
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    return ServerArgs.from_cli_args(parser.parse_args(["--model-path", "dummy", *flags.split()]))


@pytest.mark.parametrize(("flag", "policy"), [("", "adaptive"), ("--radix-eviction-policy lru", "lru")])
def test_one_flag_means_adaptive_unless_a_policy_is_named(flag, policy):
    cache = create_tree_cache(build_context(f"{RADIXLIB} {flag}"))
    assert type(cache) is RadixlibCache
    assert (cache.tree.stats().gain_tokens is not None) == (policy == "adaptive")


@pytest.mark.parametrize("version", ["0.5.23", "1.0.2", "1.0.10", "1.0.1.post1"])
def test_another_release_gets_the_advisor(version, monkeypatch):
    monkeypatch.setattr(_support, "version", lambda name: version)
    cache = create_tree_cache(build_context(RADIXLIB))
    assert type(cache) is UnifiedRadixCache and cache.advisor


@pytest.mark.parametrize(
    "flag",
    [
        "--enable-hierarchical-cache",
        "--enable-hisparse",
        "--enable-unified-memory",
        "--enable-session-radix-cache",
        "--enable-streaming-session",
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
def test_the_backend_is_not_used_with_an_untested_feature(flag):
    """Most of these cannot start on a CPU, so the factory gets the flag as it was parsed."""
    context = dataclasses.replace(build_context(RADIXLIB), server_args=parsed(flag))
    assert _support.untested_for_backend(context) == flag
    assert create_tree_cache(context).advisor


@pytest.mark.parametrize(
    ("field", "kind"), [("is_hybrid_swa", "sliding-window"), ("is_hybrid_ssm", "recurrent"), ("is_dsa", "sparse")]
)
def test_the_backend_is_not_used_with_an_untested_kind_of_model(field, kind):
    assert kind in _support.untested_for_backend(dataclasses.replace(build_context(RADIXLIB), **{field: True}))


def test_the_backend_is_not_used_with_an_encoder_decoder_model():
    context = build_context(RADIXLIB)
    context.model_config.is_encoder_decoder = True
    assert "encoder-decoder" in _support.untested_for_backend(context)


@pytest.mark.parametrize("pool", ["token_to_kv_pool_allocator", "req_to_token_pool"])
def test_the_backend_is_not_used_with_a_pool_of_another_class(pool):
    context = build_context(RADIXLIB)
    instance = getattr(context.params, pool)
    instance.__class__ = type("OtherPool", (type(instance),), {})
    assert "OtherPool" in _support.untested_for_backend(context)


@pytest.mark.parametrize("name", ["MiniMaxSparseKVPool", "UnlimitedOCRV2KVPool", "DSATokenToKVPool"])
def test_the_backend_is_not_used_with_sparse_attention_that_only_its_kv_pool_shows(name):
    context = build_context(RADIXLIB)
    context.params.token_to_kv_pool_allocator.get_kvcache = lambda: object.__new__(getattr(memory_pool, name))
    assert name in _support.untested_for_backend(context)


@pytest.mark.parametrize(
    "flags", [f"{ADVISOR} --radix-eviction-policy slru", f"{RADIXLIB} --radix-eviction-policy joint_lru"]
)
def test_sglang_keeps_its_own_policy_where_the_backend_is_not_used(flags):
    cache = Engine(f"--max-total-tokens 512 {flags}").cache
    assert type(cache) is UnifiedRadixCache and not hasattr(cache, "advisor")


def refusal(flags, monkeypatch):
    """Of the launcher, before any weights are loaded."""
    monkeypatch.setattr("sglang.srt.arg_groups.validation_hook.check_server_args", lambda arguments: None)
    parsed(flags).check_server_args()
    with pytest.raises(ConfigError) as raised:
        parsed(f"{RADIXLIB} {flags}").check_server_args()
    assert "\n" not in str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize(
    "flag",
    ["--enable-lmcache", "--enable-flexkv", "--enable-unified-cache-external-linker", "--enable-kv-cache-sharding"],
)
def test_another_cache_is_refused_with_the_flags(flag, monkeypatch):
    assert refusal(flag, monkeypatch) == f"radixlib does not work with {flag}: drop that, or drop {RADIXLIB}"


def test_a_wrong_option_is_refused_with_the_flags(monkeypatch):
    assert "unknown adaptive option 'speed'" in refusal('--radix-eviction-policy-config {"speed":1}', monkeypatch)


def test_a_release_that_fails_the_self_check_is_refused_with_the_flags(monkeypatch):
    monkeypatch.delattr(UnifiedTreeCore, "_split_node")
    message = refusal("", monkeypatch)
    assert "radixlib does not fit SGLang 1.0.1" in message and "_split_node" in message


def test_a_cache_that_takes_no_advice_is_refused(monkeypatch):
    monkeypatch.setattr(_factory, "default_radix_cache_factory", lambda context: type("PureSWARadixCache", (), {})())
    with pytest.raises(ConfigError, match="cannot advise SGLang's PureSWARadixCache"):
        create_tree_cache(build_context(ADVISOR))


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
