"""Which workers serve which model and adapter."""

from collections.abc import Iterable, Sequence
from typing import Any

from radixlib import Worker
from radixlib.integrations.serve._errors import HttpError


class Catalog:
    """Made from each worker and the cards of its `/v1/models`, and made again when any of them changes."""

    def __init__(self, listings: Iterable[tuple[Worker, Sequence[dict[str, Any]]]] = ()) -> None:
        self.cards: dict[str, dict[str, Any]] = {}
        self._pools: set[str | None] = set()
        self._bases: dict[str, str] = {}  # by adapter
        names_of: dict[str, set[str | None]] = {}
        for worker, cards in listings:
            self._pools.add(worker.model)
            if cards:  # a worker that has not said what it serves may serve anything
                names_of[worker.url] = {worker.model, *(card["id"] for card in cards)}
            for card in cards:
                self.cards.setdefault(card["id"], card)
                if isinstance(card.get("parent"), str) and card["id"] != worker.model:
                    self._bases[card["id"]] = worker.model or card["parent"]
        for model in filter(None, self._pools):
            self.cards.setdefault(model, {"id": model, "object": "model", "created": 0, "owned_by": "radixlib"})
        self._lacking = {name: tuple(url for url in names_of if name not in names_of[url]) for name in self.cards}

    def resolve(self, model: str | None, lora_path: str | None) -> tuple[str | None, str | None, tuple[str, ...]]:
        """For the names in a request: the model and the adapter to route by, and the workers that lack them.

        A name that no worker lists may go to any, since llama.cpp answers to every name.
        """
        adapter = lora_path
        if model in self._bases:
            model, adapter = self._bases[model], model
        elif model is not None and model not in self.cards and model.rpartition(":")[2] in self._bases:
            adapter = model.rpartition(":")[2]  # SGLang's `base:adapter`
            model = self._bases[adapter]
        if self._pools and None not in self._pools and model not in self._pools:
            if model is not None or len(self._pools) > 1:
                raise HttpError(404, f"no worker serves the model {(model or '')[:200]!r}; see /v1/models")
            (model,) = self._pools
        return model, adapter, self._lacking.get((adapter if adapter in self._bases else model) or "", ())
