"""A call as one worker is sent it."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import UNSET

from radixlib import Worker
from radixlib.serve._messages import Headers, header
from radixlib.serve._requests.call import Call
from radixlib.serve._requests.forms import with_model
from radixlib.serve._requests.routes import FORM_PATHS, GENERATING_PATHS
from radixlib.serve._workers.engines.base import Facts
from radixlib.serve._workers.engines.sglang import rank_fields
from radixlib.serve._workers.engines.vllm_handover import TICKET

RANK_HEADER = "X-data-parallel-rank"


def request_for(
    worker: Worker, facts: Facts, call: Call, fields: Mapping[str, Any], tag: str | None
) -> tuple[Headers, bytes]:
    """A field whose value is `UNSET` is taken out of the body."""
    headers, fields, body = call.headers, {**call.choice.fields.get(worker.url, {}), **fields}, call.content.body
    if call.tenancy is not None and call.runs_model and call.path not in FORM_PATHS:
        fields = call.tenancy.fields_for(call.path, body) | {"cache_salt": call.salt} | fields
    if TICKET in body and worker.role != "regular":  # a client's own could name another request's KV, or any host
        fields.setdefault(TICKET, UNSET)
    if worker.rank is not None:
        headers = replaced(headers, [(RANK_HEADER, str(worker.rank))])
        fields |= rank_fields(call.path, worker.rank)
    # The text of a request that goes on from a stored response is only a part of its prompt.
    if tag is not None and call.path in GENERATING_PATHS and call.stored_id is None:
        tag_headers, tag_fields = facts.engine.tagged(facts, tag, call.path, body)
        if call.session_id is None:  # a client's own is where it belongs, and may not be fit for a header
            headers = replaced(headers, tag_headers)
        if body.get("session_id") is None and tag.isprintable():
            fields |= tag_fields
    changed = {name: value for name, value in fields.items() if body.get(name, UNSET) != value}
    if not changed:
        return headers, call.data
    if call.path in FORM_PATHS:
        return headers, with_model(call.data, header(headers, "content-type"), fields["model"])
    if body and changed.keys().isdisjoint(body):  # a copy is far quicker than encoding it all
        rest = memoryview(call.data)[call.data.index(b"{") + 1 :]
        return headers, b"".join([msgspec.json.encode(changed)[:-1], b",", rest])
    merged = {name: value for name, value in (body | changed).items() if value is not UNSET}
    return headers, msgspec.json.encode(merged)


def replaced(headers: Headers, new: Headers) -> list[tuple[str, str]]:
    names = {name.lower() for name, _ in new}
    return [*(pair for pair in headers if pair[0].lower() not in names), *new]
