"""A tiny hybrid model with seeded weights in a real vLLM engine on the CPU: `python tiny_models.py NAME REPORT`.

The same conversations run with the stock scheduler and then with the plug-in. REPORT gets what each did, as JSON.
"""

import json
import random
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
import transformers
from vllm import LLM, SamplingParams
from vllm.v1.core.sched.scheduler import Scheduler

from radixlib.integrations.vllm import RadixScheduler

VOCABULARY = 512
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.1,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
WINDOWS = {"head_dim": 64, "sliding_window": 64, "layer_types": ["sliding_attention", "full_attention"] * 2}
# The CPU's kernel for the delta rule takes no smaller heads.
DELTA_RULE = {f"linear_{part}_head_dim": 64 for part in ("key", "value")}
DELTA_RULE |= {f"linear_num_{part}_heads": 2 for part in ("key", "value")}
DELTA_RULE |= {"head_dim": 128, "layer_types": [*["linear_attention"] * 3, "full_attention"]}
MAMBA2 = {"mamba_n_heads": 4, "mamba_d_head": 64, "mamba_d_state": 16, "mamba_chunk_size": 32, "num_local_experts": 0}
MAMBA2 |= {
    "layer_types": ["mamba", "attention"] * 2,
    "shared_intermediate_size": 128,
    "position_embedding_type": "nope",
}
MODELS = {
    "gemma3": ("Gemma3ForCausalLM", "float32", WINDOWS | {"query_pre_attn_scalar": 64}),
    "gpt-oss": ("GptOssForCausalLM", "float32", WINDOWS | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen3.5": ("Qwen3_5ForCausalLM", "bfloat16", DELTA_RULE),  # its kernel takes no other type
    "granite-mamba2": ("GraniteMoeHybridForCausalLM", "float32", MAMBA2),
}


def start_engine(name, folder):
    class_name, dtype, settings = MODELS[name]
    model_class = getattr(transformers, class_name)
    torch.manual_seed(0)
    model_class(model_class.config_class(**SHAPE, **settings)).to(getattr(torch, dtype)).save_pretrained(folder)
    if name == "qwen3.5":  # vLLM's text model imports its vision sibling, which needs torchvision
        for kind in "image", "video":
            sys.modules[f"transformers.models.qwen2_vl.{kind}_processing_qwen2_vl"] = mock.MagicMock()
    if name == "granite-mamba2":
        from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2

        # It asks for states from inside a prefill, which the CPU's kernel lacks. Its base class ends a step there.
        del MambaMixer2.get_kv_cache_spec
    with mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda inspect: inspect()):
        return LLM(
            folder,
            dtype=dtype,
            skip_tokenizer_init=True,
            enforce_eager=True,
            enable_prefix_caching=True,
            block_size=32,
            max_model_len=512,
            max_num_batched_tokens=128,
            max_num_seqs=4,
            kv_cache_memory_bytes=64 << 20,
            num_gpu_blocks_override=28,
            gpu_memory_utilization=0.05,
        )


def restart_scheduler(core, scheduler_class):
    """With an empty cache. Returns counts of what it goes on to do."""
    old = core.scheduler
    parts = ("vllm_config", "kv_cache_config", "block_size", "hash_block_size", "structured_output_manager")
    core.scheduler = new = scheduler_class(**{part: getattr(old, part) for part in parts})
    new.finished_req_ids |= old.finished_req_ids
    counts = {"evictions": 0, "preemptions": 0}
    pool = new.kv_cache_manager.block_pool
    evict, preempt = pool._maybe_evict_cached_block, new._preempt_request

    def count_eviction(block):
        counts["evictions"] += block.block_hash is not None
        return evict(block)

    def count_preemption(*args, **kwargs):
        counts["preemptions"] += 1
        return preempt(*args, **kwargs)

    pool._maybe_evict_cached_block, new._preempt_request = count_eviction, count_preemption
    return counts


def converse(llm, block, rounds_coarsely):
    """Six chats take turns in a pool that is too small for them. Then four grow at once, until one is preempted."""
    rng = random.Random(0)

    def text(length):
        return rng.choices(range(3, VOCABULARY), k=length)

    def generate(prompts, length):
        sampling = SamplingParams(max_tokens=length, temperature=0, ignore_eos=True, detokenize=False)
        return llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)

    system = text(block + 5)
    chats, results = [system + text(block + rng.randrange(block)) for _ in range(6)], []
    for chat in [0, 1, 0, 1, 2, 0, 3, 2, 4, 3, 5, 4, 5, 1, 2, 5, 3, 4]:
        results += generate([chats[chat]], 8)
        chats[chat] = chats[chat] + text(block)
    # In bfloat16, a token that is computed again can round the other way. So there, both orders of work must agree.
    lengths = (5, 9, 20, 30) if rounds_coarsely else (140, 9, block - 3, 5)
    results += generate([text(length) for length in lengths], 5 * block)
    return {
        "answers": [list(result.outputs[0].token_ids) for result in results],
        "hits": sum(result.num_cached_tokens for result in results),
    }


def main(name, report):
    with tempfile.TemporaryDirectory() as folder:
        llm = start_engine(name, folder)
    core, runs = llm.llm_engine.engine_core.engine_core, {}
    for label, scheduler_class in ("stock", Scheduler), ("radixlib", RadixScheduler):
        counts = restart_scheduler(core, scheduler_class)
        runs[label] = converse(llm, core.scheduler.block_size, MODELS[name][1] == "bfloat16") | counts
    scheduler = core.scheduler
    runs["has_failed"] = scheduler.advisor.advice.has_failed or scheduler.order.advice.has_failed
    runs["groups"] = sorted({type(one).__name__ for one in scheduler.kv_cache_manager.coordinator.single_type_managers})
    Path(report).write_text(json.dumps(runs))


if __name__ == "__main__":
    main(*sys.argv[1:])
