"""Builds vLLM's real scheduler and its requests without a model, in any supported version."""

import functools
import json
import tempfile
from pathlib import Path
from unittest import mock

import torch
import vllm
from vllm import config as configs
from vllm.platforms import current_platform
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.core import single_type_kv_cache_manager as groups
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

IS_OLDEST = vllm.__version__.startswith("0.32.")
_MODEL = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "max_position_embeddings": 2**18}

init_none_hash(sha256)


@functools.cache
def _model_folder():
    folder = tempfile.TemporaryDirectory()
    Path(folder.name, "config.json").write_text(json.dumps(_MODEL))
    return folder


@functools.cache
def _model_config(max_len):
    # vLLM would inspect the model's class in a new process, which has to import all of vLLM again.
    with mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda inspect: inspect()):
        folder = _model_folder().name
        return configs.ModelConfig(folder, dtype="float16", skip_tokenizer_init=True, max_model_len=max_len)


def make_config(options=None, *, blocks=64, block_size=4, max_len=160, caching=True, scheduling=None, **parts):
    """`options` are the plug-in's, and None is the stock scheduler. `parts` go to `VllmConfig`."""
    scheduling = {"max_num_seqs": 8, "max_num_batched_tokens": 48, "async_scheduling": False, **(scheduling or {})}
    if options is not None:
        scheduling["scheduler_cls"] = "radixlib.integrations.vllm.RadixScheduler"
    # The CPU platform would turn asynchronous scheduling off, and from 0.35 refuses to start without Triton.
    with mock.patch.object(type(current_platform), "check_and_update_config"):
        config = configs.VllmConfig(
            model_config=_model_config(max_len),
            scheduler_config=configs.SchedulerConfig(max_model_len=max_len, is_encoder_decoder=False, **scheduling),
            cache_config=configs.CacheConfig(block_size=block_size, enable_prefix_caching=caching),
            additional_config={} if options is None else {"radixlib": options},
            **parts,
        )
    config.cache_config.num_gpu_blocks = blocks
    return config


def make_scheduler(config, windows=(None,), tokenizer=None):
    """As vLLM's engine does. There is a KV group for each of `windows`, where None is full attention."""
    size = config.cache_config.block_size
    if IS_OLDEST:
        groups.register_all_kvcache_specs(config)
    layers = [_group(f"layer{number}", size, window) for number, window in enumerate(windows)]
    grammars = StructuredOutputManager(config)
    grammars.tokenizer = tokenizer
    return config.scheduler_config.get_scheduler_cls()(
        vllm_config=config,
        kv_cache_config=kv.KVCacheConfig(config.cache_config.num_gpu_blocks, [], layers),
        structured_output_manager=grammars,
        block_size=size,
        **{"log_stats" if IS_OLDEST else "collect_stats": True},
    )


def _group(name, block_size, window):
    shape = {"block_size": block_size, "num_kv_heads": 1, "head_size": 1, "dtype": torch.float32}
    if IS_OLDEST:
        spec = kv.SlidingWindowSpec(**shape, sliding_window=window) if window else kv.FullAttentionSpec(**shape)
        return kv.KVCacheGroupSpec([name], spec)
    manager = (
        groups.SlidingWindowManager.config(sliding_window=window) if window else groups.FullAttentionManager.config()
    )
    return kv.KVCacheGroup({name: kv.AttentionSpec(**shape)}, manager, block_size, True)


def hasher_for(scheduler):
    """What the engine gives to its requests."""
    if getattr(scheduler, "skips_block_hashes", False):
        return None
    return get_request_block_hasher(scheduler.block_size, sha256)


def make_request(name, prompt, answer_len, hasher, sampling=None, **options):
    params = SamplingParams(max_tokens=answer_len, ignore_eos=True, temperature=0, **(sampling or {}))
    return Request(str(name), prompt, params, None, block_hasher=hasher, **options)


def model_output(sampled):
    """From the tokens that each request sampled."""
    fields = {"req_ids": list(sampled), "sampled_token_ids": list(sampled.values())}
    if "req_id_to_index" in ModelRunnerOutput.__dataclass_fields__:  # until 0.35
        fields["req_id_to_index"] = {name: index for index, name in enumerate(sampled)}
    return ModelRunnerOutput(**fields)
