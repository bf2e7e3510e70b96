"""Configurations of tiny models of each kind, and the flags that they need on a CPU."""

from typing import NamedTuple

VOCABULARY = 152_000


class Model(NamedTuple):
    config: dict
    flags: str = ""


def _model(architecture, model_type, flags="", **settings):
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "head_dim": 8}
    shape |= {"num_attention_heads": 1, "num_key_value_heads": 1}
    shape |= {"vocab_size": VOCABULARY, "max_position_embeddings": 131_072}
    return Model({"architectures": [architecture], "model_type": model_type, **shape, **settings}, flags)


_ROPE = {"rope_type": "default", "rope_theta": 10_000}
_WINDOWS = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}

DENSE = _model("LlamaForCausalLM", "llama", num_hidden_layers=1)
GEMMA3 = _model("Gemma3ForCausalLM", "gemma3_text", **_WINDOWS, query_pre_attn_scalar=8)
# It refuses `torch_native` by name, to which `intel_amx` falls back where the processor has no AMX.
GPT_OSS = _model(
    "GptOssForCausalLM",
    "gpt_oss",
    "--attention-backend intel_amx",
    **_WINDOWS,
    num_local_experts=2,
    num_experts_per_tok=1,
    rope_parameters=_ROPE,
)
QWEN3_5 = _model(
    "Qwen3_5ForCausalLM",
    "qwen3_5_text",
    "--disable-overlap-schedule",
    layer_types=["linear_attention", "full_attention"],
    full_attention_interval=2,
    linear_key_head_dim=8,
    linear_value_head_dim=8,
    linear_num_key_heads=1,
    linear_num_value_heads=1,
    linear_conv_kernel_dim=4,
    rope_parameters=_ROPE,
)
