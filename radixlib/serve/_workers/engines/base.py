"""What the server can know about an engine, and how it treats one that it does not recognise."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import msgspec

from radixlib.serve._messages import Headers

# The body at a path of the engine, or None if the engine does not serve that path.
Fetch: TypeAlias = Callable[[str], Awaitable[bytes | None]]

MAX_RANKS = 1024
SESSION_HEADER = "X-Session-ID"


@dataclass(slots=True)
class Rank:
    capacity: int | None = None
    waiting_tokens: float | None = None
    kv_usage: float | None = None
    host_capacity: int = 0


class EventPorts(NamedTuple):
    """On the engine's own host. No host that it names is taken, or it could send the server anywhere."""

    events: int
    replay: int | None
    topic: str


@dataclass(frozen=True, slots=True)
class Setup:
    """What does not change while an engine runs."""

    event_ports: Mapping[int, EventPorts] = field(default_factory=dict)  # by rank
    host_ratio: float = 0  # its host tier's size over its capacity
    takes_tags: bool = False  # in the body


class Engine:
    """Any server with OpenAI's routes. A subclass has what one engine does differently."""

    name: str | None = None
    checks_model = False  # it refuses a model that it does not have, where the others answer to any name
    decoder_prefills = False  # as a decode worker, it computes a prompt that comes with no KV
    # The requests to which it applies no `cache_salt`.
    unsalted = "any request, as far as is known"

    def pages(self, *, is_in_use: bool) -> Sequence["Reader"]:
        """A reader for each page that tells more than its models. It `is_in_use` if its load is of interest now."""
        return ()

    async def read_setup(self, fetch: Fetch, facts: "Facts") -> "Facts":
        """Once for each start of the engine."""
        return replace(facts, setup=Setup())

    def tagged(self, facts: "Facts", tag: str, path: str, body: Mapping[str, Any]) -> tuple[Headers, dict[str, Any]]:
        """The headers and the body's fields that make its events repeat `tag`."""
        return [(SESSION_HEADER, tag)], {}

    def advice(self, facts: "Facts") -> str | None:
        """What its pages leave unknown, and what to do about it."""
        return None if facts.ranks else "its capacity, ranks and load cannot be read; give --capacity"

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
    setup: Setup | None = None  # until it has been read
    process: object = None  # differs from one start of the engine to the next
    tokens_served: float | None = None  # only grows until then
    alive_at: float | None = None  # a time, by the engine's clock, at which that start was known to be over
    progress: object = None  # counters that change with each step, if it has any
    open_requests: float = 0  # that run or wait there
    kv_connector: str | None = None  # if it tells
    slots: int = 0
    slot_context: int | None = None
    shows_slots: bool = False
    is_asleep: bool = False  # it holds requests until somebody wakes it

    @property
    def context(self) -> int | None:
        """The most tokens of one request."""
        lengths = [card.get("max_model_len") for card in self.models]
        return self.slot_context or max((length for length in lengths if isinstance(length, int)), default=None)

    def cached_tokens(self, rank: Rank) -> int | None:
        """The most that a rank can hit. A host tier mostly holds a copy of what the device has."""
        ratio = 0 if self.setup is None else self.setup.host_ratio
        return rank.capacity and max(rank.capacity, rank.host_capacity, int(ratio * rank.capacity))

    def has_worked_since(self, earlier: "Facts") -> bool:
        def signs(facts: Facts) -> object:
            return facts.progress, [rank.kv_usage for rank in facts.ranks]

        return bool(earlier.ranks) and signs(self) != signs(earlier)

    def is_restart_of(self, earlier: "Facts") -> bool:
        if self.process is not None and earlier.process is not None:
            return self.process != earlier.process
        return self.tokens_served is not None and self.tokens_served < (earlier.tokens_served or 0)


# Reads one page, and returns the facts with that page's part renewed.
Reader: TypeAlias = Callable[[Fetch, Facts], Awaitable[Facts]]
# What a reader raises for an answer that is not of the shape that the engine should give.
SHAPE_ERRORS = (msgspec.DecodeError, AttributeError, LookupError, OverflowError, TypeError, ValueError)
