"""What vLLM, SGLang and llama.cpp tell about themselves. Any other server tells its models at most."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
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


class Engine:
    """Any server with OpenAI's routes. A subclass has what one engine does differently."""

    name: str | None = None
    checks_model = False  # it refuses a model that it does not have, where the others answer to any name

    def pages(self) -> Sequence["Reader"]:
        """A reader for each page that tells more than its models."""
        return ()

    def adapter_fields(self, base: str, adapter: str, path: str) -> dict[str, Any] | None:
        """What a request's body needs for the engine to apply an adapter. None if it cannot, on that route."""
        return {}

    def reads_lora_path(self, path: str) -> bool:
        return True


class Vllm(Engine):
    name, checks_model = "vllm", True

    def pages(self) -> Sequence["Reader"]:
        return [read_vllm]

    def adapter_fields(self, base: str, adapter: str, path: str) -> dict[str, Any] | None:
        return {"model": adapter}

    def reads_lora_path(self, path: str) -> bool:
        return False


class Sglang(Engine):
    name = "sglang"

    def pages(self) -> Sequence["Reader"]:
        return [read_sglang]

    def adapter_fields(self, base: str, adapter: str, path: str) -> dict[str, Any] | None:
        """It lists an adapter by its own name, but the base model answers to that."""
        if path == "/v1/responses":  # it takes an adapter's name there, and never applies it
            return None
        if not self.reads_lora_path(path) or (":" in adapter and path != "/generate"):
            return {"model": f"{base}:{adapter}"}
        return {"lora_path": adapter}

    def reads_lora_path(self, path: str) -> bool:
        return not path.startswith(("/v1/responses", "/v1/messages"))


class LlamaCpp(Engine):
    name = "llamacpp"

    def pages(self) -> Sequence["Reader"]:
        return [read_llama_cpp, read_llama_cpp_slots]

    def reads_lora_path(self, path: str) -> bool:
        return False


UNKNOWN_ENGINE = Engine()
ENGINES = {engine.name: engine for engine in (Vllm(), Sglang(), LlamaCpp())}


@dataclass(frozen=True, slots=True)
class Facts:
    engine: Engine = UNKNOWN_ENGINE
    models: list[dict[str, Any]] = field(default_factory=list)  # the cards of /v1/models; an adapter's has a parent
    ranks: list[Rank] = field(default_factory=list)
    loaded_adapters: list[str] = field(default_factory=list)
    process: object = None  # differs from one start of the engine to the next
    tokens_served: float | None = None  # only grows until then
    shows_slots: bool = False

    def is_restart_of(self, earlier: "Facts") -> bool:
        if self.process is not None and earlier.process is not None:
            return self.process != earlier.process
        return self.tokens_served is not None and self.tokens_served < (earlier.tokens_served or 0)


# Reads one page, and returns the facts with that page's part renewed.
Reader: TypeAlias = Callable[[Fetch, Facts], Awaitable[Facts]]
# What a reader raises for an answer that is not of the shape that the engine should give.
SHAPE_ERRORS = (msgspec.DecodeError, AttributeError, LookupError, OverflowError, TypeError, ValueError)


async def read_models(fetch: Fetch, facts: Facts) -> Facts:
    listing = await fetch("/v1/models")
    cards = [card for card in msgspec.json.decode(listing)["data"] if isinstance(card["id"], str)] if listing else []
    engine = ENGINES.get(cards[0].get("owned_by"), UNKNOWN_ENGINE) if cards else UNKNOWN_ENGINE
    return replace(facts, models=cards) if engine is facts.engine else Facts(engine, cards)


async def read_vllm(fetch: Fetch, facts: Facts) -> Facts:
    # The page has thousands of lines of histograms, and the parser is slow.
    lines = [line for line in (await fetch("/metrics") or b"").splitlines() if line.startswith(VLLM_METRICS)]
    families = text_string_to_metric_families(b"\n".join(lines).decode())
    samples = [sample for family in families for sample in family.samples]
    ranks = {
        number: Rank() for number in sorted({int(one.labels["engine"]) for one in samples if "engine" in one.labels})
    }
    process = served = None
    adapter_uses = []
    for name, labels, value, *_ in samples:
        if name == "process_start_time_seconds":  # absent when several processes serve the API
            process = value
        elif name == "vllm:prompt_tokens_total":
            served = (served or 0) + value
        elif name == "vllm:lora_requests_info":
            adapter_uses.append((value, labels))
        elif name == "vllm:cache_config_info":
            capacity = vllm_capacity(labels, max(len(ranks), 1))
            ranks.setdefault(int(labels.get("engine", 0)), Rank()).capacity = capacity
        else:
            ranks.setdefault(int(labels.get("engine", 0)), Rank()).kv_usage = value
    # Each set of adapters that ever ran together is a series, whose value is the last time that it did.
    adapter_uses.sort(key=lambda use: -use[0])
    names = (name for _, labels in adapter_uses for name in labels["running_lora_adapters"].split(",") if name)
    adapters = list(dict.fromkeys(names))[: int(adapter_uses[0][1]["max_lora"])] if adapter_uses else []
    known = list(ranks.values())[:MAX_RANKS]
    return replace(facts, ranks=known, loaded_adapters=adapters, process=process, tokens_served=served)


def vllm_capacity(config: dict[str, str], ranks: int) -> int | None:
    if config.get("kv_cache_size_tokens", "").isdecimal():
        return int(config["kv_cache_size_tokens"])
    if config.get("num_gpu_blocks", "").isdecimal():  # all that earlier releases give, summed over the ranks
        return int(config["num_gpu_blocks"]) * int(config["block_size"]) // ranks
    return None


async def read_sglang(fetch: Fetch, facts: Facts) -> Facts:
    adapters = [card["id"] for card in facts.models if card.get("parent")]
    page = await fetch("/v1/loads?include=core")
    report = {"loads": []} if page is None else msgspec.json.decode(page)
    loads = {int(load.get("dp_rank") or 0): load for load in report["loads"]}
    ranks = [Rank() for _ in range(min(max(loads, default=-1) + 1, MAX_RANKS))]
    for number, load in loads.items():
        waiting = load.get("num_waiting_uncached_tokens")
        ranks[number] = Rank(
            int(load.get("max_total_num_tokens", 0)),
            None if waiting is None else float(waiting + load.get("num_unreceived_uncached_tokens", 0)),
            float(load.get("token_usage", 0)),
        )
    return replace(facts, ranks=ranks, loaded_adapters=adapters, process=report.get("process_start_time"))


async def read_llama_cpp(fetch: Fetch, facts: Facts) -> Facts:
    page = await fetch("/props")
    if page is None or (props := msgspec.json.decode(page)).get("role") == "router":  # of --models-dir: it has no slots
        return Facts(facts.engine, facts.models)
    return replace(
        facts,
        ranks=[Rank(int(props["default_generation_settings"]["n_ctx"]) * int(props["total_slots"]))],
        process=props.get("media_marker"),  # drawn at random at each start
        shows_slots=bool(props.get("endpoint_slots") and not props.get("is_sleeping")),
    )


async def read_llama_cpp_slots(fetch: Fetch, facts: Facts) -> Facts:
    if not facts.shows_slots or not (page := await fetch("/slots")):
        return facts
    slots = msgspec.json.decode(page)
    usage = sum(bool(slot["is_processing"]) for slot in slots) / max(len(slots), 1)
    return replace(facts, ranks=[Rank(facts.ranks[0].capacity, kv_usage=usage)])
