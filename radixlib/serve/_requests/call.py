"""A client's request, read into what the router and a worker need."""

import time
from dataclasses import dataclass, field
from typing import Any

import msgspec

from radixlib.gateway import forwardable_headers, request_id, route_arguments
from radixlib.serve._messages import JSON, HttpError
from radixlib.serve._requests.forms import read_form
from radixlib.serve._requests.keys import KEY_HEADERS
from radixlib.serve._requests.routes import FORM_PATHS, MODEL_PATHS, PATHS, PROMPT_PATHS, STORED_RESPONSE_PATH
from radixlib.serve._requests.wire import Client
from radixlib.serve._workers.catalog import ANY_WORKER, Choice
from radixlib.serve.options import Options

# The body is passed on decoded, and the answer must come back plain for its tokens to be seen.
OWN_HEADERS = frozenset(["content-encoding", "accept-encoding", "expect"])

decode_body = msgspec.json.Decoder(dict[str, Any]).decode


@dataclass(slots=True)
class Call:
    method: str
    path: str
    target: str  # the path and the query, as the client wrote them
    headers: list[tuple[str, str]]
    data: bytes
    body: dict[str, Any]
    prompt: Any  # None if the request costs a worker no prefill, and empty if its size is not known
    routing_key: str | None
    stored_id: str | None = None  # a response that only one worker has
    choice: Choice = ANY_WORKER  # of the latest attempt
    too_short: tuple[str, ...] = ()  # the workers whose context cannot hold it
    patience: float = 1  # as a multiple of the token timeout
    arrived: float = field(default_factory=time.monotonic)

    @property
    def is_streamed(self) -> bool:
        return self.body.get("stream") is True


async def read_call(client: Client, options: Options, chars_per_token: float) -> Call:
    path, data = client.path, await client.read_body(options.max_payload_size)
    stored = None if path in PATHS else STORED_RESPONSE_PATH.fullmatch(path)
    prompt = "" if path in MODEL_PATHS else None
    try:
        if path in FORM_PATHS:
            body = read_form(data, client.headers.get("Content-Type", ""))
        else:
            body = {} if stored else decode_body(data)
        if path in PROMPT_PATHS:
            prompt = route_arguments(body, media_tokens=options.media_tokens, chars_per_token=chars_per_token)["prompt"]
    except (TypeError, ValueError, RecursionError, msgspec.DecodeError) as error:
        raise HttpError(400, f"bad request body: {error}") from None
    routing_key = next(filter(None, map(client.headers.get, options.routing_key_headers)), None)
    stored_id = stored[1] if stored else body.get("previous_response_id")
    stored_id = stored_id if isinstance(stored_id, str) and stored_id else None
    headers = headers_for_worker(client, options.worker_key)
    return Call(client.method, path, client.target, headers, data, body, prompt, routing_key, stored_id)


def headers_for_worker(client: Client, key: str | None) -> list[tuple[str, str]]:
    headers = [pair for pair in forwardable_headers(client.headers) if pair[0].lower() not in OWN_HEADERS]
    if key is not None:
        headers = [pair for pair in headers if pair[0].lower() not in KEY_HEADERS]
        headers.append(("Authorization", f"Bearer {key}"))
    if "X-Request-Id" not in client.headers:
        headers.append(("X-Request-Id", request_id()))
    if "Content-Type" not in client.headers:
        headers.append(JSON)
    return headers
