"""A client's request, read into what the router and a worker need."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import msgspec

from radixlib.gateway import forwardable_headers, request_id, route_arguments
from radixlib.serve._messages import JSON, HttpError
from radixlib.serve._requests.forms import read_form
from radixlib.serve._requests.keys import KEY_HEADERS
from radixlib.serve._requests.memory import Holding
from radixlib.serve._requests.record import Record
from radixlib.serve._requests.routes import FORM_PATHS, MODEL_PATHS, PATHS, PROMPT_PATHS, STORED_RESPONSE_PATH
from radixlib.serve._requests.tenancy import Tenancy
from radixlib.serve._requests.wire import Client
from radixlib.serve._workers.catalog import ANY_WORKER, Choice
from radixlib.serve._workers.engines.base import SESSION_HEADER
from radixlib.serve.options import Options

# The body is passed on decoded, and the answer must come back plain for its tokens to be seen.
OWN_HEADERS = frozenset(["content-encoding", "accept-encoding", "expect", "x-request-id"])
ID_HEADER = "X-Request-Id"
MAX_ID_LENGTH = 256

decode_body = msgspec.json.Decoder(dict[str, Any]).decode


class Content(NamedTuple):
    body: dict[str, Any]
    prompt: Any  # empty if its size is not known


@dataclass(slots=True)
class Call:
    """A parsed body is several times the size of its bytes. So it is dropped once sent, and a retry parses anew."""

    record: Record
    tenancy: Tenancy | None
    salt: Any  # for the engine: the client's own, or the tenant's
    method: str
    path: str
    target: str  # the path and the query, as the client wrote them
    headers: list[tuple[str, str]]
    data: bytes  # until an answer has begun
    holding: Holding
    parse: Callable[[bytes], Content]
    parsed: Content | None
    routing_key: str | None
    session_id: str | None  # the client's own
    stored_id: str | None  # a response that only one worker has
    is_streamed: bool
    is_stored: bool  # its answer will be such a response
    is_background: bool
    hides_reasoning: bool
    choice: Choice = ANY_WORKER  # of the latest attempt
    too_short: tuple[str, ...] = ()  # the workers whose context cannot hold it
    patience: float = 1  # as a multiple of the token timeout
    has_place: bool = False  # one of those that the queue hands out

    @property
    def runs_model(self) -> bool:
        return self.path in MODEL_PATHS

    @property
    def content(self) -> Content:
        if self.parsed is None:
            self.parsed = self.parse(self.data)
        return self.parsed

    def scoped(self, name: str) -> str:
        """A name that the client has chosen, kept apart from other tenants' names."""
        return name if self.tenancy is None else self.tenancy.scoped(name)


def id_of(client: Client) -> str:
    """The client's own, if it is fit for a header and a log."""
    given = client.headers.get(ID_HEADER, "")
    return given if 0 < len(given) <= MAX_ID_LENGTH and given.isascii() and given.isprintable() else request_id()


async def read_call(client: Client, record: Record, holding: Holding, options: Options, chars_per_token: float) -> Call:
    path, data = client.path, await client.read_body(options.max_payload_size, holding)
    stored = None if path in PATHS else STORED_RESPONSE_PATH.fullmatch(path)
    parse = partial(content_of, path, client.headers.get("Content-Type", ""), options.media_tokens, chars_per_token)
    body, _ = parsed = parse(data)
    stored_id = stored[1] if stored else body.get("previous_response_id")
    tenancy = Tenancy(record.tenant, options.worker_key) if options.has_tenants else None
    return Call(
        record,
        tenancy,
        body.get("cache_salt") if tenancy is None else tenancy.salt_for(body),
        client.method,
        path,
        client.target,
        [*headers_for_worker(client, options), (ID_HEADER, record.id)],
        data,
        holding,
        parse,
        parsed,
        routing_key=next(filter(None, map(client.headers.get, options.routing_key_headers)), None),
        session_id=session_of(body, client.headers),
        stored_id=stored_id if isinstance(stored_id, str) and stored_id else None,
        is_streamed=body.get("stream") is True,
        is_stored=path == "/v1/responses" and body.get("store") is not False,
        is_background=bool(body.get("background")),
        hides_reasoning=body.get("include_reasoning") is False,
    )


def content_of(path: str, content_type: str, media_tokens: int, chars_per_token: float, data: bytes) -> Content:
    try:
        body = read_form(data, content_type) if path in FORM_PATHS else decode_body(data) if path in PATHS else {}
        if path not in PROMPT_PATHS:
            return Content(body, "")
        return Content(
            body, route_arguments(body, media_tokens=media_tokens, chars_per_token=chars_per_token)["prompt"]
        )
    except (TypeError, ValueError, RecursionError, msgspec.DecodeError) as error:
        raise HttpError(400, f"bad request body: {error}") from None


def session_of(body: dict[str, Any], headers: Mapping[str, str]) -> str | None:
    """In the order in which vLLM looks for it."""
    extras = body.get("vllm_xargs")
    given = body.get("session_id"), headers.get(SESSION_HEADER), isinstance(extras, dict) and extras.get("session_id")
    for each in given:
        if each and isinstance(each, str):
            return each
    return None


def headers_for_worker(client: Client, options: Options) -> list[tuple[str, str]]:
    headers = [pair for pair in forwardable_headers(client.headers) if pair[0].lower() not in OWN_HEADERS]
    if (key := options.worker_key) is not None or options.has_tenants:
        headers = [pair for pair in headers if pair[0].lower() not in KEY_HEADERS]
    if key is not None:
        headers.append(("Authorization", f"Bearer {key}"))
    if "Content-Type" not in client.headers:
        headers.append(JSON)
    return headers
