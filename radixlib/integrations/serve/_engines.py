"""What vLLM, SGLang and llama.cpp tell about themselves. Any other server tells its models at most."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import msgspec
from prometheus_client.parser import text_string_to_metric_families

# The body at a path of the engine, or None if the engine does not serve that path.
Fetch: TypeAlias = Callable[[str], Awaitable[bytes | None]]

MAX_RANKS = 1024
VLLM_METRICS = (
    b"vllm:cache_config_info{",
    b"vllm:kv_cache_usage_perc{",
    b"vllm:gpu_cache_usage_perc{",
    b"vllm:lora_requests_info{",
    b"vllm:prompt_tokens_total{",
    b"process_start_time_seconds ",
)


@dataclass(slots=True)
class Rank:
    capacity: int | None = None
    waiting_tokens: float | None = None
    kv_usage: float | None = None


@dataclass(slots=True)
class Facts:
    kind: str | None = None
    models: list[dict[str, Any]] = field(default_factory=list)  # the cards of /v1/models; an adapter's has a parent
    ranks: list[Rank] = field(default_factory=list)
    loaded_adapters: list[str] = field(default_factory=list)
    process: object = None  # differs from one start of the engine to the next
    tokens_served: float | None = None  # only grows until then

    def is_restart_of(self, earlier: "Facts") -> bool:
        if self.process is not None and earlier.process is not None:
            return self.process != earlier.process
        return self.tokens_served is not None and self.tokens_served < (earlier.tokens_served or 0)


async def read_facts(fetch: Fetch) -> Facts:
    """Raises `ValueError` if an answer is not of the shape that the engine should give."""
    try:
        listing = await fetch("/v1/models")
        cards = (
            [card for card in msgspec.json.decode(listing)["data"] if isinstance(card["id"], str)] if listing else []
        )
        facts = Facts(models=cards)
        if cards and (owner := cards[0].get("owned_by")) in READERS:
            facts.kind = owner
            await READERS[owner](fetch, facts)
    except (msgspec.DecodeError, AttributeError, LookupError, OverflowError, TypeError) as error:
        raise ValueError(f"an answer has an unknown shape: {error!r}") from None
    return facts


async def read_vllm(fetch: Fetch, facts: Facts) -> None:
    # The page has thousands of lines of histograms, and the parser is slow.
    lines = [line for line in (await fetch("/metrics") or b"").splitlines() if line.startswith(VLLM_METRICS)]
    families = text_string_to_metric_families(b"\n".join(lines).decode())
    samples = [sample for family in families for sample in family.samples]
    ranks = {
        number: Rank() for number in sorted({int(one.labels["engine"]) for one in samples if "engine" in one.labels})
    }
    adapter_uses = []
    for name, labels, value, *_ in samples:
        if name == "process_start_time_seconds":  # absent when several processes serve the API
            facts.process = value
        elif name == "vllm:prompt_tokens_total":
            facts.tokens_served = (facts.tokens_served or 0) + value
        elif name == "vllm:lora_requests_info":
            adapter_uses.append((value, labels))
        elif name == "vllm:cache_config_info":
            capacity = vllm_capacity(labels, max(len(ranks), 1))
            ranks.setdefault(int(labels.get("engine", 0)), Rank()).capacity = capacity
        else:
            ranks.setdefault(int(labels.get("engine", 0)), Rank()).kv_usage = value
    facts.ranks = list(ranks.values())[:MAX_RANKS]
    if adapter_uses:
        # Each set of adapters that ever ran together is a series, whose value is the last time that it did.
        adapter_uses.sort(key=lambda use: -use[0])
        names = (name for _, labels in adapter_uses for name in labels["running_lora_adapters"].split(",") if name)
        facts.loaded_adapters = list(dict.fromkeys(names))[: int(adapter_uses[0][1]["max_lora"])]


def vllm_capacity(config: dict[str, str], ranks: int) -> int | None:
    if config.get("kv_cache_size_tokens", "").isdecimal():
        return int(config["kv_cache_size_tokens"])
    if config.get("num_gpu_blocks", "").isdecimal():  # all that earlier releases give, summed over the ranks
        return int(config["num_gpu_blocks"]) * int(config["block_size"]) // ranks
    return None


async def read_sglang(fetch: Fetch, facts: Facts) -> None:
    facts.loaded_adapters = [card["id"] for card in facts.models if card.get("parent")]
    if (page := await fetch("/v1/loads?include=core")) is None:
        return
    report = msgspec.json.decode(page)
    facts.process = report.get("process_start_time")
    loads = {int(load.get("dp_rank") or 0): load for load in report["loads"]}
    facts.ranks = [Rank() for _ in range(min(max(loads, default=-1) + 1, MAX_RANKS))]
    for number, load in loads.items():
        waiting = load.get("num_waiting_uncached_tokens")
        facts.ranks[number] = Rank(
            int(load.get("max_total_num_tokens", 0)),
            None if waiting is None else float(waiting + load.get("num_unreceived_uncached_tokens", 0)),
            float(load.get("token_usage", 0)),
        )


async def read_llama_cpp(fetch: Fetch, facts: Facts) -> None:
    if (page := await fetch("/props")) is None:
        return
    props = msgspec.json.decode(page)
    facts.process = props.get("media_marker")  # drawn at random at each start
    facts.ranks = [Rank(int(props["default_generation_settings"]["n_ctx"]) * int(props["total_slots"]))]
    if props.get("endpoint_slots") and not props.get("is_sleeping") and (page := await fetch("/slots")):
        slots = msgspec.json.decode(page)
        facts.ranks[0].kv_usage = sum(bool(slot["is_processing"]) for slot in slots) / max(len(slots), 1)


READERS = {"vllm": read_vllm, "sglang": read_sglang, "llamacpp": read_llama_cpp}
