"""vLLM."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import msgspec
from prometheus_client.parser import text_string_to_metric_families

from radixlib.serve._workers.engines.base import MAX_RANKS, Engine, EventPorts, Facts, Fetch, Rank, Reader, Setup

METRICS = (
    b"vllm:cache_config_info{",
    b"vllm:kv_cache_usage_perc{",
    b"vllm:gpu_cache_usage_perc{",
    b"vllm:kv_offload_config_info{",
    b"vllm:lora_requests_info{",
    b"vllm:nixl_bytes_transferred_count{",
    b"vllm:num_requests_running{",
    b"vllm:num_requests_waiting{",
    b"vllm:prompt_tokens_total{",
    b"vllm:generation_tokens_total{",
    b"vllm:engine_sleep_state{",
    b"process_start_time_seconds ",
)


class Vllm(Engine):
    name, checks_model, decoder_prefills = "vllm", True, True
    unsalted = "audio files and Cohere's chats"

    def pages(self, *, is_in_use: bool) -> Sequence[Reader]:
        return [read_metrics]

    async def read_setup(self, fetch: Fetch, facts: Facts) -> Facts:
        sources = msgspec.json.decode(await fetch("/kv_event_sources") or b"{}", type=dict[int, dict[str, Any]])
        ports = {
            rank: EventPorts(port, port_of(source.get("replay_endpoint")), str(source.get("topic") or ""))
            for rank, source in sources.items()
            if (port := port_of(source.get("endpoint")))
        }
        return replace(facts, setup=Setup(ports))

    def advice(self, facts: Facts) -> str | None:
        if facts.ranks:
            return None
        return (
            "its /metrics tells no ranks, capacity or load; drop --disable-log-stats, or give --capacity and URL@RANK"
        )

    def adapter_fields(self, base: str, adapter: str, path: str) -> dict[str, Any] | None:
        return {"model": adapter}

    def reads_lora_path(self, path: str) -> bool:
        return False


async def read_metrics(fetch: Fetch, facts: Facts) -> Facts:
    # The page has thousands of lines of histograms, and the parser is slow.
    lines = [line for line in (await fetch("/metrics") or b"").splitlines() if line.startswith(METRICS)]
    families = text_string_to_metric_families(b"\n".join(lines).decode())
    samples = [sample for family in families for sample in family.samples]
    ranks = {
        number: Rank() for number in sorted({int(one.labels["engine"]) for one in samples if "engine" in one.labels})
    }
    process = served = generated = connector = None
    is_asleep, open_requests = False, 0.0
    adapter_uses = []
    for name, labels, value, *_ in samples:
        if name == "process_start_time_seconds":  # absent when several processes serve the API
            process = value
        elif name == "vllm:prompt_tokens_total":
            served = (served or 0) + value
        elif name == "vllm:generation_tokens_total":
            generated = (generated or 0) + value
        elif name.startswith("vllm:num_requests_"):
            open_requests += value
        elif name == "vllm:engine_sleep_state":
            is_asleep |= labels["sleep_state"] == "awake" and not value
        elif name == "vllm:lora_requests_info":
            adapter_uses.append((value, labels))
        elif name == "vllm:cache_config_info":
            capacity = capacity_of(labels, max(len(ranks), 1))
            ranks.setdefault(int(labels.get("engine", 0)), Rank()).capacity = capacity
        elif name == "vllm:kv_offload_config_info":
            size = labels.get("cpu_kv_cache_size_tokens", "")
            ranks.setdefault(int(labels.get("engine", 0)), Rank()).host_capacity = int(size) if size.isdecimal() else 0
        elif name == "vllm:nixl_bytes_transferred_count":
            connector = "nixl"
        else:
            ranks.setdefault(int(labels.get("engine", 0)), Rank()).kv_usage = value
    # Each set of adapters that ever ran together is a series, whose value is the last time that it did.
    adapter_uses.sort(key=lambda use: -use[0])
    names = (name for _, labels in adapter_uses for name in labels["running_lora_adapters"].split(",") if name)
    adapters = list(dict.fromkeys(names))[: int(adapter_uses[0][1]["max_lora"])] if adapter_uses else []
    known = list(ranks.values())[:MAX_RANKS]
    facts = replace(facts, ranks=known, loaded_adapters=adapters, process=process, is_asleep=is_asleep)
    progress = None if generated is None else (served, generated)
    return replace(facts, tokens_served=served, progress=progress, kv_connector=connector, open_requests=open_requests)


def port_of(endpoint: str | None) -> int | None:
    return int(endpoint.rpartition(":")[2]) if endpoint and endpoint.startswith("tcp://") else None


def capacity_of(config: dict[str, str], ranks: int) -> int | None:
    if config.get("kv_cache_size_tokens", "").isdecimal():
        return int(config["kv_cache_size_tokens"])
    if config.get("num_gpu_blocks", "").isdecimal():  # all that earlier releases give, summed over the ranks
        return int(config["num_gpu_blocks"]) * int(config["block_size"]) // ranks
    return None
