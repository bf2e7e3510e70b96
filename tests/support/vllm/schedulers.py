"""Builds vLLM's real scheduler and its requests without a model, in any supported version."""

import functools
import json
import math
import tempfile
from pathlib import Path
from typing import NamedTuple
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

RELEASE = tuple(map(int, vllm.__version__.split(".")[:2]))
_HAS_SPECS = RELEASE < (0, 35)  # later releases describe a KV group by its manager
_MODEL = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "max_position_embeddings": 2**18}

init_none_hash(sha256)


class Group(NamedTuple):
    """A KV group."""

    kind: str = "full"  # or "window", "chunked" or "state"
    reach: int = 0  # the tokens of a window or a chunk
    blocks: int = 1  # its block size, as a multiple of the configuration's


FULL, STATE = Group(), Group("state")


@functools.cache
def model_folder():
    folder = tempfile.TemporaryDirectory()
    Path(folder.name, "config.json").write_text(json.dumps(_MODEL))
    return folder


@functools.cache
def _model_config(max_len):
    # vLLM would inspect the model's class in a new process, which has to import all of vLLM again.
    with mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda inspect: inspect()):
        folder = model_folder().name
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


def make_scheduler(config, layout=(FULL,), tokenizer=None, retention=0):
    """As vLLM's engine does. `retention` is its `--prefix-cache-retention-interval`."""
    cache = config.cache_config
    cache.prefix_cache_retention_interval = retention
    if STATE in layout and hasattr(cache, "mamba_cache_mode"):
        cache.mamba_cache_mode = "align"
    if _HAS_SPECS:
        groups.register_all_kvcache_specs(config)
    layers = [_group(f"layer{number}", group, cache.block_size) for number, group in enumerate(layout)]
    grammars = StructuredOutputManager(config)
    grammars.tokenizer = tokenizer
    return config.scheduler_config.get_scheduler_cls()(
        vllm_config=config,
        kv_cache_config=kv.KVCacheConfig(cache.num_gpu_blocks, [], layers, prefix_cache_retention_interval=retention),
        structured_output_manager=grammars,
        block_size=cache.block_size * math.lcm(*(group.blocks for group in layout)),
        hash_block_size=cache.block_size,
        **{"log_stats" if _HAS_SPECS else "collect_stats": True},
    )


def _group(name, group, unit):
    size = unit * group.blocks
    if group.kind == "state":
        shape = {"block_size": size, "shapes": ((1, 1),), "dtypes": (torch.float32,)}
        if _HAS_SPECS:
            return kv.KVCacheGroupSpec([name], kv.MambaSpec(**shape, mamba_cache_mode="align"))
        manager = groups.MambaManager.config(enable_prefix_caching=True)
        return kv.KVCacheGroup({name: kv.MambaSpec(**shape)}, manager, size, False)
    shape = {"block_size": size, "num_kv_heads": 1, "head_size": 1, "dtype": torch.float32}
    stem, options = {
        "full": ("FullAttention", {}),
        "window": ("SlidingWindow", {"sliding_window": group.reach}),
        "chunked": ("ChunkedLocalAttention", {"attention_chunk_size": group.reach}),
    }[group.kind]
    if _HAS_SPECS:
        return kv.KVCacheGroupSpec([name], getattr(kv, f"{stem}Spec")(**shape, **options))
    manager = getattr(groups, f"{stem}Manager").config(**options)
    return kv.KVCacheGroup({name: kv.AttentionSpec(**shape)}, manager, size, True)


def hasher_for(scheduler):
    """What the engine gives to its requests."""
    if getattr(scheduler, "skips_block_hashes", False):
        return None
    return get_request_block_hasher(scheduler.cache_config.block_size, sha256)


def make_request(name, prompt, answer_len, hasher, sampling=None, **options):
    params = SamplingParams(max_tokens=answer_len, ignore_eos=True, temperature=0, **(sampling or {}))
    return Request(str(name), prompt, params, None, block_hasher=hasher, **options)


def model_output(sampled, **more):
    """From the tokens that each request sampled."""
    fields = {"req_ids": list(sampled), "sampled_token_ids": list(sampled.values())}
    if "req_id_to_index" in ModelRunnerOutput.__dataclass_fields__:  # until 0.35
        fields["req_id_to_index"] = {name: index for index, name in enumerate(sampled)}
    return ModelRunnerOutput(**fields, **more)
