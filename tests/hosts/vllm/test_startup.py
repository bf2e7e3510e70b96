"""What `RadixScheduler` becomes, and what it refuses. Run by `make test-vllm`."""

from types import SimpleNamespace

import pytest
import vllm
from vllm.config import KVEventsConfig, KVTransferConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.v1.core import sched
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.engine.core import EngineCore

from radixlib import ConfigError
from radixlib.integrations.vllm import RadixScheduler
from tests.support.vllm.schedulers import FULL, STATE, Group, make_config, make_scheduler, model_folder
from tests.support.vllm.traffic import needs_leases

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
def test_an_untested_version_is_refused_by_leases_alone(version, monkeypatch):
    config, advised = make_config(LEASES), make_config({})
    monkeypatch.setattr(vllm, "__version__", version)
    assert f'vLLM {version}; install 0.32, 0.35 or 0.36, or set "manager" to "advisor"' in refusal(config)
    assert make_scheduler(advised).advisor


def take_from_the_front(pool, count):
    blocks = [pool.free_block_queue.popleft() for _ in range(count)]
    for block in blocks:
        pool._maybe_evict_cached_block(block)
        block.ref_cnt += 1
    return blocks


@pytest.mark.parametrize(
    ("owner", "name", "value", "words"),
    [
        (BlockPool, "get_new_blocks", take_from_the_front, "did not evict the blocks that were named"),
        (BlockPool, "_maybe_evict_cached_block", lambda pool, block: False, "did not evict the blocks that were named"),
        (BlockPool, "cache_full_blocks", lambda pool: None, "TypeError"),
        (KVCacheManager, "allocate_slots", lambda self, request: None, "takes no num_new_computed_tokens"),
    ],
)
def test_a_release_that_fails_the_self_check_is_refused(owner, name, value, words, monkeypatch):
    monkeypatch.setattr(owner, name, value)
    message = refusal(make_config({}))
    assert f"radixlib does not fit vLLM {vllm.__version__}" in message and words in message


def test_a_release_with_a_scheduler_that_ours_would_silently_replace_is_refused(tmp_path, monkeypatch):
    (tmp_path / "audio_scheduler.py").touch()
    monkeypatch.setattr(sched, "__path__", [*sched.__path__, str(tmp_path)])
    assert "audio_scheduler" in refusal(make_config({}))


def test_refusals_come_with_the_flags_and_only_to_those_who_ask_for_the_plug_in(monkeypatch):
    monkeypatch.setattr(type(current_platform), "check_and_update_config", lambda *_: None)
    monkeypatch.setattr("vllm.model_executor.models.registry._run_in_subprocess", lambda inspect: inspect())
    flags = {"model": model_folder().name, "skip_tokenizer_init": True, "additional_config": {"radixlib": {"ordr": 1}}}
    flags |= {"max_model_len": 64, "dtype": "float16", "distributed_executor_backend": "uni"}
    EngineArgs(**flags).create_engine_config()
    for named in "radixlib.integrations.vllm.RadixScheduler", RadixScheduler:
        with pytest.raises(ConfigError, match="did you mean 'order'"):
            EngineArgs(**flags, scheduler_cls=named).create_engine_config()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"evicton": "lru"}, "did you mean 'eviction'"),
        ({"manager": "lease"}, "did you mean 'leases'"),
        ({"manager": ["leases"]}, "unknown radixlib manager"),
        ({"order": "least-wrk"}, "did you mean 'least_work'"),
        ({"eviction": "adaptiv"}, "did you mean 'adaptive'"),
        ({"eviction": 3}, "must be a name"),
        ("lru", "must be like"),
    ],
)
def test_a_wrong_option_is_named(options, words):
    assert words in refusal(make_config(options))


@needs_leases
@pytest.mark.parametrize("layout", [(Group("window", 8),), (FULL, Group("window", 8)), (FULL, STATE)])
def test_leases_send_a_model_with_another_kind_of_cache_to_the_advisor(layout):
    assert refusal(make_config(LEASES), layout=layout).endswith('); set "manager" to "advisor"')


@pytest.mark.parametrize(
    "connector",
    [LAZY, {"kv_connector": "MultiConnector", "kv_connector_extra_config": {"connectors": [LAZY]}}],
)
def test_a_connector_that_predicts_evictions_is_refused(connector):
    config = make_config({})
    config.kv_transfer_config = KVTransferConfig(**connector, kv_role="kv_both")
    assert "lazy_offload" in refusal(config)


@needs_leases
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


@needs_leases
def test_only_an_engine_that_reads_no_hashes_goes_without():
    events = KVEventsConfig(enable_kv_cache_events=True, publisher="null")
    hashers = []
    for config in make_config(LEASES), make_config(LEASES, kv_events_config=events), make_config({}), make_config():
        engine = object.__new__(EngineCore)
        engine.scheduler = make_scheduler(config)
        engine.request_block_hasher = engine.prefix_hash_config = "hashing"
        hashers.append({engine.request_block_hasher, engine.prefix_hash_config})
    assert hashers == [{None}, {"hashing"}, {"hashing"}, {"hashing"}]
