"""The same prefill and decode workers behind `radixlib serve` and the real sglang-router: `make test-gateway`."""

from tests.support.serve.mocks import WORDS, chat_body, in_fleet, until
from tests.support.serve.routers import OURS, SGLANG_ROUTER, running, sglang_pages

FIELDS = ("bootstrap_host", "bootstrap_port", "bootstrap_room")
REQUESTS = [
    ("/generate", {"text": "hi"}),
    ("/generate", {"text": "hi", "stream": True}),
    ("/generate", {"input_ids": [1, 2, 3]}),
    ("/generate", {"input_ids": [[1], [2, 3], [4]]}),
    ("/generate", {"text": "hi", "bootstrap_host": "elsewhere.invalid", "bootstrap_room": 1}),
    ("/v1/completions", {"model": "m", "prompt": "hi"}),
    ("/v1/completions", {"model": "m", "prompt": "hi", "n": 2}),
    ("/v1/completions", {"model": "m", "prompt": ["hi", "ho"], "stream": True}),
    ("/v1/chat/completions", chat_body()),
    ("/v1/chat/completions", chat_body(stream=False)),
    ("/v1/chat/completions", chat_body(n=3)),
]


def handover_of(prefill, decode):
    """The fields that both sides got, with each random room's type in its place."""
    fields = {name: value for name, value in prefill.items() if name.startswith(("bootstrap", "disagg"))}
    assert fields == {name: value for name, value in decode.items() if name.startswith(("bootstrap", "disagg"))}
    assert sorted(fields) == list(FIELDS)
    is_batch = isinstance(fields["bootstrap_room"], list)
    rooms = fields["bootstrap_room"] if is_batch else [fields["bootstrap_room"]]
    assert len(set(rooms)) == len(rooms)
    assert all(1 < room < 2**63 for room in rooms)
    return {**fields, "bootstrap_room": list(map(type, rooms)) if is_batch else type(rooms[0])}


async def handovers_from(name, prefill, decode, port):
    found = []
    flags = ["--pd-disaggregation", "--prefill", prefill.url, port, "--decode", decode.url]
    async with running(name, flags, workers=2) as router:
        for path, body in REQUESTS:
            async with router.http.post(path, json=body, raise_for_status=True) as response:
                assert WORDS[0] in await response.text()
            await until(lambda: prefill.seen and decode.seen)
            seen = prefill.seen.pop(), decode.seen.pop()
            found.append(([one.path for one in seen], handover_of(*(one.body for one in seen))))
    return found


@in_fleet(patience=600)
async def test_the_workers_get_the_same_handover_fields_from_both(fleet):
    prefill, decode = await fleet.add(pages=sglang_pages()), await fleet.add(pages=sglang_pages())
    for port in ("8998", "none"):
        theirs = await handovers_from(SGLANG_ROUTER, prefill, decode, port)
        assert await handovers_from(OURS, prefill, decode, port) == theirs
