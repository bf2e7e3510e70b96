"""Plain torch in the place of the kernels that SGLang has only for a GPU, so that hybrid models run here.

Importing this installs them, and must come before SGLang's models are imported.
"""

import copy
import itertools
import sys
from types import ModuleType

import torch
from torch.nn import functional

# Qwen3.5's recurrent layer: a short causal convolution, then the gated delta rule.


def _convolve(inputs, weight, bias, states, slot):
    """Over one request's [channel, token] inputs. Its slot has the inputs before them, and gets the last ones."""
    history = torch.cat([states[slot].to(inputs.dtype), inputs], dim=1)
    states[slot] = history[:, inputs.shape[1] :]
    sums = (history.unfold(1, weight.shape[1], 1) * weight[:, None]).sum(-1)
    return functional.silu(sums if bias is None else sums + bias[:, None])


def _spans(slots, starts):
    return zip(slots.tolist(), itertools.starmap(slice, itertools.pairwise(starts.tolist())), strict=True)


def convolve_prompts(x, weight, bias, *, conv_states, has_initial_state, cache_indices, query_start_loc, **_):
    conv_states[cache_indices[~has_initial_state]] = 0
    parts = [
        _convolve(x[:, span], weight, bias, conv_states, slot) for slot, span in _spans(cache_indices, query_start_loc)
    ]
    return torch.cat(parts, dim=1)


def convolve_next_tokens(x, conv_states, weight, bias, activation, *, conv_state_indices):
    rows = zip(x[..., None], conv_state_indices.tolist(), strict=True)
    return torch.stack([_convolve(row, weight, bias, conv_states, slot)[:, 0] for row, slot in rows])


def gates(log_rates, a, b, dt_bias):
    return (-torch.exp(log_rates) * functional.softplus(a + dt_bias))[None], torch.sigmoid(b)[None]


def delta_rule(*, q, k, v, g, beta, initial_state, initial_state_indices, cu_seqlens, **_):
    """Transformers' reference, which keeps a state as [key, value] where SGLang keeps [value, key]."""
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

    outputs = []
    for slot, span in _spans(initial_state_indices, cu_seqlens):
        output, state = torch_recurrent_gated_delta_rule(
            *(tensor[:, span] for tensor in (q, k, v, g, beta)),
            initial_state=initial_state[slot].mT[None],
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )
        initial_state[slot] = state[0].mT
        outputs.append(output)
    return torch.cat(outputs, dim=1), None, None


def delta_rule_for_next_tokens(*, A_log, dt_bias, a, b, initial_state_source, **others):
    g, beta = gates(A_log, a, b, dt_bias)
    return delta_rule(g=g, beta=beta, initial_state=initial_state_source, **others)[0]


def norm_queries_and_keys(queries_and_gates, keys, query_weight, key_weight, epsilon, head_size, heads):
    queries, output_gates = queries_and_gates.reshape(-1, heads, 2, head_size).unbind(2)
    normed = [
        functional.rms_norm(values.reshape(-1, head_size), [head_size], weight + 1, epsilon)
        for values, weight in [(queries, query_weight), (keys, key_weight)]
    ]
    return *normed, output_gates.contiguous()


def split_projections(qkvz, ba, key_heads, value_heads, key_size, value_size):
    z_width = value_heads * value_size
    z = qkvz[:, -z_width:].reshape(-1, value_heads, value_size)
    return qkvz[:, :-z_width].clone(), z, ba[:, :value_heads].clone(), ba[:, value_heads:].clone()


_recurrent = sys.modules["sgl_kernel.mamba"] = ModuleType("sgl_kernel.mamba")
_recurrent.causal_conv1d_fn_cpu = convolve_prompts
_recurrent.causal_conv1d_update_cpu = convolve_next_tokens
_recurrent.chunk_gated_delta_rule_cpu = delta_rule
for _name, _kernel in {
    "gdn_gating": gates,
    "sigmoid_gating_delta_rule_update": delta_rule_for_next_tokens,
    "sigmoid_mul": lambda values, gate: values.mul_(torch.sigmoid(gate).reshape(values.shape)),
    "qk_gemma_rmsnorm": None,  # named on import, and called only by models without an output gate
    "qk_gemma_rmsnorm_with_gate": norm_queries_and_keys,
    "qkvzba_split_reshape_cat_contiguous": split_projections,
}.items():
    setattr(torch.ops.sgl_kernel, f"fused_{_name}_cpu", _kernel)


# The hierarchical cache. A host buffer is [page, layer, token in the page, ...], and a device buffer one layer's.


def copy_to_host(src_ptrs, dst_ptrs, src_indices, dst_indices, page_size):
    layers, pages = iter(src_ptrs), dst_indices[::page_size] // page_size
    for host in dst_ptrs:
        for layer in range(len(src_ptrs) // len(dst_ptrs)):
            host[pages, layer] = next(layers)[src_indices].reshape(len(pages), *host.shape[2:])


def copy_to_device(src_ptrs, dst_ptrs, src_indices, dst_indices, layer_id, page_size):
    pages = src_indices[::page_size] // page_size
    for host, device in zip(src_ptrs, dst_ptrs, strict=True):
        device[dst_indices] = host[pages, layer_id].reshape(len(dst_indices), *device.shape[1:])


def _install_host_tier():
    from sglang.srt.mem_cache.pool_host import base, common, mamba, mha

    base.HICACHE_HOST_MEMORY_RESERVE_BYTES = 0  # which would leave a small machine no room for any host pool
    common._cuda_host_register = lambda *_, **__: None
    for module in mha, mamba:
        module.transfer_kv_all_layer_direct_lf_pf = copy_to_host
        module.transfer_kv_per_layer_direct_pf_lf = copy_to_device


def read_windows_from_their_pool(monkeypatch):
    """`torch_native` writes a window layer's KV at the window pool's indices, and reads it at the full pool's.

    It knows no attention sinks either, so gpt-oss runs without them.
    """
    from sglang.srt.layers.attention.torch_native_backend import IdSpaceKind, TorchNativeAttnBackend

    def corrected(forward):
        def call(backend, q, k, v, layer, batch, save_kv_cache=True, **_):
            if backend.use_sliding_window_kv_pool and (layer.sliding_window_size or 0) > 0:
                backend = copy.copy(backend)
                rows = backend.req_to_token_pool = copy.copy(backend.req_to_token_pool)
                in_window_pool = backend.runner_ids.ids_in(IdSpaceKind.SLIDING_WINDOW, rows.req_to_token.long().ravel())
                rows.req_to_token = in_window_pool.reshape(rows.req_to_token.shape)
            return forward(backend, q, k, v, layer, batch, save_kv_cache)

        return call

    for name in "forward_extend", "forward_decode":
        monkeypatch.setattr(TorchNativeAttnBackend, name, corrected(getattr(TorchNativeAttnBackend, name)))


_install_host_tier()
