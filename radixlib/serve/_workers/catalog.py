"""Which workers may answer a request for a model. SGLang and llama.cpp answer to any name, so that is decided here."""

from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from radixlib import Worker
from radixlib.serve._messages import HttpError
from radixlib.serve._workers.engines.base import UNKNOWN_ENGINE, Facts

REFUSALS = {
    400: "no worker can apply the adapter of {asked} on {path}",
    404: "no worker serves {asked}; see /v1/models",
    503: "no worker is known to serve {asked}, and some have not yet said what they serve",
}


class Listing:
    """What one worker serves, by its configuration and its `/v1/models`. `facts` is None until that has been read."""

    def __init__(self, worker: Worker, facts: Facts | None) -> None:
        self.worker, self.is_known = worker, facts is not None or worker.model is not None
        self.engine, cards = (UNKNOWN_ENGINE, []) if facts is None else (facts.engine, facts.models)
        self.cards = {card["id"]: card for card in cards}
        self.bases: dict[str, str] = {  # by adapter
            card["id"]: card["parent"] for card in cards if isinstance(card.get("parent"), str)
        }
        models = [card for card in cards if card["id"] not in self.bases]
        self.models = {card["id"] for card in models} | ({worker.model} if worker.model else set())
        self.has_several_models = len({str(card.get("root") or card["id"]) for card in models}) > 1

    def fields_for(self, adapter: str | None, path: str) -> dict[str, Any] | None:
        return self.engine.adapter_fields(self.bases[adapter], adapter, path) if adapter in self.bases else {}


class Wanted(NamedTuple):
    """What a request names, with only names that some worker lists."""

    name: str | None  # of a model or an adapter
    adapters: tuple[str, ...]  # named beside it; several for a batch
    has_other_name: bool
    has_other_adapter: bool  # or a batch of them: `lora_path` is then passed on for the engine to check


class Choice(NamedTuple):
    model: str | None  # with `adapter` and `exclude`, for `Router.route`
    adapter: str | None
    exclude: tuple[str, ...]
    fields: Mapping[str, Mapping[str, Any]]  # by the URL of each worker that may answer, what to set in the body
    unlisted_name: str | None = None  # the request's, if no worker lists it
    listed_name: str | None = None  # of the model or the adapter that will answer
    decoders_prefill: bool = False  # its pools are split, and the decode workers can compute a prompt themselves


ANY_WORKER = Choice(None, None, (), {})


