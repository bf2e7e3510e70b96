"""What the server can know about an engine, and how it treats one that it does not recognise."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import msgspec

# The body at a path of the engine, or None if the engine does not serve that path.
Fetch: TypeAlias = Callable[[str], Awaitable[bytes | None]]

MAX_RANKS = 1024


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


UNKNOWN_ENGINE = Engine()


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
