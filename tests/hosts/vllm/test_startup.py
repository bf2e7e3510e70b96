"""What `RadixScheduler` becomes, and what it refuses. Run by `make test-vllm`."""

from types import SimpleNamespace

import pytest
import vllm
from vllm.config import KVEventsConfig, KVTransferConfig
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.engine.core import EngineCore

from radixlib import ConfigError
from radixlib.integrations.vllm import RadixScheduler
from tests.support.vllm.schedulers import make_config, make_scheduler

LEASES = {"manager": "leases"}
LAZY = {"kv_connector": "SimpleCPUOffloadConnector", "kv_connector_extra_config": {"lazy_offload": True}}


def refusal(config, **options):
    with pytest.raises(ConfigError) as error:
        make_scheduler(config, **options)
    assert "\n" not in str(error.value)
    return str(error.value)


@pytest.mark.parametrize("is_async", [False, True])
def test_it_is_asynchronous_if_the_engine_is(is_async):
    scheduler = make_scheduler(make_config({}, scheduling={"async_scheduling": is_async}))
    assert isinstance(scheduler, RadixScheduler)
    assert isinstance(scheduler, AsyncScheduler) == is_async


@pytest.mark.parametrize(
    "version", ["0.31.0", "0.33.0", "0.37.0", "0.350.0", "0.35.1.dev7+g1a2b3c", "0.35.0rc1", "dev"]
)
def test_an_untested_version_is_refused(version, monkeypatch):
    config = make_config({})
    monkeypatch.setattr(vllm, "__version__", version)
    assert f"vLLM {version}; install 0.32, 0.35 or 0.36, or remove --scheduler-cls" in refusal(config)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"evicton": "lru"}, "did you mean 'eviction'"),
        ({"manager": "lease"}, "did you mean 'leases'"),
        ({"manager": ["leases"]}, "unknown radixlib manager"),
        ({"eviction": "adaptiv"}, "did you mean 'adaptive'"),
        ({"eviction": 3}, "must be a name"),
        ("lru", "must be like"),
    ],
)
def test_a_wrong_option_is_named(options, words):
    assert words in refusal(make_config(options))


@pytest.mark.parametrize("options", [{}, LEASES])
@pytest.mark.parametrize("windows", [(8,), (None, 8)])
def test_a_model_with_another_kind_of_cache_is_refused(options, windows):
    assert "SlidingWindow); remove --scheduler-cls" in refusal(make_config(options), windows=windows)


@pytest.mark.parametrize(
    "connector",
    [LAZY, {"kv_connector": "MultiConnector", "kv_connector_extra_config": {"connectors": [LAZY]}}],
)
def test_a_connector_that_predicts_evictions_is_refused(connector):
    config = make_config({})
    config.kv_transfer_config = KVTransferConfig(**connector, kv_role="kv_both")
    assert "lazy_offload" in refusal(config)


@pytest.mark.parametrize(
    ("part", "name", "value", "words"),
    [
        (None, "kv_transfer_config", KVTransferConfig(kv_connector="NixlConnector", kv_role="kv_both"), "connectors"),
        (None, "speculative_config", SimpleNamespace(method="eagle3"), "speculative decoding by eagle3"),
        (None, "aux_output_config", SimpleNamespace(enabled=True), "auxiliary outputs"),
        ("observability_config", "kv_cache_metrics", True, "--kv-cache-metrics"),
        ("parallel_config", "decode_context_parallel_size", 2, "context parallelism"),
        ("scheduler_config", "enable_prefill_hold", True, "--enable-prefill-hold"),
        ("parallel_config", "enable_fault_tolerance", True, "fault tolerance"),
    ],
)
def test_leases_send_what_they_do_not_cover_to_the_advisor(part, name, value, words):
    config = make_config(LEASES)
    setattr(getattr(config, part) if part else config, name, value)
    message = refusal(config)
    assert words in message
    assert message.endswith('set "manager" to "advisor"')


def test_only_an_engine_that_reads_no_hashes_goes_without():
    events = KVEventsConfig(enable_kv_cache_events=True, publisher="null")
    hashers = []
    for config in make_config(LEASES), make_config(LEASES, kv_events_config=events), make_config({}), make_config():
        engine = object.__new__(EngineCore)
        engine.scheduler = make_scheduler(config)
        engine.request_block_hasher = engine.prefix_hash_config = "hashing"
        hashers.append({engine.request_block_hasher, engine.prefix_hash_config})
    assert hashers == [{None}, {"hashing"}, {"hashing"}, {"hashing"}]