class Catalog:
    """It never changes: a new one is made when any worker's listing does.

    `on_demand` are adapters that vLLM has loaded when it was asked for them, as it does with a resolver.
    """

    def __init__(
        self, listings: Sequence[Listing], aliases: Mapping[str, str], on_demand: Collection[str] = ()
    ) -> None:
        self._listings, self._aliases, self._on_demand = listings, aliases, frozenset(on_demand)
        self._pools = {listing.worker.model for listing in listings}
        self._adapters: set[str] = set().union(*(listing.bases for listing in listings))
        self.cards: dict[str, dict[str, Any]] = {}
        for listing in listings:
            if not listing.cards.keys() <= self.cards.keys():
                self.cards |= {name: card for name, card in listing.cards.items() if name not in self.cards}
        for model in filter(None, self._pools):
            self.cards.setdefault(model, {"id": model, "object": "model", "created": 0, "owned_by": "radixlib"})
        silent = {one.worker.base_url for one in listings if one.is_known and not one.models and not one.bases}
        self.nameless = silent if self.cards else set()  # the engines that no request can ask for
        self._choose = lru_cache(maxsize=1024)(self._choose_afresh)
        self._resolve_listed = lru_cache(maxsize=1024)(self._resolve)

    def resolve(self, body: Mapping[str, Any], path: str) -> Choice:
        """Raises `HttpError` if no worker is sure to answer with the model and the adapters that `body` names."""
        self._require_workers()
        given, lora_path = body.get("model") or None, body.get("lora_path")
        if not isinstance(given, str | None):
            raise HttpError(400, "bad request body: model must be a string")
        is_listed = given in self.cards and lora_path is None  # so no client's own text is kept
        return (self._resolve_listed if is_listed else self._resolve)(given, lora_path, path)

    def _resolve(self, given: str | None, lora_path: Any, path: str) -> Choice:
        name = self._aliases.get(given, given) if given is not None else None
        adapters = [str(one) for one in (lora_path if isinstance(lora_path, list) else [lora_path]) if one]
        if name in self._adapters:
            adapters = []
        elif name is not None and name not in self.cards and name.rpartition(":")[2] in self._adapters:
            name, _, adapter = name.rpartition(":")  # SGLang's `base:adapter`
            name, adapters, lora_path = self._aliases.get(name, name), [adapter], None
        listed = tuple(sorted(self._adapters.intersection(adapters)))
        is_listed = name in self.cards
        is_batch = isinstance(lora_path, list) and name not in self._adapters
        wanted = Wanted(
            name if is_listed else None,
            listed,
            has_other_name=name is not None and not is_listed,
            has_other_adapter=bool(adapters) and (is_batch or not listed),
        )
        choice = self._choose(wanted, path, given in self._aliases)
        if isinstance(choice, int):
            names = ":".join([name or "", *adapters[:1]])[:200]
            asked = f"the model {names!r}" if names else "a request that names no model"
            raise HttpError(choice, REFUSALS[choice].format(asked=asked, path=path))
        if wanted.has_other_name:
            choice = choice._replace(unlisted_name=name)
        if choice.model is None and not is_listed:  # its prompts match only those under the same name
            choice = choice._replace(model=name)
        return choice._replace(adapter=adapters[0]) if wanted.has_other_adapter else choice

    def any_worker(self) -> Choice:
        """For a stored response whose worker is not known. Only the one that has it can answer."""
        self._require_workers()
        if None not in self._pools and len(self._pools) > 1:
            raise HttpError(404, "no worker is known to have that response")
        return ANY_WORKER if None in self._pools else ANY_WORKER._replace(model=next(iter(self._pools)))

    def _require_workers(self) -> None:
        if not self._listings:
            raise HttpError(503, "the fleet has no workers")

    def _choose_afresh(self, wanted: Wanted, path: str, is_alias: bool) -> Choice | int:
        """Or the status of the refusal."""
        holders = [one for one in self._holders_of(wanted) if one.bases.keys() >= set(wanted.adapters)]
        if wanted.has_other_adapter:
            holders = [one for one in holders if one.engine.reads_lora_path(path)]
        if not holders:
            return 404 if all(listing.is_known for listing in self._listings) else 503
        adapter = wanted.name if wanted.name in self._adapters else next(iter(wanted.adapters), None)
        if adapter is not None and adapter == wanted.name and adapter in self._on_demand:
            bases = {one.bases[adapter] for one in holders if adapter in one.bases}
            others = [one for one in self._listings if one.engine.checks_model and one.models & bases]
            holders = list(dict.fromkeys([*holders, *others]))
        able = {one: {} if wanted.has_other_adapter else one.fields_for(adapter, path) for one in holders}
        pools = dict.fromkeys(one.worker.model for one, fields in able.items() if fields is not None)
        if not pools:
            return 400
        pool = wanted.name if wanted.name in pools else None if None in pools else next(iter(pools))
        renamed = {"model": wanted.name} if is_alias and wanted.name else {}
        fields = {
            one.worker.url: renamed | more
            for one, more in able.items()
            if more is not None and one.worker.model == pool
        }
        exclude = tuple(one.worker.url for one in self._listings if one.worker.url not in fields)
        base = holders[0].bases.get(wanted.name or "", wanted.name)
        name = adapter or wanted.name or min(holders[0].models, default=None)
        decoders = {one.engine.decoder_prefills for one in able if one.worker.role == "decode"}
        model = pool or (None if base in self._pools else base)
        return Choice(model, adapter, exclude, fields, None, name, decoders == {True})

    def _holders_of(self, wanted: Wanted) -> Sequence[Listing]:
        if wanted.name is not None:
            return [one for one in self._listings if wanted.name in one.models or wanted.name in one.bases]
        if not self._serves_one_model() or (wanted.has_other_name and None not in self._pools):
            return []
        if wanted.has_other_name and self._adapters and not wanted.adapters:  # it may be a misspelt adapter
            return [one for one in self._listings if one.engine.checks_model]
        return self._listings

    def _serves_one_model(self) -> bool:
        listings = self._listings
        if not all(one.is_known and not one.has_several_models for one in listings) or len(self._pools - {None}) > 1:
            return False
        return not self.cards or bool(set.intersection(*(one.models for one in listings)))
