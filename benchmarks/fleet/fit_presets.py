"""Fits the hardware presets to NVIDIA's AIConfigurator, writes their files, and prints how far they are from it.

AIConfigurator adds up kernel times that were measured on the GPU. It needs no GPU itself, and this needs nothing but
`pip install aiconfigurator-core==0.12.0`. Run it as `python -m benchmarks.fleet.fit_presets`.
"""

import itertools
from pathlib import Path
from typing import NamedTuple

import numpy as np
from aiconfigurator_core.sdk import EngineHandle, estimate_kv_cache
from scipy.optimize import least_squares

from benchmarks.harness import report

FOLDER = Path(__file__).resolve().parents[2] / "radixlib" / "replay" / "presets"
SOURCE = "AIConfigurator 0.12.0"
ENGINE = {"backend": "vllm", "backend_version": "0.24.0"}
MEMORY = {
    "max_num_tokens": 2048,
    "max_batch_size": 256,
    "memory_fraction_kind": "of_total",
    "memory_fraction_value": 0.92,
}
# Bytes a second for each GPU: the source's figures for InfiniBand and PCIe 5, of which half is assumed to be reached.
NETWORK, PCIE, LINK_EFFICIENCY = 50e9, 64e9, 0.5
# The assumed shares of a hybrid model's cache that are not for full attention.
WINDOW_SHARE, STATE_SHARE = 0.1, 0.5


class Preset(NamedTuple):
    about: str
    model: str
    system: str
    gpus: int
    experts: bool = False
    full_bytes: int | None = None  # of a hybrid model's token in its layers with full attention, from its configuration
    window: int | None = None  # without one, its other layers are recurrent


PRESETS = {
    "llama-8b-h100": Preset("Llama 3.1 8B in BF16 on one H100", "meta-llama/Meta-Llama-3.1-8B", "h100_sxm", 1),
    "llama-70b-h100x4": Preset("Llama 3.1 70B in BF16 on four H100s", "meta-llama/Meta-Llama-3.1-70B", "h100_sxm", 4),
    "llama-70b-h200x4": Preset("Llama 3.1 70B in BF16 on four H200s", "meta-llama/Meta-Llama-3.1-70B", "h200_sxm", 4),
    "qwen3-235b-h200x4": Preset(
        "Qwen3 235B-A22B in FP8, KV too, on four H200s", "Qwen/Qwen3-235B-A22B-FP8", "h200_sxm", 4, experts=True
    ),
    "gpt-oss-120b-h200": Preset(
        "gpt-oss-120b on one H200", "openai/gpt-oss-120b", "h200_sxm", 1, True, 2 * 18 * 8 * 64 * 2, window=128
    ),
    "qwen3.5-27b-h200": Preset(
        "Qwen3.5 27B in BF16 on one H200", "Qwen/Qwen3.5-27B", "h200_sxm", 1, full_bytes=2 * 16 * 4 * 256 * 2
    ),
}


def prefill_step(speeds, tokens, before):
    overhead, rate, attention_length = speeds
    return overhead + tokens * (1 + (before + tokens / 2) / attention_length) / rate


def decode_step(speeds, batch, context):
    rate, slowdown, read_rate = speeds
    return (1 + slowdown * (batch - 1)) / rate + batch * context / read_rate


def fit(model, points, milliseconds, start):
    """The speeds with the least squared relative error, rounded to three digits, and the error at each point."""
    columns, seconds = np.array(points, float).T, np.array([milliseconds(*point) for point in points]) / 1000
    found = least_squares(lambda logs: np.log(model(np.exp(logs), *columns) / seconds), np.log(start))
    speeds = [float(f"{speed:.3g}") for speed in np.exp(found.x)]
    return speeds, np.abs(model(speeds, *columns) / seconds - 1)


def pools_of(preset, memory):
    """The source's size of a token is that of a sequence of one token, so the rest of it is a window's or a state."""
    total, first_token = memory["total_kv_size_bytes"], memory["kv_size_per_token_bytes"]
    if preset.full_bytes is None:
        return {"capacity": memory["total_kv_size_tokens"] // 1000 * 1000}
    share = STATE_SHARE if preset.window is None else WINDOW_SHARE
    pools = {"capacity": int((1 - share) * total / preset.full_bytes) // 1000 * 1000}
    others = int(share * total / (first_token - preset.full_bytes))
    if preset.window is None:
        return pools | {"state_capacity": others}
    return pools | {"window": preset.window, "window_capacity": others // 1000 * 1000}


def fit_preset(name, preset):
    layout = {**ENGINE, "tp_size": preset.gpus} | ({"moe_tp_size": preset.gpus} if preset.experts else {})
    engine = EngineHandle.compile(preset.model, preset.system, **layout)
    memory = estimate_kv_cache(preset.model, preset.system, **layout, **MEMORY)
    pools, token_bytes = pools_of(preset, memory), preset.full_bytes or memory["kv_size_per_token_bytes"]
    capacity = pools["capacity"]

    chunks = list(
        itertools.product((128, 256, 512, 1024, 2048, 4096, 8192), (0, 4000, 16_000, 32_000, 64_000, 120_000))
    )
    batches = itertools.product((1, 2, 4, 8, 16, 32, 64, 128), (1000, 4000, 16_000, 64_000))
    (overhead, prefill_rate, attention_length), prefill_errors = fit(
        prefill_step,
        chunks,
        lambda tokens, before: engine.predict_prefill_latency(1, before + tokens, before),
        (0.01, 1e4, 5e4),
    )
    (decode_rate, slowdown, read_rate), decode_errors = fit(
        decode_step,
        [(batch, context) for batch, context in batches if batch * context <= capacity],
        engine.predict_decode_latency,
        (100, 0.01, 1e7),
    )
    link_rates = [float(f"{LINK_EFFICIENCY * link / token_bytes:.3g}") for link in (NETWORK, PCIE)]
    settings = {
        "gpus": preset.gpus,
        **pools,
        "kv_bytes_per_token": preset.gpus * token_bytes,
        "step_overhead": overhead,
        "prefill_rate": prefill_rate,
        "attention_length": attention_length,
        "decode_rate": decode_rate,
        "batch_slowdown": slowdown,
        "kv_read_rate": read_rate,
        "transfer_rate": link_rates[0],
        "host_rate": link_rates[1],
    }
    errors = [f"{errors.mean():.0%} ({errors.max():.0%})" for errors in (prefill_errors, decode_errors)]
    lines = [
        f"# {preset.about}, under vLLM {ENGINE['backend_version']}.",
        f"# Fitted to NVIDIA's {SOURCE} by benchmarks/fleet/fit_presets.py.",
        f"# The mean (and worst) error is {errors[0]} for a prefill step, and {errors[1]} for a decode step.",
        *(f"{key} = {value:_.10g}" for key, value in settings.items()),
    ]
    (FOLDER / f"{name}.toml").write_text("\n".join(lines) + "\n", encoding="utf-8")
    return [f"`{name}`", preset.about, f"{capacity:,}", *errors]


def main() -> None:
    header = ["Preset", "A worker is", "KV tokens", "Prefill step: mean (worst) error", "Decode step"]
    print(report.table(header, itertools.starmap(fit_preset, PRESETS.items())))


if __name__ == "__main__":
    main()
