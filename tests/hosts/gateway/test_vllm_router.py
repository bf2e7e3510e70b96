"""`radixlib serve` beside the real vllm-router: `make test-gateway`."""

import re
import subprocess

import pytest

from radixlib.routing._launch.flags import KNOWN_FLAGS
from tests.support.serve import pages
from tests.support.serve.mocks import WORDS, chat_body, in_fleet, until
from tests.support.serve.nixl import NixlEngine, mooncake_registry
from tests.support.serve.routers import COMMANDS, OURS, VLLM_ROUTER, running

FIELDS = ("kv_transfer_params", "stream_options", "max_tokens", "max_completion_tokens", "min_tokens")
REQUESTS = [
    ("/v1/chat/completions", chat_body(max_completion_tokens=50, stream_options={"include_usage": True})),
    ("/v1/chat/completions", chat_body(stream=False, max_tokens=50, min_tokens=9)),
    ("/v1/completions", {"model": "m", "prompt": "hi", "max_tokens": 50}),
]


def test_each_of_its_flags_is_known():
    usage = subprocess.run([*COMMANDS[VLLM_ROUTER], "--help"], capture_output=True, text=True, check=True).stdout
    flags = set(re.findall(r"^  --([\w-]+)", usage, re.MULTILINE))
    assert (len(flags) > 50, flags - KNOWN_FLAGS) == (True, set())


def handover_of(body):
    """vllm-router fills in defaults, and a transfer's id is random."""
    fields = {name: body[name] for name in FIELDS if body.get(name)} | {"stream": bool(body.get("stream"))}
    if "transfer_id" in (transfer := fields["kv_transfer_params"]):
        transfer["transfer_id"] = re.sub("[0-9a-f]{4}", "x", transfer["transfer_id"][5:])
    return fields


@pytest.mark.parametrize("connector", ["nixl", "mooncake"])
@in_fleet(patience=600)
async def test_the_workers_get_the_same_handover_fields_from_both(fleet, connector):
    prefill, decode = [await fleet.add(None, pages.vllm(), NixlEngine) for _ in range(2)]
    registry = await fleet.add(pages=mooncake_registry("e"))
    flags = ["--vllm-pd-disaggregation", "--kv-connector", connector, "--decode", decode.url]
    found = {VLLM_ROUTER: [], OURS: []}
    for name, handovers in found.items():
        prefill.tickets.clear()
        async with running(name, [*flags, "--prefill", prefill.url, str(registry.port)], workers=2) as router:
            for path, body in REQUESTS:
                async with router.http.post(path, json=body, raise_for_status=True) as response:
                    assert WORDS[0] in await response.text()
                await until(lambda: prefill.seen and decode.seen)
                handovers.append([handover_of(engine.seen.pop().body) for engine in (prefill, decode)])
    assert found[OURS] == found[VLLM_ROUTER]
