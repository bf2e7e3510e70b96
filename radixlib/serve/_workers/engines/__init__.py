"""A file for each engine: what it tells about itself, its hand-over and its quirks."""

from dataclasses import replace

import msgspec

from radixlib.serve._workers.engines.base import UNKNOWN_ENGINE, Facts, Fetch
from radixlib.serve._workers.engines.llama_cpp import LlamaCpp
from radixlib.serve._workers.engines.sglang import Sglang
from radixlib.serve._workers.engines.vllm import Vllm

ENGINES = {engine.name: engine for engine in (Vllm(), Sglang(), LlamaCpp())}
ENGINES["vllm-frontend-rs"] = ENGINES["vllm"]


async def read_models(fetch: Fetch, facts: Facts) -> Facts:
    """Every engine has this page, and it tells which engine it is."""
    listing = await fetch("/v1/models")
    cards = [card for card in msgspec.json.decode(listing)["data"] if isinstance(card["id"], str)] if listing else []
    engine = ENGINES.get(cards[0].get("owned_by"), UNKNOWN_ENGINE) if cards else UNKNOWN_ENGINE
    for card in cards if isinstance(engine, LlamaCpp) else ():
        aliases = [name for name in card.get("aliases", ()) if isinstance(name, str) and name != card["id"]]
        cards = cards + [card | {"id": name, "root": card["id"]} for name in aliases]
    return replace(facts, models=cards) if engine is facts.engine else Facts(engine, cards)
