"""A client's request, read into what the router and a worker need."""

import argparse
import re
import time
from dataclasses import dataclass, field
from typing import Any

import msgspec
from aiohttp import web

from radixlib.gateway import forwardable_headers, prompt_of, request_id
from radixlib.integrations.serve._catalog import ANY_WORKER, Choice
from radixlib.integrations.serve._errors import HttpError

GENERATING_PATHS = frozenset(["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages", "/generate"])
PROMPT_PATHS = GENERATING_PATHS | {"/v1/embeddings"}
TOKEN_COUNT_PATH = "/v1/messages/count_tokens"
STORED_RESPONSE_PATH = re.compile(r"/v1/responses/([\w-]+)(/cancel|/input_items)?", re.ASCII)
CHARS_PER_TOKEN = 4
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
    prompt: Any  # None if the request costs a worker no prefill
    routing_key: str | None
    stored_id: str | None = None  # a response that only one worker has
    choice: Choice = ANY_WORKER  # of the latest attempt
    arrived: float = field(default_factory=time.monotonic)

    def text(self, name: str) -> str | None:
        value = self.body.get(name)
        return value if isinstance(value, str) and value else None


def is_forwarded(method: str, path: str) -> bool:
    if method == "POST" and (path in PROMPT_PATHS or path == TOKEN_COUNT_PATH):
        return True
    return method in ("GET", "POST", "DELETE") and STORED_RESPONSE_PATH.fullmatch(path) is not None


async def read_call(request: web.BaseRequest, options: argparse.Namespace) -> Call:
    path, data = request.path, await read_body(request, options.max_payload_size)
    stored = None if path in PROMPT_PATHS else STORED_RESPONSE_PATH.fullmatch(path)
    try:
        body = {} if stored else decode_body(data)
        prompt = prompt_of(body, media_chars=options.media_tokens * CHARS_PER_TOKEN) if path in PROMPT_PATHS else None
    except (TypeError, ValueError, RecursionError, msgspec.DecodeError) as error:
        raise HttpError(400, f"bad request body: {error}") from None
    keys = filter(None, map(request.headers.get, options.routing_key_headers))
    headers = headers_for_worker(request, options.api_key)
    call = Call(request.method, path, request.rel_url.raw_path_qs, headers, data, body, prompt, next(keys, None))
    call.stored_id = stored[1] if stored else call.text("previous_response_id")
    return call


async def read_body(request: web.BaseRequest, limit: int) -> bytes:
    parts, size = [], 0
    if (request.content_length or 0) <= limit:
        if request.headers.get("Expect", "").lower() == "100-continue" and request.transport is not None:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        try:
            while size <= limit and (part := await request.content.readany()):
                parts.append(part)
                size += len(part)
        except web.RequestPayloadError as error:
            raise HttpError(400, f"bad request body: {error}") from None
        if size <= limit:
            return b"".join(parts)
    raise HttpError(413, f"the body is over the limit of {limit:,} bytes")


def headers_for_worker(request: web.BaseRequest, api_key: str | None) -> list[tuple[str, str]]:
    headers = [pair for pair in forwardable_headers(request.headers) if pair[0].lower() not in OWN_HEADERS]
    if api_key is not None:  # Anthropic's clients send it as `x-api-key`, which not every engine reads
        headers = [pair for pair in headers if pair[0].lower() not in ("authorization", "x-api-key")]
        headers.append(("Authorization", f"Bearer {api_key}"))
    if "X-Request-Id" not in request.headers:
        headers.append(("X-Request-Id", request_id()))
    if "Content-Type" not in request.headers:
        headers.append(("Content-Type", "application/json"))
    return headers
