"""llama.cpp's server."""

from collections.abc import Sequence
from dataclasses import replace

import msgspec

from radixlib.serve._workers.engines.base import Engine, Facts, Fetch, Rank, Reader

DEFAULT_SLOTS = 4  # which share one pool, while slots that were asked for do not. No page tells the two apart.


class LlamaCpp(Engine):
    name, unsalted = "llamacpp", "any request"

    def pages(self, *, is_in_use: bool) -> Sequence[Reader]:
        """Unlike its other pages, `/slots` keeps it from going to sleep."""
        return [read_props, read_slots] if is_in_use else [read_props]

    def advice(self, facts: Facts) -> str | None:
        if facts.slots != DEFAULT_SLOTS:
            return None
        return "its four slots are taken to share one KV pool, as by default; if each has its own, give --capacity"

    def reads_lora_path(self, path: str) -> bool:
        return False


async def read_props(fetch: Fetch, facts: Facts) -> Facts:
    page = await fetch("/props")
    if page is None or (props := msgspec.json.decode(page)).get("role") == "router":  # of --models-dir: it has no slots
        return Facts(facts.engine, facts.models)
    context, slots = int(props["default_generation_settings"]["n_ctx"]), int(props["total_slots"])
    return replace(
        facts,
        ranks=[Rank(context if slots == DEFAULT_SLOTS else context * slots)],
        slots=slots,
        slot_context=context,
        process=props.get("media_marker"),  # drawn at random at each start
        shows_slots=bool(props.get("endpoint_slots") and not props.get("is_sleeping")),
    )


async def read_slots(fetch: Fetch, facts: Facts) -> Facts:
    if not facts.shows_slots or not (page := await fetch("/slots")):
        return facts
    slots = msgspec.json.decode(page)
    busy = sum(bool(slot["is_processing"]) for slot in slots)
    return replace(facts, ranks=[Rank(facts.ranks[0].capacity, kv_usage=busy / max(len(slots), 1))], open_requests=busy)
